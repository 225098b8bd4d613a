"""What `--objective auto` means for some data. Only first rows are read, and no library for models is loaded."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from plimsoll.config.resolve import run_folder
from plimsoll.config.settings import PREFERENCES, Settings
from plimsoll.data.reading.data_files import LocalFile
from plimsoll.data.reading.rows import Example, judged
from plimsoll.data.reading.source import Listing, Source, is_hub_name
from plimsoll.errors import InputError

log = logging.getLogger(__name__)

_FILES_ASKED = 64


def objective_for(first: Example, listings: Sequence[Listing]) -> str:
    """`first` is the data's first row. Pairs in a later local file count too, so that their order does not decide."""
    return "dpo" if judged(first) == "chosen" or "chosen" in map(judged, _later_firsts(listings)) else "lm"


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
        listings = list(map(Listing.of, sources))
        return with_objective(given, objective_for(listings[0].first(), listings))
    return given


def _later_firsts(listings: Sequence[Listing]) -> Iterator[Example]:
    files = [(listing.source, file) for listing in listings for file in listing.files][1:]
    for source, file in [each for each in files if isinstance(each[1], LocalFile)][:_FILES_ASKED]:
        # An empty file does no harm, and a broken one is reported when it is read.
        with suppress(InputError):
            yield Listing(source, [file]).first()
