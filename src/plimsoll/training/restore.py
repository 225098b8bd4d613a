"""Continuing from a checkpoint: checking that it is the same run, and handing its tensors to every rank."""

from collections.abc import Iterator

from torch import Tensor

from plimsoll.checkpoint.state import Records
from plimsoll.checkpoint.tensors import StoredTensors, state_name
from plimsoll.config.resolve import another_run
from plimsoll.data.sampling.steps import Cursor
from plimsoll.engine.ranks import Ranks
from plimsoll.store.catalogue import Verified
from plimsoll.training.inputs import Inputs


def require_same_run(stored: Records, inputs: Inputs, start: Cursor) -> None:
    """`start` is where a new run on these inputs would begin."""
    old, new = stored.settings.settings, inputs.settings
    comparisons = (
        ("tokenizer", old["tokenizer"], new.tokenizer, stored.progress.tokenizer_sha, inputs.tokenizer_sha),
        ("data", old["data"], new.data, stored.cursor.dataset_files_sha, start.dataset_files_sha),
        ("sample order", old["data_seed"], new.data_seed, stored.cursor.shuffle_perm_sha, start.shuffle_perm_sha),
    )
    for what, old_name, new_name, old_sha, new_sha in comparisons:
        if old_sha != new_sha:
            raise another_run(
                f"The {what} differs from the checkpoint's: {old_name} ({old_sha[:12]}) -> {new_name} ({new_sha[:12]})."
            )


class SharedTensors:
    """The lead reads each tensor and passes it on, so that no other rank needs the files, or more than one tensor."""

    def __init__(self, checkpoint: Verified, ranks: Ranks) -> None:
        self.stored = StoredTensors(checkpoint)
        self._ranks = ranks

    def weight(self, name: str) -> Tensor:
        return self._ranks.from_lead(lambda: self.stored.read(name))

    def optimizer_state(self, parameter: str) -> Iterator[tuple[str, Tensor]]:
        return ((key, self.weight(state_name(parameter, key))) for key in self.stored.state_keys(parameter))
