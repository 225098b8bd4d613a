"""The log-probabilities that a model gives whole replies. A checkpoint holds those of the run's reference.

They go by the replies' own tokens, so they hold for any order, split or file that has them.
"""

from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from plimsoll.data.shards.corpus import Sample
from plimsoll.storage.files import Record

REFERENCE = "reference.safetensors"

LogProbs = dict[int, float]
"""The sum over a document's targets, by its `key_of`."""


def key_of(document: Sample) -> int:
    return int.from_bytes(document.digest()[:8], "little", signed=True)


def write_log_probs(log_probs: LogProbs, path: Path) -> None:
    """The same bytes each time, which the Hub then stores once."""
    keys = sorted(log_probs)
    columns = {"keys": np.array(keys, np.int64), "log_probs": np.array([log_probs[key] for key in keys], np.float64)}
    save_file(columns, path, {"plimsoll": Record().model_dump_json()})


def read_log_probs(path: Path) -> LogProbs:
    with safe_open(path, framework="numpy") as file:
        Record.parse(file.metadata()["plimsoll"].encode(), path.name)
        return dict(zip(file.get_tensor("keys").tolist(), file.get_tensor("log_probs").tolist(), strict=True))
