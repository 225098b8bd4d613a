"""Which of a run's checkpoints are kept, on the disk and on the Hub. Pruning deletes the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

from plimsoll.config.settings import Settings
from plimsoll.store.catalogue import Manifest

Key = TypeVar("Key")


@dataclass(frozen=True)
class Retention:
    keep: int
    keep_best: bool = False

    @classmethod
    def of(cls, settings: Settings, on_hub: bool = False) -> Self:
        return cls(settings.hub_keep if on_hub and settings.hub_keep else settings.keep, settings.keep_best)

    def survivors(self, manifests: Mapping[Key, Manifest]) -> set[Key]:
        """The newest `keep`, the milestones and the best. A redone step counts once."""
        oldest_first = sorted(manifests, key=lambda key: manifests[key].generation)
        last_of_step = {manifests[key].step: key for key in oldest_first}
        current = [key for key in reversed(oldest_first) if last_of_step[manifests[key].step] == key]
        kept = set(current[: self.keep]) | {key for key in current if manifests[key].milestone}
        comparable = [key for key in current if manifests[key].validation_sha == manifests[current[0]].validation_sha]
        losses = {key: loss for key in reversed(comparable) if (loss := manifests[key].val_loss) is not None}
        if self.keep_best and losses:
            kept.add(min(losses, key=losses.__getitem__))
        return kept
