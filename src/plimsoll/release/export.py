"""`plimsoll export`: a folder or a GGUF file that appears whole and checked or not at all, and replaces nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors import SafetensorError

from plimsoll.checkpoint.checking import check_export, export_with_trial, refusing_a_mismatch
from plimsoll.checkpoint.piecewise import running_on
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.trial import FP32_ROUNDING, TextTrial, TrialInput
from plimsoll.config.units import format_size
from plimsoll.engine.precision import DTYPES
from plimsoll.errors import DivergedError, InputError, first_line, missing_extra
from plimsoll.model.quantization.four_bit import recipe
from plimsoll.release import llama_cpp
from plimsoll.release.loading import tokenizer_of, trial_tokens, using
from plimsoll.release.options import FOUR_BIT_TYPES, Dtype, ExportOptions, GgufType
from plimsoll.release.overflow import require_to_fit_fp16
from plimsoll.storage.files import aside, move_into_place, write_atomically
from plimsoll.store.layout import TRIAL

log = logging.getLogger(__name__)


def export_folder(where: str, out: Path, options: ExportOptions) -> None:
    out = _vacant(out)
    with using(where, options.trust_remote_code, options.step) as saved:
        if out.is_relative_to(saved.folder.resolve()):
            raise InputError(f"{out} lies inside the model's own folder.", "Give an --out elsewhere.")
        dtype = dtype_for(saved, options.dtype, options.merge, options.check)
        with _written_aside(out) as partial, refusing_a_mismatch(saved, out):
            trial = export_with_trial(saved, partial, TextTrial.in_folder(saved.folder), options.merge, dtype)
            if trial is None:
                log.info("%s has no %s from its training, so the export is not checked.", where, TRIAL)
            elif options.check:
                log.info("Checked in plain transformers: its %s.", check_export(saved, partial, trial))
    what = "a LoRA adapter, which loads its base" if saved.is_adapter and not options.merge else "a whole model"
    in_dtype = "".join(f" in {name}" for name, each in DTYPES.items() if each == dtype)
    log.info("%s holds %s%s, for transformers' from_pretrained.", out, what, in_dtype)


def export_gguf(where: str, out: Path, kind: GgufType, options: ExportOptions) -> None:
    if find_spec("gguf") is None:
        raise missing_extra("A GGUF export", "gguf", "gguf")
    from plimsoll.release.gguf_export import modelfile_for

    if kind in FOUR_BIT_TYPES:
        llama_cpp.require_quantizer(kind)
    out = _vacant(out)
    beside = _vacant(out.with_suffix(".Modelfile"))
    with using(where, options.trust_remote_code, options.step) as saved:
        with _written_aside(out) as partial, refusing_a_mismatch(saved, out):
            _write_checked_gguf(saved, partial, out.stem, kind, options.check)
        log.info("%s holds the model in %s (%s), for llama.cpp.", out, kind, format_size(out.stat().st_size))
        if (text := modelfile_for(saved, out.name)) is None:
            return log.warning("There is no Modelfile: Ollama's templates cannot say what this chat template does.")
        with writing(beside):
            write_atomically(_vacant(beside), text.encode())
        return log.info("For Ollama: ollama create NAME -f %s", beside)


def dtype_for(saved: SavedModel, asked: Dtype, merge: bool, check: bool = True) -> torch.dtype | None:
    """`None` leaves the weights as they are."""
    if asked == "fp16" and check and (merge or not saved.is_adapter):
        require_to_fit_fp16(saved, trial_tokens(saved))
    if asked != "auto":
        return DTYPES[asked]
    if saved.is_adapter:
        return saved.base_dtype if merge else None
    # An export that was rounded once is not rounded again.
    is_fp32 = saved.manifest is not None or saved.blueprint.config.dtype == torch.float32
    return saved.base_dtype if is_fp32 and saved.base_dtype != torch.float32 else None


def trial_of(saved: SavedModel) -> TextTrial:
    """That of its training. A model that has none stands for itself, as Plimsoll loads it."""
    if trial := TextTrial.in_folder(saved.folder):
        return trial
    log.info("It has no %s from its training, so the export is compared with the model as Plimsoll loads it.", TRIAL)
    model = running_on(saved.pieces(), saved.empty())
    given = TrialInput.of(tokenizer_of(saved), model.config)
    quantization = recipe(saved.blueprint.skeleton, saved.blueprint.config, saved.rounds_base)
    with torch.no_grad():
        trial = TextTrial.of(given, model(torch.tensor([given.tokens])).logits[0], FP32_ROUNDING, quantization)
    if trial is None:
        raise DivergedError(
            "The model's logits are not finite.", "Its weights have diverged: use an earlier checkpoint."
        )
    return trial


def _write_checked_gguf(saved: SavedModel, path: Path, name: str, kind: GgufType, check: bool) -> None:
    from plimsoll.release.gguf_check import check_gguf
    from plimsoll.release.gguf_export import row_lengths, write_gguf

    with aside(path.parent) as wide:
        if kind in FOUR_BIT_TYPES:
            llama_cpp.require_whole_blocks(row_lengths(saved), kind)
            write_gguf(saved, wide, name, "bf16")
            llama_cpp.quantize(wide, path, kind)
        else:
            write_gguf(saved, path, name, kind)
        if not check:
            return
        trial = trial_of(saved)
        if wide.exists():
            # 4 bits would hide much, so the file that they are made from is checked too.
            check_gguf(saved, wide, "bf16", trial)
    log.info("Checked in %s: its %s.", *check_gguf(saved, path, kind, trial))
    if not llama_cpp.is_installed(llama_cpp.SCORER):
        log.info("llama.cpp has not run the file: %s is not on the PATH.", llama_cpp.SCORER)


def _vacant(out: Path) -> Path:
    out = out.resolve()
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    # A shell whose folder is replaced is left in one that no longer exists.
    if (out.exists() and not is_empty_folder) or out == Path.cwd():
        raise InputError(f"{out} exists already.", "Give a new --out, or delete that first.")
    return out


@contextmanager
def _written_aside(out: Path) -> Iterator[Path]:
    with writing(out), aside(out.parent) as partial:
        yield partial
        move_into_place(partial, _vacant(out))


@contextmanager
def writing(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        fix = "Check the path, the permissions and the free space."
        raise InputError(f"Cannot write {out}: {first_line(error)}.", fix) from None
