"""From --data and --val-data to the files, or the mix, that a run reads."""

from dataclasses import dataclass, replace

from plimsoll.config.settings import Settings
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.reading.source import Listing, Source, builtin_text, pinned
from plimsoll.data.shards.cache import cache_folder
from plimsoll.data.shards.mix import Mix, find_mix
from plimsoll.engine.ranks import Ranks


@dataclass(frozen=True)
class FoundData:
    """Data that is known to exist, and has not been read yet."""

    source: Source
    content: Mix | Listing

    def manner(self, pack: bool | None) -> tuple[PromptFormat, bool]:
        """How its prompts are formatted, and whether it is packed. Of files, the first row decides."""
        if isinstance(self.content, Mix):
            return self.content.manifest.prompts, self.content.manifest.pack if pack is None else pack
        prompts = PromptFormat.of(self.content.first())
        return prompts, prompts.kind == "text" if pack is None else pack


def find_data(settings: Settings, ranks: Ranks) -> tuple[FoundData, FoundData | None]:
    """What to train on, and what --val-data names."""
    name = (
        settings.data[0]
        if settings.data
        else ranks.once_per_node(lambda: str(builtin_text(cache_folder(settings.cache_dir))))
    )
    training = _find(Source.of(name, settings), settings, ranks)
    if settings.val_data is None:
        return training, None
    if settings.val_data == (name,) and isinstance(training.content, Listing) and training.source.may_have_splits:
        return training, _find(replace(training.source, split="validation"), settings, ranks)
    other = replace(training.source, name=settings.val_data[0], config=None, split=None, revision=None)
    return training, _find(other, settings, ranks)


def _find(unpinned: Source, settings: Settings, ranks: Ranks) -> FoundData:
    source = replace(unpinned, revision=ranks.on_lead(lambda: pinned(unpinned).revision))
    cache = cache_folder(settings.cache_dir)
    if source.config is None and source.split is None:
        folder = ranks.once_per_node(lambda: find_mix(source.name, cache, source.revision, source.patience))
        if folder is not None:
            return FoundData(source, Mix(folder))
    return FoundData(source, ranks.once_per_node(lambda: Listing.of(source)))
