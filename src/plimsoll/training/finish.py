"""The end of a start: its result, a complete run's `final/`, and for the demo a sample of what was learnt."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.state import Records
from plimsoll.checkpoint.summary import exported_from
from plimsoll.config.resolve import is_demo
from plimsoll.console import announce
from plimsoll.storage.files import aside
from plimsoll.store.catalogue import Verified
from plimsoll.store.layout import FINAL
from plimsoll.training.folder import RunFolder
from plimsoll.training.result import TrainResult
from plimsoll.training.start import Plan

_DEMO_PROMPT = "Return the"


def conclude(plan: Plan, folder: RunFolder, checkpoint: Verified | None) -> TrainResult:
    settings, total_steps = plan.settings, plan.schedule.total_steps
    if checkpoint is None:
        return TrainResult(out=folder.path, total_steps=total_steps)
    progress, step, final = Records.read(checkpoint.folder).progress, checkpoint.manifest.step, None
    announce("Checkpoint", f"{checkpoint.folder}: {len(checkpoint.manifest.files)} files verified by SHA-256")
    if settings.hub_repo:
        check = "downloaded again and hashed" if settings.hub_verify == "download" else "checked by the Hub's hashes"
        announce("Hub", f"{settings.hub_repo}: step {step:,}, {check}" + "; no copy stays here" * settings.prune)
    if settings.keep_best and progress.best_step is not None:
        where = _place_of(progress.best_step, plan, folder)
        announce("Best", f"step {progress.best_step:,}, with a validation loss of {progress.best_val_loss:.4f}{where}")
    if step == total_steps:
        final = _write_final(folder, checkpoint, settings.trust_remote_code)
        announce("Final", f"{final}, for transformers' from_pretrained")
        if is_demo(settings):
            announce("Sample", _sample_text(final))
    with folder.explaining_faults("finish the run"):
        folder.keeper.conclude(final)
    return TrainResult(
        out=folder.path,
        step=step,
        total_steps=total_steps,
        loss=progress.loss,
        val_loss=progress.val_loss,
        checkpoint=checkpoint.folder if checkpoint.folder.exists() else None,
        final=final,
    )


def _place_of(step: int, plan: Plan, folder: RunFolder) -> str:
    here = [each.path for each in folder.store.catalogue().of_run(plan.run_id) if each.manifest.step == step]
    if folder.keeper.keeps_elsewhere(step) and (plan.settings.prune or not here):
        return f": plimsoll checkpoints pull {plan.settings.hub_repo} --step {step} --out DIR"
    if here:
        return f": {folder.path / here[0]}"
    return ", was not kept. To have it, train again with --keep-best from the start, into a new --out"


def _write_final(folder: RunFolder, checkpoint: Verified, trust_remote_code: bool) -> Path:
    final = folder.path / FINAL
    if exported_from(folder.store) != checkpoint.manifest_sha256:
        with folder.explaining_faults(f"write {FINAL}/"), aside(folder.path) as partial:
            SavedModel(checkpoint.folder, checkpoint.manifest, trust_remote_code).export(partial)
            folder.replace_final(partial)
    return final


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
