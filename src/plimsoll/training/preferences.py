"""What the data says about the objective, and what a preference objective asks of the data."""

from contextlib import suppress
from dataclasses import replace

from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import PREFERENCES, Settings, flag
from plimsoll.data.reading.data_files import LocalFile
from plimsoll.data.reading.rows import Example, feedback_for
from plimsoll.data.reading.source import Listing
from plimsoll.data.shards.mix import Mix
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError
from plimsoll.training.sources import FoundData, find_data

_FILES_ASKED = 64
_WINDOWS = "a reply is scored whole, after its own prompt, and so is never packed into windows"
_REFUSED = {
    "pack": _WINDOWS,
    "auto_grow": _WINDOWS,
    "halve_on_oom": _WINDOWS,
    "streaming": "all rows are tokenized and checked before step 1, when a reference may have to score them",
}


def find_run_data(given: Settings, settings: Settings, ranks: Ranks) -> tuple[Settings, FoundData, FoundData | None]:
    """The data as the objective reads it, and the settings with that objective in place of `auto`."""
    training, validation = find_data(settings, ranks)
    is_asked_for = settings.objective != "auto"
    if not is_asked_for:
        objective = ranks.on_lead(lambda: objective_for(training))
        settings = with_defaults(Settings.model_validate(given.given() | {"objective": objective}), ranks.world_size)
    if not given.streaming and (settings.objective in PREFERENCES or isinstance(training.content, Mix)):
        # A preset's habit of streaming is not meant for these.
        settings = settings.model_copy(update={"streaming": False})
    if settings.objective not in PREFERENCES:
        return settings, training, validation
    require_suited_settings(settings, is_asked_for)
    return settings, _as_preferences(training, settings), validation and _as_preferences(validation, settings)


def objective_for(training: FoundData) -> str:
    """What `auto` means. Pairs in any file count, so that the order of the files does not decide."""
    if isinstance(listing := training.content, Mix):
        return "lm"
    firsts = [training.first]
    for file in [each for each in listing.files[1:] if isinstance(each, LocalFile)][:_FILES_ASKED]:
        # An empty file does no harm, and a broken one is reported when it is read.
        with suppress(InputError):
            firsts.append(Listing(listing.source, [file]).first())
    return "dpo" if any(map(_is_of_a_pair, firsts)) else "lm"


def require_suited_settings(settings: Settings, is_asked_for: bool = True) -> None:
    objective = settings.objective + ", which pairs get by default" * (not is_asked_for)
    way_out = "Drop {}, or give --objective lm to imitate the good replies."
    for name, reason in _REFUSED.items():
        if getattr(settings, name):
            raise InputError(f"{flag(name)} does not go with {objective}: {reason}.", way_out.format(flag(name)))
    if settings.train_on == "all":
        raise InputError(
            f"--train-on all does not go with {objective}: it judges replies, and not their prompts.",
            way_out.format("--train-on"),
        )


def _is_of_a_pair(example: Example) -> bool:
    return getattr(example, "is_chosen", False)


def _as_preferences(found: FoundData, settings: Settings) -> FoundData:
    if isinstance(listing := found.content, Mix):
        raise InputError(
            f"{found.source.name} is a mix, which keeps no rejected replies or labels, and {settings.objective} needs "
            "them.",
            "Give the files of preferences themselves. --data can be repeated.",
        )
    fields = replace(listing.source.fields, feedback=feedback_for(settings))
    return FoundData(
        replace(found.source, fields=fields), replace(listing, source=replace(listing.source, fields=fields))
    )
