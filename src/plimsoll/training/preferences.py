"""Finding a run's data and its objective together, since each may decide how the other is taken."""

import logging
from dataclasses import replace

from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import PREFERENCES, Settings
from plimsoll.data.reading.auto_objective import objective_for, with_objective
from plimsoll.data.reading.rows import feedback_for
from plimsoll.data.reading.source import Listing
from plimsoll.data.shards.mix import Mix
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError
from plimsoll.training.sources import FoundData, find_data

log = logging.getLogger(__name__)


def find_run_data(given: Settings, settings: Settings, ranks: Ranks) -> tuple[Settings, FoundData, FoundData | None]:
    """The settings with an objective in place of `auto`, and the data as that objective reads it."""
    training, validation = find_data(settings, ranks)
    content = training.content
    if settings.objective == "auto":
        objective = "lm" if isinstance(content, Mix) else ranks.on_lead(lambda: objective_for([content]))
        settings = with_defaults(with_objective(given, objective), ranks.world_size)
    if isinstance(content, Listing) and settings.chat_template is None:
        training = replace(training, has_chats=ranks.on_lead(lambda: content.has_chats))
    if isinstance(content, Mix) and not given.streaming:
        # A preset's habit of streaming is not meant for a mix.
        settings = settings.model_copy(update={"streaming": False})
    if settings.objective not in PREFERENCES:
        return settings, training, validation
    return settings, _as_preferences(training, settings), validation and _as_preferences(validation, settings)


def warn_of_one_label(name: str, good: int, rows: int) -> None:
    if good in (0, rows):
        log.warning("%s: every `label` is %s, and KTO needs both good and bad replies.", name, str(bool(good)).lower())


def _as_preferences(found: FoundData, settings: Settings) -> FoundData:
    if isinstance(listing := found.content, Mix):
        raise InputError(
            f"{found.source.name} is a mix, which keeps no rejected replies or labels, and {settings.objective} needs "
            "them.",
            "Give the files of preferences themselves. --data can be repeated.",
        )
    fields = replace(listing.source.fields, feedback=feedback_for(settings))
    listing = replace(listing, source=replace(listing.source, fields=fields))
    return replace(found, source=replace(found.source, fields=fields), content=listing)
