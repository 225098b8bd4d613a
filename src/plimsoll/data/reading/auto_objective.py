"""What `--objective auto` means for some data. Only first rows are read, and no library for models is loaded."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from plimsoll.config.resolve import run_folder
from plimsoll.config.settings import PREFERENCES, Settings
from plimsoll.data.reading.rows import judged
from plimsoll.data.reading.source import Listing, Source, is_hub_name
from plimsoll.errors import InputError

log = logging.getLogger(__name__)


def objective_for(listings: Sequence[Listing]) -> str:
    return "dpo" if any(judged(row) == "chosen" for listing in listings for row in listing.firsts) else "lm"


def with_objective(given: Settings, objective: str) -> Settings:
    values = given.given() | {"objective": objective}
    if objective in PREFERENCES and given.lora_dropout and (given.warmstart_from or given.continue_from):
        # It came with the earlier adapter, before the data had said what this run is.
        log.warning("%s trains without dropout, so the adapter's %g is turned off.", objective, given.lora_dropout)
        values["lora_dropout"] = 0.0
    return Settings.model_validate(values)


def foreseen(given: Settings) -> Settings:
    """For a plan, which asks no server and needs no data. The objective stays `auto` if local files cannot tell it."""
    if given.objective != "auto" or not given.data or any(map(is_hub_name, given.data)):
        return given
    with suppress(InputError, OSError):
        sources = [replace(Source.of(name, given), out=run_folder(given)) for name in given.data]
        if (listings := list(map(Listing.of, sources)))[0].firsts:
            return with_objective(given, objective_for(listings))
    return given
