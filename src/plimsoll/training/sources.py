"""From --data and --val-data to the files, or the mix, that a run reads."""

import logging
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from plimsoll.config.resolve import run_folder
from plimsoll.config.settings import Settings, flag
from plimsoll.config.units import counted
from plimsoll.data.reading.data_files import each_once
from plimsoll.data.reading.rows import PlainText, PromptFormat
from plimsoll.data.reading.source import Listing, Source, builtin_text, is_hub_name, pinned
from plimsoll.data.reading.splits import ALL, TRAIN, MissingSplitError, UndividedError
from plimsoll.data.shards.cache import cache_folder
from plimsoll.data.shards.mix import Mix, find_mix
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundData:
    """Data that is known to exist, and has not been read yet."""

    source: Source
    content: Mix | Listing
    has_chats: bool = False
    """By its first rows. It is asked only of files that are trained on, where no template is named."""

    def manner(self, pack: bool | None) -> tuple[PromptFormat, bool]:
        """How its prompts are formatted, and whether it is packed.

        Files are if any source begins with text: in rows a book would become its lines, and in windows a chat is whole.
        """
        if isinstance(self.content, Mix):
            return self.content.manifest.prompts, self.content.manifest.pack if pack is None else pack
        prompts = PromptFormat.of(self.content.first)
        if pack is None:
            pack = prompts.kind == "text" or any(map(_begins_with_text, self.content.by_source[1:]))
        return prompts, pack


def _begins_with_text(listing: Listing) -> bool:
    # An empty source does no harm, and a broken one is reported when it is read.
    with suppress(InputError):
        return isinstance(listing.first, PlainText)
    return False


def find_data(settings: Settings, ranks: Ranks) -> tuple[FoundData, FoundData | None]:
    """What to train on, and what --val-data names."""
    cache = cache_folder(settings.cache_dir)
    names = settings.data or [ranks.once_per_node(lambda: str(builtin_text(cache)))]
    common = replace(Source.of("", settings), out=run_folder(settings), cache=cache)
    sources = ranks.on_lead(lambda: _pinned_sources(list(dict.fromkeys(names)), common))
    others = ranks.on_lead(lambda: [_validation_source(name, sources) for name in settings.val_data or ()])
    training, validation = ranks.once_per_node(lambda: _find_both(sources, others, cache))
    for name in ("data_weights", "max_rows") if isinstance(training, Path) else ():
        if getattr(settings, name):
            raise InputError(
                f"{sources[0].name} is a mix, whose recipe has settled how much it has of each source.",
                f"Drop {flag(name)}. Give the recipe a `weight` for each and `budget_tokens`, or the run --max-steps.",
            )
    return _opened(sources, training), None if validation is None else _opened(others, validation)


def _pinned_sources(names: Sequence[str], common: Source) -> list[Source]:
    """Among several, the config and the split are for those that can have one, and each revision is a data set's."""
    sources = [replace(common, name=name) for name in names]
    if any(source.may_have_splits for source in sources):
        split = common.split if common.split_version > 2 and common.split in (TRAIN, ALL) else None
        sources = [each if each.may_have_splits else replace(each, config=None, split=split) for each in sources]
    if not (on_hub := list(filter(is_hub_name, names))):
        return sources
    given = common.revision.split(",") if common.revision and len(on_hub) > 1 else [common.revision] * len(on_hub)
    if len(given) != len(on_hub):
        raise InputError(
            f"--data names {len(on_hub)} data sets on the Hub, and --data-revision is for {len(given)}.",
            "Give one for each, in their order, with commas between them.",
        )
    revisions = dict(zip(on_hub, given, strict=True))
    return [pinned(replace(source, revision=revisions.get(source.name))) for source in sources]


def _validation_source(name: str, training: Sequence[Source]) -> Source:
    """Of a source that is also trained on, its validation split if it can have one, and otherwise the same files."""
    for source in training:
        if name == source.name or (source.split_version > 1 and _place(name) == _place(source.name)):
            return replace(source, split="validation") if source.may_have_splits else source
    other = replace(training[0], name=name, config=None, split=None, revision=None)
    return pinned(replace(other, is_trained_on=False))


def _place(name: str) -> Path:
    return Path(name).expanduser().resolve()


def _find_both(
    sources: Sequence[Source], others: Sequence[Source], cache: Path
) -> tuple[Listing | Path, Listing | Path | None]:
    """A mix is given as its folder, which each rank opens for itself."""
    mix = _mix_among(sources, cache)
    if not others:
        return mix or _joined(sources, [Listing.of(source) for source in sources]), None
    if mix and [_place(each.name) for each in others] == [_place(sources[0].name)]:
        return mix, mix
    validation = _mix_among(others, cache) or _joined(others, [_validation_files(each, sources) for each in others])
    held = _held_out(validation, others, sources) if isinstance(validation, Listing) and not mix else set()
    training = mix or _without(_joined(sources, [Listing.of(source, held) for source in sources]), held)
    if isinstance(training, Path) or isinstance(validation, Path) or not training.source.max_rows:
        return training, validation
    # --max-rows cuts only what is trained on, which the user may mean to validate on too.
    if _identities(training) == _identities(validation):
        return training, training
    return training, replace(validation, source=replace(validation.source, max_rows=None))


def _identities(listing: Listing) -> frozenset[Hashable]:
    return frozenset(file.identity for file in listing.files)


def _held_out(validation: Listing, others: Sequence[Source], training: Sequence[Source]) -> set[Hashable]:
    """A folder within the training data is held out whole, unless it has files that are named for training."""
    held = set(_identities(validation))
    for source in others:
        place = _place(source.name)
        if place.is_dir() and any(_place(each.name) in place.parents for each in training):
            files = _identities(Listing.of(source))
            held |= files if files & held else set()
    return held


def _mix_among(sources: Sequence[Source], cache: Path) -> Path | None:
    for source in sources:
        is_whole = source.config is None and source.split is None
        if is_whole and (folder := find_mix(source.name, cache, source.revision, source.patience)):
            if len(sources) > 1:
                raise InputError(
                    f"{source.name} is a mix, which cannot be read together with other data.",
                    "Add the other sources to its recipe, and build a mix of them all.",
                )
            return folder
    return None


def _validation_files(source: Source, training: Sequence[Source]) -> Listing:
    if source.split is None and source.split_version > 1 and source.may_have_splits:
        return _validation_split(source)
    try:
        return Listing.of(source)
    except UndividedError:
        if is_hub_name(source.name):
            raise
    # A folder with no splits that both flags name can only mean the same files.
    return Listing.of(next((each for each in training if each.name == source.name), source))


def _validation_split(source: Source) -> Listing:
    """Of a folder or a data set that --data does not name. One with a single split is meant whole."""
    try:
        return Listing.of(replace(source, split="validation"))
    except MissingSplitError as error:
        if len(error.splits) > 1:
            raise InputError(error.cause, "Give --val-data the files that you mean, or use --val-frac.") from None
    return Listing.of(source)


def _joined(sources: Sequence[Source], listings: Sequence[Listing]) -> Listing:
    if len(listings) == 1:
        return listings[0]
    files = each_once(file for listing in listings for file in listing.files)
    joins, taken = [], set[Hashable]()
    for source, listing in zip(sources, listings, strict=True):
        joins.append((source.name, own := _identities(listing) - taken))
        taken |= own
    return Listing(_as_one(sources), files, [file for listing in listings for file in listing.held_out], joins)


def _as_one(sources: Sequence[Source]) -> Source:
    """Its revision is what --data-revision takes to give the same commits again."""
    revision = ",".join(source.revision for source in sources if source.revision) or None
    return replace(sources[0], name=", ".join(source.name for source in sources), revision=revision)


def _without(training: Listing, held: Collection[Hashable]) -> Listing:
    """Where both flags name exactly the same files, the user means it."""
    if training.source.split_version == 1 or _identities(training) == held:
        return training
    name, kept = training.source.name, [file for file in training.files if file.identity not in held]
    if not kept:
        raise InputError(
            f"--val-data takes in every file of {name}, so none is left to train on.", "Narrow --val-data."
        )
    if count := len(training.files) - len(kept):
        log.info("%s: leaving out %s that --val-data names.", name, counted(count, "file"))
    return replace(training, files=kept, held_out=[file for file in training.held_out if file.identity not in held])


def _opened(sources: Sequence[Source], found: Listing | Path) -> FoundData:
    return FoundData(_as_one(sources), Mix(found) if isinstance(found, Path) else found)
