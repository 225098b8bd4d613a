"""`--continue-from`: a new run that begins with an earlier one's weights and optimizer state.

The earlier run is only read. The new one saves what it took as its own checkpoint of step 0, and needs it no longer.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.choice import RunSteps
from plimsoll.checkpoint.saved import open_model
from plimsoll.checkpoint.state import Checkpoint, Records
from plimsoll.config.continued import continued_settings
from plimsoll.config.settings import Settings
from plimsoll.config.units import counted
from plimsoll.console import announce
from plimsoll.data.encoding.choice import choose_template
from plimsoll.data.encoding.tokenizer import equivalent_shas, load_tokenizer
from plimsoll.data.reading.rows import NO_TEMPLATE, PromptFormat
from plimsoll.data.sampling.steps import Cursor
from plimsoll.engine.base import WeightSource
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import CheckpointError, InputError
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.configs import position_limit
from plimsoll.model.freezing import frozen_names
from plimsoll.plan.schedule import Schedule
from plimsoll.storage.files import DamageError, aside
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Reference, Verified, first_intact, verify
from plimsoll.store.layout import MANIFEST
from plimsoll.store.local import LocalStore
from plimsoll.store.runs import open_store
from plimsoll.training.prompt_formats import keeps_pairs_raw, with_the_datas_template
from plimsoll.training.sources import FoundData

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 60.0
_WEIGHTS_ALONE = "To take only the weights, give --warmstart-from in place of --continue-from."
# A rate that rises by more than this at once would usually be given a warm-up.
_SAFE_RISE = 2


@contextmanager
def earlier_checkpoint(name: str, scratch: Path) -> Iterator[Checkpoint]:
    """Verified. One on the Hub is downloaded to `scratch`, for as long as this lasts."""
    with ExitStack() as stack:
        if (folder := Path(name).expanduser()).joinpath(MANIFEST).exists():
            files, role = _verified(folder), ""
        else:
            run, download = _run(name), stack.enter_context(aside(scratch))
            kept = {each.candidate: each for each in run.preferred()}
            files, chosen = first_intact(
                kept, lambda each: (_obtained(kept[each].store, each.reference, download), kept[each]), name
            )
            role = f": {run.role_of(chosen)}"
        announce(
            "Continuing", f"the weights and the optimizer's state of {name}, at step {files.manifest.step:,}{role}"
        )
        yield Checkpoint(files, Records.read(files.folder))


@contextmanager
def earlier_files(name: str) -> Iterator[Path]:
    """For a plan or a preview: a folder with the checkpoint's files, of which the tensors may be missing."""
    try:
        if (folder := Path(name).expanduser()).joinpath(MANIFEST).exists():
            yield folder
            return
        kept = _run(name).preferred()[0]
        with TemporaryDirectory() as scratch:
            _copy(kept.store, kept.candidate.reference, Path(scratch), with_tensors=False)
            yield Path(scratch)
    except DamageError as error:
        raise _damaged(name, error) from None


def as_continued(given: Settings) -> Settings:
    with earlier_files(str(given.continue_from)) as folder:
        return continuing(given, folder)


def continuing(given: Settings, checkpoint: Path) -> Settings:
    """`given`, with all that it takes from that checkpoint."""
    records = Records.read(checkpoint)
    settings = continued_settings(given, records.settings.settings, records.cursor.step)
    if settings.chat_template is None:
        tokenizer = load_tokenizer(str(checkpoint), given.trust_remote_code)
        if keeps_pairs_raw(PromptFormat.in_folder(checkpoint), tokenizer):
            return settings.model_copy(update={"chat_template": NO_TEMPLATE})
    return settings


def fitted_to_earlier(
    earlier: Records, settings: Settings, tokenizer: PreTrainedTokenizerBase, blueprint: Blueprint, data: FoundData
) -> tuple[Settings, PreTrainedTokenizerBase, Blueprint]:
    """`tokenizer` and `blueprint` are the checkpoint's. The new run may have other chats and lengths."""
    old = earlier.settings.settings
    if settings.tokenizer != old["tokenizer"] and earlier.progress.tokenizer_sha not in equivalent_shas(tokenizer):
        raise InputError(
            f"--tokenizer {settings.tokenizer} is not that of {settings.continue_from}, which is {old['tokenizer']}.",
            "Drop --tokenizer.",
        )
    if settings.chat_template != old.get("chat_template"):
        choose_template(tokenizer, settings.chat_template, settings.trust_remote_code)
    settings = with_the_datas_template(settings, tokenizer, data)
    if (lacking := len(tokenizer) - blueprint.embedding_rows) > 0:
        raise InputError(
            f"The chat template needs {counted(lacking, 'new token')}, and {settings.continue_from} has no rows for "
            "more in its weights or its optimizer's state.",
            "Keep that run's template, or give its final/ to --model in place of --continue-from.",
        )
    _require_state(settings, blueprint, old.get("freeze") or [])
    settings, blueprint = _fitted_to_length(settings, blueprint)
    return settings, tokenizer, blueprint


def require_token_rows(earlier: Blueprint, needed: Blueprint, settings: Settings) -> None:
    """`needed` has the rows of the tokens that this run's data has to teach. An adapter without them never would."""
    if needed.shapes != earlier.shapes:
        raise InputError(
            "This data needs tokens that the base has never trained, such as a chat template's markers. The adapter "
            f"of {settings.continue_from} has no rows for them in its weights or its optimizer's state.",
            f"{_WEIGHTS_ALONE} That adds the rows. It needs --model and --lora-rank too.",
        )


def warn_of_the_transition(earlier: Records, settings: Settings, schedule: Schedule, start: Cursor) -> None:
    """Of a rate or of data that does not suit what the earlier run has done."""
    cursor, old = earlier.cursor, Settings.model_construct(**earlier.settings.settings)
    last_rate = Schedule.of(old, earlier.progress.total_steps).rate(cursor.step)
    if cursor.step and schedule.rate(1) > _SAFE_RISE * last_rate:
        log.warning(
            f"The learning rate jumps from {last_rate:.3g}, at the earlier run's step {cursor.step:,}, to "
            f"{schedule.rate(1):.3g}. --warmup-steps makes it rise gradually, and --lr sets another."
        )
    order = ("dataset_files_sha", "shuffle_perm_sha")
    if cursor.step and cursor.epoch == 0 and all(getattr(cursor, name) == getattr(start, name) for name in order):
        log.warning(
            "This run begins with the very samples that the earlier one began with. --data-seed gives another order, "
            "and --resume in place of --continue-from goes on to those that it has not seen."
        )
    if cursor.step and (seen := _validated_on_and_seen(old, settings)):
        log.warning(
            f"The earlier run trained on {', '.join(seen)}, so it may have seen rows that this one validates on, and "
            "their loss would be too low. Give --val-data that neither run trains on."
        )


def _validated_on_and_seen(old: Settings, new: Settings) -> list[str]:
    """By name, since the earlier data may be gone. --val-frac holds out the same rows only of the very same data."""

    def places(names: Sequence[str] | str | None) -> dict[Path, str]:
        return {
            Path(each).expanduser().resolve(): each for each in ([names] if isinstance(names, str) else names or ())
        }

    before, now = places(old.data), places(new.data)
    if not new.val_frac:
        # Of a folder or a data set, it is the validation split.
        named = places(new.val_data).items()
        return [name for place, name in named if place.is_file() and place in before.keys() - places(old.val_data)]
    is_same_split = ([*before], old.val_frac, old.max_rows) == ([*now], new.val_frac, new.max_rows)
    return [] if is_same_split else [name for place, name in now.items() if place in before]


def first_weights(settings: Settings, ranks: Ranks) -> WeightSource:
    """Those that the run began with, for a reference that it needs again after its own step 0 is pruned."""
    assert settings.earlier_run is not None
    step, held = settings.earlier_run.step, []

    def open_them() -> None:
        saved = open_model(str(settings.continue_from), settings.trust_remote_code, step)
        held.append(saved.weights() if saved.manifest or saved.is_adapter else saved.blueprint.held_tensors())

    def read(name: str) -> Tensor:
        if name not in held[0]:
            raise InputError(f"{settings.continue_from} has no {name}, so it is another model now.", "Put it back.")
        return held[0][name].to(torch.float32)

    ranks.on_lead(open_them)
    return lambda name: ranks.from_lead(lambda: read(name))


def _run(name: str) -> RunSteps:
    store = open_store(name, _PATIENCE_SECONDS)
    if not store.catalogue().holds_a_run:
        raise InputError(
            f"{name} holds no checkpoint, and only a checkpoint has the optimizer's state.",
            f"Give a run's --out, one of its checkpoints, or its --hub-repo. {_WEIGHTS_ALONE}",
        )
    return RunSteps(store)


def _verified(folder: Path) -> Verified:
    try:
        return verify(folder)
    except DamageError as error:
        raise _damaged(folder, error) from None


def _damaged(name: object, error: DamageError) -> CheckpointError:
    return CheckpointError(f"The checkpoint {name} is damaged: {error}.", "Give --continue-from another.")


def _obtained(store: Store[Any], reference: Reference, download: Path) -> Verified:
    if isinstance(store, LocalStore):
        return store.verify(reference)
    download.mkdir(exist_ok=True)
    _copy(store, reference, download, with_tensors=True)
    return verify(download, reference.manifest_sha256)


def _copy(store: Store[Any], reference: Reference, to: Path, with_tensors: bool) -> None:
    for name, entry in store.stored(reference).manifest.files.items():
        if with_tensors or not name.endswith(".safetensors"):
            store.copy(f"{reference.path}/{name}", entry, to / name)
    (to / MANIFEST).write_bytes(store.read(f"{reference.path}/{MANIFEST}") or b"")


def _require_state(settings: Settings, blueprint: Blueprint, frozen_before: list[str]) -> None:
    """ZeRO has one step count for all parameters, so a state that began anew for some would depend on the engine."""
    if not frozen_before:
        return
    before = frozen_names(replace(blueprint, frozen=tuple(frozen_before)).skeleton)
    if thawed := sorted({*before} - {*frozen_names(blueprint.skeleton)}):
        raise InputError(
            f"{settings.continue_from} has no optimizer state for {counted(len(thawed), 'tensor')} that it froze and "
            f"this run would train, such as {thawed[0]}.",
            f"Add {','.join(frozen_before)} to --freeze. {_WEIGHTS_ALONE}",
        )


def _fitted_to_length(settings: Settings, blueprint: Blueprint) -> tuple[Settings, Blueprint]:
    """As in any new run, a model from scratch is made for its --seq-len, and another's limit lowers the default."""
    limit = position_limit(blueprint.config)
    if limit is None or settings.seq_len <= limit:
        return settings, blueprint
    if settings.model is not None:
        return settings if settings.cuts_rows else settings.model_copy(update={"seq_len": limit}), blueprint
    config = copy.deepcopy(blueprint.config)
    config.max_position_embeddings = settings.seq_len
    return settings, replace(blueprint, config=config)
