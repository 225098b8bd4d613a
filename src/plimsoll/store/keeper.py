"""What a run asks of the place where its checkpoints are kept, and the answer when that is the local disk alone."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from plimsoll.config.settings import Settings
from plimsoll.storage.files import DamageError
from plimsoll.store.catalogue import Verified
from plimsoll.store.local import LocalStore
from plimsoll.store.retention import Retention


@dataclass(frozen=True)
class Policy:
    local: Retention
    remote: Retention
    push_every_steps: int | None = None
    hand_over: bool = False
    """Delete local copies of what the Hub holds."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        local, remote = (
            Retention(keep, settings.keep_best) for keep in (settings.keep, settings.hub_keep or settings.keep)
        )
        return cls(local, remote, settings.push_every_steps, settings.prune)


class Keeper:
    """Its methods are listed in the order of a start. `HubKeeper` is the other implementation."""

    pushed_step: int | None = None

    def __init__(self, local: LocalStore) -> None:
        self.local = local
        self._policy = Policy(Retention(1), Retention(1))

    def newest(self) -> Verified | None:
        return self.local.newest()

    def admit(self, run_id: str | None) -> None:
        """Raise if this run, or with `None` a new one, would overwrite another that is kept elsewhere."""

    def begin(self, policy: Policy, origin: Verified | None) -> None:
        self._policy = policy
        self.local.give_up(self.local.catalogue().abandoned())

    def proven(self, checkpoint: Verified) -> None:
        """A healthy step has followed the newest checkpoint, so older ones may go."""
        self.local.prune(checkpoint, self._policy.local)

    def poll(self) -> None:
        """Between steps, while no save is under way."""

    def seconds_to_secure(self, n_bytes: int) -> float:
        """How long `secure` would take for a checkpoint of that size."""
        return 0.0

    def retreat(self, run_id: str, last_good_step: int) -> Verified | None:
        """Point to the newest intact checkpoint up to `last_good_step`, if there is one."""
        for stored in self.local.fit(run_id):
            if stored.manifest.step <= last_good_step:
                with suppress(DamageError):
                    self.local.retreat_to(good := self.local.verify(stored.reference))
                    return good
        return None

    def secure(self, checkpoint: Verified, is_healthy: bool) -> None:
        """The start ends on this checkpoint. Returns once it is verified wherever it is kept."""
        if is_healthy:
            self.local.prune(checkpoint, self._policy.local)

    def keeps_elsewhere(self, step: int) -> bool:
        return False

    def conclude(self, final: Path | None) -> None:
        """Nothing will read the last checkpoint any more."""

    def close(self) -> None:
        pass
