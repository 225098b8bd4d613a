"""The run, resolved: its settings, tokenizer, model, data and schedule. And whether a checkpoint is of the same run."""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from plimsoll.checkpoint.model_files import ModelFiles, cached_copy, read_model_files
from plimsoll.checkpoint.state import Backoff, Checkpoint, Execution, Progress, Records, TrainState
from plimsoll.config.resolve import (
    Change,
    another_run,
    geometry_of,
    resumed_settings,
    storable,
    with_defaults,
    without_effect,
)
from plimsoll.config.settings import ABOUT, LENGTHS, OnResume, Precision, Settings
from plimsoll.config.units import counted
from plimsoll.console import announce
from plimsoll.data.encoding.chat import default_template
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import load_tokenizer, tokenizer_sha
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.sampling.steps import Cursor, Feed
from plimsoll.data.shards.cache import cache_folder
from plimsoll.data.shards.mix import Mix
from plimsoll.engine.precision import choose_precision, use_fp8
from plimsoll.engine.ranks import Ranks
from plimsoll.engine.specs import ENGINES
from plimsoll.errors import InputError
from plimsoll.model.blueprint import Blueprint, load_config, new_config, position_limit, stored_config
from plimsoll.model.lora import Lora, base_revision
from plimsoll.objectives.base import Objective
from plimsoll.objectives.causal_lm import CausalLm
from plimsoll.plan.arithmetic import TOKENS_PER_PARAMETER
from plimsoll.plan.schedule import RunLength, Schedule
from plimsoll.training.dataset import DataOpener, RunData
from plimsoll.training.sources import FoundData, find_data
from plimsoll.training.warmstart import shaped_by_earlier_model

log = logging.getLogger(__name__)

_OF_THE_SCHEDULE = ("lr", "min_lr", "schedule", "warmup_frac", "decay_frac")
# Where the inputs lie, the length, and what is kept and pushed: these mean something to a complete run too.
_WITHOUT_STEPS = (
    *("data", "data_config", "data_split", "data_revision", "encoding", "tokenizer", *LENGTHS),
    *("keep", "hub_keep", "push_every_steps", "save_every_steps"),
)


@dataclass(frozen=True)
class RunSpec:
    """What a run is, whatever executes it. It is the same on every rank."""

    run_id: str
    settings: Settings
    """With all defaults, and with what only the checkpoint, the model's files or the data could decide."""
    tokenizer: PreTrainedTokenizerBase
    tokenizer_sha: str
    blueprint: Blueprint
    data: RunData
    objective: Objective
    schedule: Schedule
    precision: Precision
    fp8: bool
    model_files: ModelFiles

    @property
    def may_checkpoint(self) -> bool:
        """Whether activation checkpointing may be turned on."""
        return bool(self.blueprint.skeleton.supports_gradient_checkpointing) and self.settings.grad_ckpt is not False

    def first_state(self, execution: Execution) -> TrainState:
        return TrainState(self.data.steps.start(self.settings.seq_len), self._first_progress(execution))

    def carried_over(self, stored: TrainState, execution: Execution) -> TrainState:
        """A checkpoint's state, less what a new length, machine or validation set has outdated."""
        fresh, renewed = self._first_progress(execution), ["total_steps", "base_revision"]
        if stored.progress.backoff.top != execution:
            renewed.append("backoff")
        if has_new_validation := stored.progress.validation_sha != fresh.validation_sha:
            renewed += ["validation_sha", "val_loss", "best_val_loss", "best_step"]
        progress = stored.progress.model_copy(update={name: getattr(fresh, name) for name in renewed})
        return TrainState(stored.cursor, progress, None if has_new_validation else stored.val_loss)

    def _first_progress(self, execution: Execution) -> Progress:
        return Progress(
            total_steps=self.schedule.total_steps,
            tokenizer_sha=self.tokenizer_sha,
            validation_sha=self.data.validation.fingerprint if self.data.validation else None,
            base_revision=self.blueprint.revision,
            backoff=Backoff(top=execution, now=execution),
        )


def resolve_run(given: Settings, stored: Checkpoint | None, ranks: Ranks) -> RunSpec:
    """Loads the tokenizer, the model's config and the data, and no weights. Raises if `stored` is of another run."""
    records = stored.records if stored else None
    given = given if stored else ranks.on_lead(lambda: shaped_by_earlier_model(given))
    settings, changes = _settled(given, records, ranks.world_size)
    ENGINES[settings.engine].check(settings)
    precision = ranks.on_lead(lambda: choose_precision(settings.precision, ranks.device))
    fp8 = ranks.on_lead(lambda: use_fp8(settings.precision, settings.fp8_fallback, ranks.device))
    own = _own_files(stored, settings, ranks) if stored else None
    settings, tokenizer, blueprint, data = _load_inputs(settings, given, own, ranks)
    sha, start = tokenizer_sha(tokenizer), data.steps.start(settings.seq_len)
    identity = (sha, start.dataset_files_sha, data.validation and data.validation.fingerprint)
    if len(set(ranks.together(lambda: identity))) > 1:
        raise InputError("The nodes have different data or tokenizers.", "Give every node the same files.")
    blueprint = _with_base_revision(blueprint, records, ranks)
    if records is not None:
        _require_same_run(records, settings, sha, start)
    schedule = Schedule.of(settings, ranks.on_lead(lambda: _total_steps(settings, data.steps, blueprint, records)))
    if records is not None:
        _require_effect(changes, records, schedule, data)
    run_id = stored.files.manifest.run_id if stored else ranks.on_lead(lambda: uuid.uuid4().hex)
    files = _model_files(tokenizer, blueprint, data.prompts, own.folder if own else blueprint.pretrained)
    return RunSpec(run_id, settings, tokenizer, sha, blueprint, data, CausalLm(), schedule, precision, fp8, files)


def describe_model(
    settings: Settings, vocabulary: int, tokenizer: PreTrainedTokenizerBase | None
) -> tuple[Settings, Blueprint]:
    """The blueprint, and the settings with a default --seq-len lowered to the model's limit."""
    if settings.model is None:
        config = new_config(geometry_of(settings), settings.head_rank, vocabulary, settings.seq_len, tokenizer)
        return settings, Blueprint(config, vocabulary)
    config = load_config(settings.model, settings.trust_remote_code)
    if "seq_len" not in settings.model_fields_set:
        settings = settings.model_copy(update={"seq_len": min(settings.seq_len, position_limit(config) or 2**31)})
    return settings, Blueprint(config, vocabulary, settings.model, settings.trust_remote_code, Lora.of(settings))


def load_model_files(
    settings: Settings, given: Settings, data: FoundData
) -> tuple[Settings, PreTrainedTokenizerBase, Blueprint]:
    """A new model takes a mix's own tokenizer, unless the user has named another."""
    if settings.model is not None:
        # Before the tokenizer, so that a wrong --model is reported as that.
        load_config(settings.model, settings.trust_remote_code)
    place = str(settings.tokenizer)
    if isinstance(data.content, Mix) and settings.model is None and given.tokenizer is None:
        place = data.content.tokenizer
        settings = settings.model_copy(update={"tokenizer": data.content.manifest.tokenizer})
    tokenizer = load_tokenizer(place, settings.trust_remote_code)
    settings, blueprint = describe_model(settings, len(tokenizer), tokenizer)
    return settings, tokenizer, blueprint


def _settled(given: Settings, stored: Records | None, world_size: int) -> tuple[Settings, list[Change]]:
    if stored is None:
        return with_defaults(given, world_size), []
    settings, changes = resumed_settings(given, stored.settings.settings, world_size)
    for change in changes:
        announce("Changed", change)
    return settings, changes


@dataclass(frozen=True)
class _OwnFiles:
    """A checkpoint's config and tokenizer. A resume reads these, so --model may have changed since, or be gone."""

    folder: Path
    has_the_tokenizer: bool
    """False if the user names another, which must then prove to be the same."""

    def load(self, settings: Settings) -> tuple[Settings, PreTrainedTokenizerBase, Blueprint]:
        trusted, model = settings.trust_remote_code, settings.model
        tokenizer = load_tokenizer(str(self.folder if self.has_the_tokenizer else settings.tokenizer), trusted)
        config = stored_config(self.folder, model, trusted)
        return settings, tokenizer, Blueprint(config, len(tokenizer), model, trusted, Lora.of(settings))


def _own_files(stored: Checkpoint, settings: Settings, ranks: Ranks) -> _OwnFiles:
    files, old = ranks.on_lead(lambda: read_model_files(stored.files)), stored.records.settings.settings
    folder = ranks.once_per_node(lambda: cached_copy(files, cache_folder(settings.cache_dir)))
    is_the_models = old["tokenizer"] == old["model"] and settings.tokenizer == settings.model
    return _OwnFiles(folder, has_the_tokenizer=is_the_models or settings.tokenizer == old["tokenizer"])


def _load_inputs(
    settings: Settings, given: Settings, own: _OwnFiles | None, ranks: Ranks
) -> tuple[Settings, PreTrainedTokenizerBase, Blueprint, RunData]:
    # First the data, so that a typo does not cost the download of a model.
    training, validation = find_data(settings, ranks)
    if isinstance(training.content, Mix) and not given.streaming:
        # A preset's habit of streaming is not meant for a mix.
        settings = settings.model_copy(update={"streaming": False})
    settings, tokenizer, blueprint = ranks.each(
        lambda: own.load(settings) if own else load_model_files(settings, given, training)
    )
    data = DataOpener(settings, tokenizer, blueprint.embedding_rows, ranks).load(training, validation)
    # The commit is stored, so that a resume reads the same files however the data set has grown.
    revision = settings.data_revision or training.source.revision
    settings = settings.model_copy(update={"pack": data.steps.packed, "data_revision": revision})
    _check_positions(blueprint.config, data.longest)
    if (settings.keep_best or settings.val_every) and data.validation is None:
        raise InputError(
            f"{'--keep-best' if settings.keep_best else '--val-every'} needs data to validate on.",
            "Give --val-frac 0.05, or --val-data FILE.",
        )
    if data.prompts.kind == "chat" and not tokenizer.chat_template:
        tokenizer.chat_template = default_template(tokenizer)
    return settings, tokenizer, blueprint, data


def _with_base_revision(blueprint: Blueprint, stored: Records | None, ranks: Ranks) -> Blueprint:
    """A checkpoint under LoRA holds no base, so every launch and every node must load the very same."""
    if blueprint.lora is None:
        return blueprint
    base, earlier = str(blueprint.pretrained), stored.progress.base_revision if stored else None
    revision = ranks.on_lead(lambda: base_revision(base, earlier))
    ranks.once_per_node(lambda: ranks.is_lead or base_revision(base, revision))
    return replace(blueprint, revision=revision)


def _require_same_run(stored: Records, new: Settings, tokenizer_sha: str, start: Cursor) -> None:
    """`start` is where a new run on these inputs would begin. The settings have been compared already."""
    old = stored.settings.settings
    comparisons = (
        ("tokenizer", old["tokenizer"], new.tokenizer, stored.progress.tokenizer_sha, tokenizer_sha),
        ("data", old["data"], storable(new)["data"], stored.cursor.dataset_files_sha, start.dataset_files_sha),
        ("sample order", old["data_seed"], new.data_seed, stored.cursor.shuffle_perm_sha, start.shuffle_perm_sha),
    )
    for what, old_name, new_name, old_sha, new_sha in comparisons:
        if old_sha != new_sha:
            raise another_run(
                f"The {what} differs from the checkpoint's: {old_name} ({old_sha[:12]}) -> {new_name} ({new_sha[:12]})."
            )


def _require_effect(changes: Sequence[Change], stored: Records, schedule: Schedule, data: RunData) -> None:
    """Or the user would take the old model for what the new settings give."""
    step, old = stored.cursor.step, Settings.model_construct(**stored.settings.settings)
    if step == schedule.total_steps:
        is_same = data.validation is not None and data.validation.fingerprint == stored.progress.validation_sha
        harmless = (*_WITHOUT_STEPS, *(["val_data"] if is_same else []))
        if idle := [c for c in changes if ABOUT[c.name].on_resume is OnResume.ADJUSTABLE and c.name not in harmless]:
            fix = (
                "Give a longer length too, to train on with them. To train anew, give another --out or --resume never."
            )
            raise without_effect(idle, f"on a run that has done all of its {counted(step, 'step')}", fix)
    elif idle := [change for change in changes if change.name in _OF_THE_SCHEDULE]:
        before, left = Schedule.of(old, schedule.total_steps), range(step + 1, schedule.total_steps + 1)
        if all(before.rate(each) == schedule.rate(each) for each in (*left[:: 1 + len(left) // 100], left[-1])):
            raise without_effect(idle, f"on the learning rate after step {step:,}")


def _total_steps(settings: Settings, feed: Feed, blueprint: Blueprint, stored: Records | None) -> int:
    if stored and all(stored.settings.settings[name] == getattr(settings, name) for name in LENGTHS):
        return stored.progress.total_steps
    length = RunLength.of(settings, blueprint.n_params)
    if length.is_default and length.tokens and feed.epoch_tokens and length.tokens > feed.epoch_tokens:
        log.warning(
            f"The default length, {TOKENS_PER_PARAMETER} tokens per parameter, is {length.tokens:,} tokens, which "
            f"repeats the data {length.tokens / feed.epoch_tokens:,.1f} times. "
            "--epochs, --tokens or --max-steps sets another."
        )
    # The settings see to it that a stream is never measured in epochs.
    total = length.in_steps(feed.count_for_tokens, feed.count_for_epochs)
    assert total is not None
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


def _model_files(
    tokenizer: PreTrainedTokenizerBase, blueprint: Blueprint, prompts: PromptFormat, source: str | Path | None
) -> ModelFiles:
    eos, *other_stops = Encoder(tokenizer).stop_ids(prompts)
    generation = blueprint.generation_config(eos, source)
    stops = [generation.eos_token_id] if isinstance(generation.eos_token_id, int) else generation.eos_token_id
    if missing := [token for token in other_stops if token not in stops]:
        generation.eos_token_id = stops + missing
    return ModelFiles(blueprint.skeleton.config, generation, tokenizer, blueprint.adapter_config, prompts)


def _check_positions(config: PreTrainedConfig, longest: int) -> None:
    limit = position_limit(config)
    if limit is None or longest <= limit:
        return
    if getattr(config.get_text_config(), "rope_parameters", None) is None:
        raise InputError(f"The model has {limit:,} positions, and a sample has {longest:,}.", f"Use --seq-len {limit}.")
    log.warning("Samples of up to %d tokens are longer than the %d that the model was made for.", longest, limit)
