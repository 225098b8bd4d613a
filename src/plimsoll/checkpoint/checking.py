"""An export checks itself: loaded as its user will load it, it has to repeat the trial of its checkpoint."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from plimsoll.checkpoint.plain_loading import examine
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.trial import Deviation, TextTrial, noise_in, rounding_of
from plimsoll.config.units import format_size
from plimsoll.errors import CheckpointError, DoesNotFitError, first_line
from plimsoll.memory import host
from plimsoll.memory.meter import is_oom
from plimsoll.model.alibi import ALIBI
from plimsoll.model.lora.adapters import ADAPTER_CONFIG
from plimsoll.model.quantization.packed import is_packed
from plimsoll.storage.contents import entry_of
from plimsoll.storage.ownership import Receipt
from plimsoll.store.layout import TRIAL

_UNCHECKED = "To have the files all the same, use `plimsoll export --no-check`."


class MismatchError(Exception):
    """An export is not the model that was trained. The message says how it differs."""


class CannotRunError(MismatchError):
    """Plain transformers fails on it, on a CPU."""


def export_with_trial(
    saved: SavedModel, to: Path, trial: TextTrial | None, merge: bool = False, dtype: torch.dtype | None = None
) -> TextTrial | None:
    """Gives the trial that this export has to repeat. It goes along, so that exports of the export are checked too."""
    saved.export(to, merge, dtype)
    if trial is None:
        return None
    trial = trial.rounded(rounding_of(dtype or torch.float32))
    if merge:
        trial = trial.model_copy(update={"quantization": None})
    (to / TRIAL).write_bytes(content := trial.to_bytes())
    (to / Receipt.FILE).write_bytes(Receipt(files={**Receipt.files_in(to), TRIAL: entry_of(content)}).to_bytes())
    return trial


def check_export(saved: SavedModel, folder: Path, trial: TextTrial) -> Deviation:
    """In this process. The model runs on the CPU, from mapped files."""
    _require_room(saved, folder, trial)
    # Plimsoll has the ALiBi model's code itself.
    is_trusted = saved.trust_remote_code and saved.blueprint.config.model_type != ALIBI
    try:
        # peft's advice on merging is not for someone who is only shown a verdict.
        with warnings.catch_warnings(action="ignore"):
            findings = examine(str(folder), trial.model_dump(), is_trusted)
    except Exception as error:  # Whatever a user would run into.
        if is_oom(error):
            raise DoesNotFitError(
                f"The check of the export ran out of memory: {first_line(error)}", _UNCHECKED
            ) from None
        raise CannotRunError(f"plain transformers cannot run it ({first_line(error)})") from None
    return judge(trial, findings)


def judge(trial: TextTrial, findings: dict[str, Any]) -> Deviation:
    """What `plain_loading` found, here or in the clean room."""
    if "tokens" in findings:
        require_same_tokens(trial, findings["tokens"])
    return require_rounding(trial.deviation(findings["exact"], noise_in(findings)))


def require_same_tokens(trial: TextTrial, tokens: list[int]) -> None:
    if any(ours != theirs for ours, theirs in zip(trial.tokens[: trial.text_tokens], tokens, strict=False)):
        raise MismatchError("its tokenizer does not give the recorded tokens")


def require_rounding(deviation: Deviation) -> Deviation:
    if not deviation.is_rounding:
        raise MismatchError(f"its {deviation}")
    return deviation


@contextmanager
def refusing_a_mismatch(saved: SavedModel, name: object) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        if saved.manifest is None and (saved.folder / TRIAL).exists():
            fix = f"If you have changed the model in {saved.folder} on purpose, delete its {TRIAL}."
        else:
            fix = f"{saved.folder} is untouched. Check the versions of transformers and peft."
        raise CheckpointError(
            f"{name} would not be the model that was trained, so it is not written: {error}.", f"{fix} {_UNCHECKED}"
        ) from None


def _require_room(saved: SavedModel, folder: Path, trial: TextTrial) -> None:
    """transformers stacks a layer's experts as it loads them, so those do not stay mapped."""
    experts = sum(parameter.numel() for parameter in saved.blueprint.skeleton.parameters() if parameter.ndim > 2)
    if (folder / ADAPTER_CONFIG).exists():
        is_rewritten = is_packed(saved.blueprint.config) or "rounded" in (trial.quantization or {})
        needed = (saved.blueprint.n_params if is_rewritten else experts) * saved.base_dtype.itemsize
    else:
        needed = sum(file.stat().st_size for file in folder.glob("*.safetensors")) * experts // saved.blueprint.n_params
    if needed and needed > (room := host.available_bytes()):
        raise DoesNotFitError(
            f"The check takes {format_size(needed)} of host memory, and {format_size(room)} is available.",
            _UNCHECKED,
        )
