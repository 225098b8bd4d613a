"""The end of a launch: a complete run's `final/`, the result, and the report, with a diagnosis after a failure."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from plimsoll.checkpoint.checking import CannotRunError, check_export, refusing_a_mismatch
from plimsoll.checkpoint.choice import RunSteps
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.state import Records
from plimsoll.checkpoint.trial import TextTrial
from plimsoll.config.resolve import is_demo
from plimsoll.config.settings import Settings
from plimsoll.config.units import counted
from plimsoll.console import announce
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import DivergedError, DoesNotFitError, PlimsollError, first_line
from plimsoll.plan.doctor.diagnosis import remedy
from plimsoll.report.history import History
from plimsoll.store.catalogue import Verified
from plimsoll.store.layout import FINAL, METRICS, TRIAL
from plimsoll.store.outputs import replacing_final
from plimsoll.training.banner import advise
from plimsoll.training.checkpointer import Checkpointer
from plimsoll.training.oom import RestartNeededError
from plimsoll.training.result import TrainResult
from plimsoll.training.spec import RunSpec
from plimsoll.training.trackers import load_trackers

log = logging.getLogger(__name__)

_DEMO_PROMPT = "Return the"


def conclude(spec: RunSpec, checkpointer: Checkpointer) -> TrainResult:
    """On the lead."""
    settings, total_steps, checkpoint = spec.settings, spec.schedule.total_steps, checkpointer.newest
    if checkpoint is None:
        return TrainResult(out=checkpointer.folder, total_steps=total_steps)
    records, step, final = Records.read(checkpoint.folder), checkpoint.manifest.step, None
    progress, is_complete = records.progress, step == spec.final_step(records)
    announce("Checkpoint", f"{checkpoint.folder}: {len(checkpoint.manifest.files)} files verified by SHA-256")
    if settings.hub_repo:
        check = "downloaded again and hashed" if settings.hub_verify == "download" else "checked by the Hub's hashes"
        announce("Hub", f"{settings.hub_repo}: step {step:,}, {check}" + "; no copy stays here" * settings.prune)
    if is_complete and step < total_steps:
        stalled = f"it has not improved for {counted(progress.validations_since_best, 'validation')}"
        goes_on = f"--early-stop {progress.validations_since_best + 1} or more trains on"
        announce("Early stop", f"at step {step:,} of {total_steps:,}, as {stalled}; {goes_on}")
    if (settings.keep_best or settings.early_stop) and progress.best_step is not None:
        where = _place_of(progress.best_step, spec, checkpointer)
        announce("Best", f"step {progress.best_step:,}, with a validation loss of {progress.best_val_loss:.4f}{where}")
    if is_complete:
        final = _write_final(spec, checkpointer, checkpoint)
        announce("Final", f"{final}, of step {step:,}, for transformers' from_pretrained")
        if settings.early_stop and (best := progress.best_step) and best != step and _is_kept(best, spec, checkpointer):
            announce("", f"for the best in its place: plimsoll export {checkpointer.folder} --step {best} --out DIR")
        if is_demo(settings):
            announce("Sample", _sample_text(final))
    if checkpointer.mirror is not None:
        with checkpointer.explaining_faults("finish the run"):
            checkpointer.mirror.conclude(final)
    return TrainResult(
        out=checkpointer.folder,
        step=step,
        total_steps=total_steps,
        loss=progress.loss,
        val_loss=progress.val_loss,
        checkpoint=checkpoint.folder if checkpoint.folder.exists() else None,
        final=final,
    )


def _is_kept(step: int, spec: RunSpec, checkpointer: Checkpointer) -> bool:
    is_here = any(each.manifest.step == step for each in checkpointer.store.catalogue().of_run(spec.run_id))
    return is_here or (checkpointer.mirror is not None and checkpointer.mirror.holds(step))


def _place_of(step: int, spec: RunSpec, checkpointer: Checkpointer) -> str:
    here = [each.path for each in checkpointer.store.catalogue().of_run(spec.run_id) if each.manifest.step == step]
    if checkpointer.mirror and checkpointer.mirror.holds(step) and (spec.settings.prune or not here):
        return f": plimsoll checkpoints pull {spec.settings.hub_repo} --step {step} --out DIR"
    if here:
        return f": {checkpointer.folder / here[0]}"
    return ", was not kept. To have it, train again with --keep-best from the start, into a new --out"


def _write_final(spec: RunSpec, checkpointer: Checkpointer, last: Verified) -> Path:
    summary, final = RunSteps(checkpointer.store).final_for(last.manifest.step), checkpointer.folder / FINAL
    if summary is None or summary.manifest_sha256 != last.manifest_sha256:
        saved = SavedModel(last.folder, last.manifest, spec.settings.trust_remote_code)
        with (
            checkpointer.explaining_faults(f"write {FINAL}/"),
            refusing_a_mismatch(saved, final),
            replacing_final(checkpointer.store, spec.run_id) as partial,
        ):
            saved.export(partial)
            announce("Check", _checked(saved, partial))
    return final


def _checked(saved: SavedModel, export: Path) -> str:
    if (trial := TextTrial.in_folder(saved.folder)) is None:
        return f"none, as the checkpoint has no {TRIAL}"
    try:
        return f"in plain transformers, {check_export(saved, export, trial)}"
    except DoesNotFitError as error:
        # A run that was sharded over many hosts may be too large for one, and is no worse for that.
        return f"none. {error.cause}"
    except CannotRunError as error:
        if not saved.trust_remote_code:
            raise
        # A model's own code may need a GPU.
        return f"none, as on a CPU {error}"


def _sample_text(final: Path) -> str:
    """Loaded as a user would load it, with nothing but transformers."""
    model = AutoModelForCausalLM.from_pretrained(final, use_kernels=False)
    tokenizer = AutoTokenizer.from_pretrained(final)
    prompt = tokenizer(_DEMO_PROMPT, return_tensors="pt")
    length = max(1, min(110, model.config.max_position_embeddings - prompt.input_ids.shape[1]))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        ids = model.generate(**prompt, min_new_tokens=length, max_new_tokens=length, do_sample=True, temperature=0.6)
    text: str = tokenizer.decode(ids[0], skip_special_tokens=True)
    return "".join(character if character.isprintable() else " " for character in text)


@contextmanager
def reviewing(settings: Settings, out: Path, ranks: Ranks) -> Iterator[None]:
    if ranks.is_lead:
        advise(settings)
        load_trackers(settings.report_to)
    try:
        yield
    except DivergedError:
        # All ranks raise this one together. The others wait, because torchrun ends the lead when one of them leaves.
        ranks.on_lead(lambda: _look_back(out, has_failed=True))
        raise
    except PlimsollError as error:
        if ranks.is_lead and not isinstance(error, RestartNeededError):
            _look_back(out, has_failed=True)
        raise
    if ranks.is_lead and not settings.probe_only:
        _look_back(out, has_failed=False)


def _look_back(out: Path, has_failed: bool) -> None:
    try:
        if not ((out / METRICS).exists() and (out / METRICS).stat().st_size):
            return
        for finding in History.read(out).diagnose().findings if has_failed else []:
            log.warning("%s: %s; %s. Try %s", finding.code, finding.evidence, finding.arithmetic, remedy(finding))
        _write_page(out)
    except Exception as error:  # The run's outcome stands, whatever becomes of its report.
        log.warning("The report was not written: %s", first_line(error))


def _write_page(out: Path) -> None:
    # Imported late, so that matplotlib takes no memory from training.
    from plimsoll.report.page import write_report

    announce("Report", write_report([out], is_asked_for=False))
