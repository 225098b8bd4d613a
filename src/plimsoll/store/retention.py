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
        if self.keep_best:
            kept.update(best_by_validation_set({key: manifests[key] for key in reversed(current)}).values())
        return kept


def best_by_validation_set(manifests: Mapping[Key, Manifest]) -> dict[str | None, Key]:
    """Losses on other held-out samples cannot be compared, so each set has its own best. Of equals it is the first."""
    losses = {key: each.val_loss for key, each in manifests.items() if each.val_loss is not None}
    best_first = sorted(losses, key=losses.__getitem__)
    return {manifests[key].validation_sha: key for key in reversed(best_first)}
