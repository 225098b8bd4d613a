"""What a launch inherits from a checkpoint, and whether it is still the same run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.model_files import cached_copy, read_adapter_config, read_model_files
from plimsoll.checkpoint.state import Checkpoint, Progress, Records, TrainState
from plimsoll.config.resolve import (
    Change,
    another_run,
    resumed_settings,
    run_folder,
    storable,
    with_defaults,
    without_effect,
)
from plimsoll.config.settings import ABOUT, LENGTHS, WARMUPS, OnResume, Settings
from plimsoll.config.units import counted
from plimsoll.console import announce
from plimsoll.data.encoding.choice import choose_template
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.sampling.steps import Cursor, Feed
from plimsoll.data.shards.cache import cache_folder
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.configs import stored_config
from plimsoll.model.lora.adapters import base_revision
from plimsoll.plan.arithmetic import TOKENS_PER_PARAMETER
from plimsoll.plan.schedule import RunLength, Schedule
from plimsoll.store.catalogue import Manifest
from plimsoll.store.layout import MANIFEST
from plimsoll.training.adapting import add_tokens, resumed_blueprint
from plimsoll.training.dataset import RunData

log = logging.getLogger(__name__)

_OF_THE_SCHEDULE = ("lr", "min_lr", "schedule", *WARMUPS, "decay_frac")
_OF_STOPPING = ("early_stop", "keep_best")
# Where the inputs lie, the length, and what is kept and pushed: these mean something to a complete run too.
_WITHOUT_STEPS = (
    *("data", "data_config", "data_split", "data_revision", "encoding", "tokenizer", *LENGTHS),
    *("keep", "hub_keep", "push_every_steps", "save_every_steps", "save_every_epochs"),
)


def settled(given: Settings, stored: Records | None, world_size: int) -> tuple[Settings, list[Change]]:
    return inherited(given, stored.settings.settings, world_size) if stored else (with_defaults(given, world_size), [])


def inherited(given: Settings, stored: Mapping[str, Any], world_size: int) -> tuple[Settings, list[Change]]:
    settings, changes = resumed_settings(given, stored, world_size)
    for change in changes:
        announce("Changed", change)
    # The default folder goes by what was given, and not by what is inherited.
    return settings.model_copy(update={"out": str(run_folder(given))}), changes


@dataclass(frozen=True)
class OwnFiles:
    """A checkpoint's config and tokenizer. A resume reads these, so --model may have changed since, or be gone."""

    folder: Path
    has_the_tokenizer: bool
    """False if the user names another, which must then prove to be the same."""
    adapter_config: dict[str, Any] | None
    tensors: frozenset[str]

    @classmethod
    def of(cls, stored: Checkpoint, settings: Settings, ranks: Ranks) -> Self:
        files = ranks.on_lead(lambda: read_model_files(stored.files))
        folder = ranks.once_per_node(lambda: cached_copy(files, cache_folder(settings.cache_dir)))
        adapter = ranks.on_lead(lambda: read_adapter_config(stored.files.folder))
        return cls(
            folder, _has_the_tokenizer(stored.records, settings), adapter, frozenset(stored.files.manifest.tensors)
        )

    @classmethod
    def at(cls, checkpoint: Path, settings: Settings) -> Self:
        """Read where they are, for one process that does not train."""
        has_it, manifest = _has_the_tokenizer(Records.read(checkpoint), settings), Manifest.read(checkpoint / MANIFEST)
        return cls(checkpoint, has_it, read_adapter_config(checkpoint), frozenset(manifest.tensors))

    def load(self, settings: Settings) -> tuple[Settings, PreTrainedTokenizerBase, Blueprint]:
        trusted, model = settings.trust_remote_code, settings.model
        tokenizer = load_tokenizer(str(self.folder if self.has_the_tokenizer else settings.tokenizer), trusted)
        add_tokens(tokenizer, settings.add_tokens)
        if not self.has_the_tokenizer:
            choose_template(tokenizer, settings.chat_template, trusted)
        base = Blueprint(stored_config(self.folder, model, trusted), len(tokenizer), model, trusted)
        blueprint = resumed_blueprint(base, settings, self.adapter_config, self.tensors)
        return settings, tokenizer, blueprint.freezing(settings.freeze)


def _has_the_tokenizer(stored: Records, settings: Settings) -> bool:
    old = stored.settings.settings
    is_the_models = old["tokenizer"] == old["model"] and settings.tokenizer == settings.model
    return bool(is_the_models or settings.tokenizer == old["tokenizer"])


def with_base_revision(blueprint: Blueprint, stored: Records | None, ranks: Ranks) -> Blueprint:
    """A checkpoint under LoRA holds no base, so every launch and every node must load the very same."""
    if blueprint.lora is None:
        return blueprint
    base, earlier = str(blueprint.pretrained), stored.progress.base_revision if stored else None
    revision = ranks.on_lead(lambda: base_revision(base, earlier))
    ranks.once_per_node(lambda: ranks.is_lead or base_revision(base, revision))
    return replace(blueprint, revision=revision)


def require_same_run(stored: Records, new: Settings, tokenizer_sha: str, start: Cursor) -> None:
    """`start` is where a new run on these inputs would begin. The settings have been compared already."""
    old = stored.settings.settings
    comparisons = (
        ("tokenizer", old["tokenizer"], new.tokenizer, stored.progress.tokenizer_sha, tokenizer_sha),
        ("data", old["data"], storable(new)["data"], stored.cursor.dataset_files_sha, start.dataset_files_sha),
        ("sample order", old["data_seed"], new.data_seed, stored.cursor.shuffle_perm_sha, start.shuffle_perm_sha),
    )
    # What has another name is the likelier cause: other data changes the tokenizer too, if it brings a template.
    for what, old_name, new_name, old_sha, new_sha in sorted(comparisons, key=lambda each: each[1] == each[2]):
        if old_sha != new_sha:
            raise another_run(
                f"The {what} differs from the checkpoint's: {old_name} ({old_sha[:12]}) -> {new_name} ({new_sha[:12]})."
            )


def final_step(stored: Records, settings: Settings, schedule: Schedule, data: RunData) -> int:
    """The schedule's last, or the checkpoint's own if --early-stop ends the run there."""
    has_stalled = _validates_alike(stored, data) and stored.progress.has_stalled(settings.early_stop)
    return stored.cursor.step if has_stalled else schedule.total_steps


def _validates_alike(stored: Records, data: RunData) -> bool:
    return data.validation is not None and data.validation.fingerprint == stored.progress.validation_sha


def require_effect(
    changes: Sequence[Change], stored: Records, settings: Settings, schedule: Schedule, data: RunData
) -> None:
    """Or the user would take the old model for what the new settings give."""
    step, old = stored.cursor.step, Settings.model_construct(**stored.settings.settings)
    if step == final_step(stored, settings, schedule, data):
        is_early = step < schedule.total_steps
        harmless = (*_WITHOUT_STEPS, *["val_data"] * _validates_alike(stored, data), *_OF_STOPPING * is_early)
        if idle := [c for c in changes if ABOUT[c.name].on_resume is OnResume.ADJUSTABLE and c.name not in harmless]:
            anew = "another --out and --hub-repo" if old.hub_repo else "another --out or --resume never"
            more = "a higher --early-stop" if is_early else "a longer length"
            state = f"stopped early, at step {step:,}" if is_early else f"done all of its {counted(step, 'step')}"
            fix = f"Give {more} too, to train on with them. To train anew, give {anew}."
            raise without_effect(idle, f"on a run that has {state}", fix)
    elif idle := [change for change in changes if change.name in _OF_THE_SCHEDULE]:
        before, left = Schedule.of(old, schedule.total_steps), range(step + 1, schedule.total_steps + 1)
        if all(before.rate(each) == schedule.rate(each) for each in (*left[:: 1 + len(left) // 100], left[-1])):
            raise without_effect(idle, f"on the learning rate after step {step:,}")


def total_steps(settings: Settings, feed: Feed, blueprint: Blueprint, stored: Records | None) -> int:
    if stored and all(stored.settings.settings[name] == getattr(settings, name) for name in LENGTHS):
        return stored.progress.total_steps
    length = RunLength.of(settings, blueprint.n_params)
    total = length.steps_over(feed)
    if length.is_default and length.tokens and feed.epoch_tokens and length.tokens > feed.epoch_tokens:
        log.warning(
            f"The default length, {TOKENS_PER_PARAMETER} tokens per parameter, is {length.tokens:,} tokens, which "
            f"repeats the data {length.tokens / feed.epoch_tokens:,.1f} times. "
            "--epochs, --tokens or --max-steps sets another."
        )
    if stored and total < stored.cursor.step:
        raise InputError(
            f"The run is at step {stored.cursor.step:,}, past its new length of {total:,} steps.",
            "Give a longer length, or start a new run in another --out.",
        )
    if stored and total != (before := stored.progress.total_steps):
        log.warning(
            "The run now has %d steps instead of %d, and the learning-rate schedule is recomputed.", total, before
        )
    return total


def carried_over(stored: TrainState, fresh: Progress) -> TrainState:
    """A checkpoint's state, less what a new length, machine or validation set has outdated."""
    renewed = ["total_steps", "base_revision"]
    if stored.progress.backoff.top != fresh.backoff.top:
        renewed.append("backoff")
    if has_new_validation := stored.progress.validation_sha != fresh.validation_sha:
        renewed += [
            "validation_sha",
            "val_loss",
            "val_reward_accuracy",
            "best_val_loss",
            "best_step",
            "validations_since_best",
            "owes_validation",
        ]
    progress = stored.progress.model_copy(update={name: getattr(fresh, name) for name in renewed})
    return TrainState(stored.cursor, progress, None if has_new_validation else stored.val_loss)
