"""The run, resolved: its settings, tokenizer, model, data and schedule."""

import copy
import logging
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from plimsoll.checkpoint.carried import CARRIED, Carried
from plimsoll.checkpoint.log_probs import REFERENCE, LogProbs, read_log_probs
from plimsoll.checkpoint.model_files import ModelFiles, processor_files, tower_configs
from plimsoll.checkpoint.saved import open_model
from plimsoll.checkpoint.state import Backoff, Checkpoint, Progress, Records, TrainState
from plimsoll.config.resolve import geometry_of, is_demo
from plimsoll.config.settings import WITH_A_REFERENCE, Precision, Settings, flag
from plimsoll.data.encoding.choice import choose_template
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import load_tokenizer, tokenizer_sha
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.reading.source import Listing
from plimsoll.data.sampling.steps import Cursor
from plimsoll.data.shards.cache import cache_folder
from plimsoll.data.shards.mix import Mix
from plimsoll.engine.precision import training_precision, use_fp8
from plimsoll.engine.ranks import Ranks
from plimsoll.engine.specs import first_engine
from plimsoll.errors import InputError
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.configs import load_config, new_config, position_limit
from plimsoll.model.teacher import TeacherBlueprint, readable_ids
from plimsoll.model.towers import placeholder_ids
from plimsoll.objectives.balancing import balanced, with_balance_weight
from plimsoll.objectives.base import Objective
from plimsoll.objectives.choice import objective_of
from plimsoll.plan.objectives import sound_loss
from plimsoll.plan.schedule import Schedule
from plimsoll.storage.files import aside
from plimsoll.training import same_run
from plimsoll.training.adapting import add_tokens, fitted_to_weights, pretrained_blueprint
from plimsoll.training.continuing import continuing, fitted_to_earlier, require_token_rows
from plimsoll.training.dataset import DataOpener, RunData
from plimsoll.training.preferences import find_run_data
from plimsoll.training.prompt_formats import warn_of_another_format, with_the_datas_template
from plimsoll.training.reference_model import reference_sha, require_usable_reference
from plimsoll.training.retokenizing import is_from_before, retokenized
from plimsoll.training.same_run import OwnFiles
from plimsoll.training.sources import FoundData
from plimsoll.training.teaching import resolve_teacher
from plimsoll.training.warmstart import shaped_by_earlier_model

log = logging.getLogger(__name__)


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
    reference: LogProbs
    """Those that the checkpoint has. A launch adds the rest before its first step."""
    reference_sha: str | None
    """As the run began."""
    schedule: Schedule
    precision: Precision
    fp8: bool
    model_files: ModelFiles
    resumed_at: Cursor | None
    """The checkpoint's cursor, in the samples that its rows give today."""
    teacher: TeacherBlueprint | None = None

    def first_state(self, backoff: Backoff) -> TrainState:
        progress = Progress(
            total_steps=self.schedule.total_steps,
            tokenizer_sha=self.tokenizer_sha,
            validation_sha=self.data.validation.fingerprint if self.data.validation else None,
            base_revision=self.blueprint.revision,
            reference_sha=self.reference_sha,
            teacher_revision=self.teacher.model.revision if self.teacher else None,
            backoff=backoff,
        )
        return TrainState(self.data.steps.start(self.settings.seq_len), progress)

    def final_step(self, stored: Records) -> int:
        return same_run.final_step(stored, self.settings, self.schedule, self.data)

    @cached_property
    def sound_loss(self) -> float:
        return sound_loss(self.settings.objective, self.settings.beta, self.settings.kto_weights)


class _Inputs(NamedTuple):
    settings: Settings
    tokenizer: PreTrainedTokenizerBase
    blueprint: Blueprint
    teacher: TeacherBlueprint | None
    data: RunData
    records: Records | None
    """The checkpoint's, in the samples that its rows give today."""


def resolve_run(given: Settings, stored: Checkpoint | None, ranks: Ranks, earlier: Checkpoint | None = None) -> RunSpec:
    """Loads the tokenizer, the model's config and the data, and no weights. Raises if `stored` is of another run.

    `earlier` is what a new run continues from.
    """
    records, origin = stored.records if stored else None, stored or earlier
    given = given if stored else ranks.on_lead(partial(_with_what_it_begins_from, given, earlier))
    settings, changes = same_run.settled(given, records, ranks.world_size)
    first_engine(settings).check(settings)
    precision, fp8 = ranks.on_lead(partial(_precision, settings, ranks))
    own = OwnFiles.of(origin, settings, ranks) if origin else None
    settings, tokenizer, blueprint, teacher, data, records = _open_inputs(given, settings, own, records, earlier, ranks)
    sha = _agreed_tokenizer_sha(settings, tokenizer, data, ranks)
    blueprint = same_run.with_base_revision(blueprint, origin.records if origin else None, ranks)
    if records is not None:
        same_run.require_same_run(records, settings, sha, data.steps.start(settings.seq_len))
    elif earlier is None:
        blueprint = fitted_to_weights(blueprint, settings, tokenizer, data.prompts, ranks)
    elif blueprint.lora is not None:
        require_token_rows(blueprint, fitted_to_weights(blueprint, settings, tokenizer, data.prompts, ranks), settings)
    settings = with_balance_weight(settings, given, blueprint.skeleton, is_resumed=records is not None)
    reference, of_files = _reference(settings, stored, ranks)
    total_steps = ranks.on_lead(lambda: same_run.total_steps(settings, data.steps, blueprint, records))
    schedule = Schedule.of(settings, total_steps)
    if records is not None:
        same_run.require_effect(changes, records, settings, schedule, data)
    source, carried = own.folder if own else blueprint.pretrained, cache(partial(_carried, settings, blueprint, origin))
    return RunSpec(
        run_id=stored.files.manifest.run_id if stored else ranks.on_lead(lambda: uuid.uuid4().hex),
        settings=settings,
        tokenizer=tokenizer,
        tokenizer_sha=sha,
        blueprint=blueprint,
        data=data,
        objective=balanced(objective_of(settings, reference), blueprint.skeleton, settings.balance_weight),
        reference=reference,
        reference_sha=of_files,
        schedule=schedule,
        precision=precision,
        fp8=fp8,
        model_files=_model_files(tokenizer, blueprint, data.prompts, source, carried),
        resumed_at=records.cursor if records else None,
        teacher=teacher,
    )


def _with_what_it_begins_from(given: Settings, earlier: Checkpoint | None) -> Settings:
    return continuing(given, earlier.files.folder) if earlier else shaped_by_earlier_model(given)


def _precision(settings: Settings, ranks: Ranks) -> tuple[Precision, bool]:
    """With whether the matmuls are in FP8."""
    precision = training_precision(settings, ranks.device)
    return precision, use_fp8(settings.precision, settings.fp8_fallback, ranks.device, precision)


def _open_inputs(
    given: Settings,
    settings: Settings,
    own: OwnFiles | None,
    stored: Records | None,
    earlier: Checkpoint | None,
    ranks: Ranks,
) -> _Inputs:
    # First the data, so that a typo does not cost the download of a model.
    settings, training, validation = find_run_data(given, settings, ranks)
    files = ranks.each(lambda: own.load(settings) if own else load_model_files(settings, given, training))
    if earlier is not None:
        files = ranks.each(partial(fitted_to_earlier, earlier.records, *files, training))
    settings, tokenizer, blueprint = files
    if settings.ref_model and stored is None:
        ranks.on_lead(lambda: require_usable_reference(settings, tokenizer))
    teacher = resolve_teacher(settings, tokenizer, stored, ranks)
    fits_batch = not (stored or given.batch_size or given.batch_tokens or given.micro_batch or is_demo(settings))
    opener = DataOpener(settings, tokenizer, readable_ids(blueprint, teacher), ranks, stored, fits_batch)
    # A run from before that was checked goes on with the rows that it had.
    opener = replace(opener, placeholders=placeholder_ids(blueprint.config)) if settings.split_version > 1 else opener
    settings, blueprint, data = _open_data(opener, training, validation, blueprint)
    if stored is None:
        known = PromptFormat.in_folder(own.folder) if own else None
        ranks.on_lead(lambda: warn_of_another_format(settings, data.prompts, tokenizer, known))
    elif isinstance(training.content, Listing) and is_from_before(stored, settings):
        stored = retokenized(stored, data.steps, training.content.packed(data.steps.packed), tokenizer, ranks)
    if teacher is not None:
        check_positions(teacher.model.config, data.longest, "teacher")
    return _Inputs(settings, tokenizer, blueprint, teacher, data, stored)


def _agreed_tokenizer_sha(settings: Settings, tokenizer: PreTrainedTokenizerBase, data: RunData, ranks: Ranks) -> str:
    """Raises unless all ranks have the same tokenizer and data."""
    sha, start = tokenizer_sha(tokenizer), data.steps.start(settings.seq_len)
    identity = (sha, start.dataset_files_sha, data.validation and data.validation.fingerprint)
    if len(set(ranks.together(lambda: identity))) > 1:
        raise InputError("The nodes have different data or tokenizers.", "Give every node the same files.")
    return sha


def describe_model(
    settings: Settings, vocabulary: int, tokenizer: PreTrainedTokenizerBase | None
) -> tuple[Settings, Blueprint]:
    """The blueprint, and the settings with a default --seq-len lowered to the model's limit."""
    if settings.model is None:
        config = new_config(geometry_of(settings), settings.head_rank, vocabulary, settings.seq_len, tokenizer)
        return settings, Blueprint(config, vocabulary).freezing(settings.freeze)
    blueprint = pretrained_blueprint(settings, vocabulary).freezing(settings.freeze)
    config = blueprint.config
    if "seq_len" not in settings.model_fields_set:
        settings = settings.model_copy(update={"seq_len": min(settings.seq_len, position_limit(config) or 2**31)})
    return settings, blueprint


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
    add_tokens(tokenizer, settings.add_tokens)
    choose_template(tokenizer, settings.chat_template, settings.trust_remote_code)
    settings = with_the_datas_template(settings, tokenizer, data)
    settings, blueprint = describe_model(settings, len(tokenizer), tokenizer)
    return settings, tokenizer, blueprint


def _open_data(
    opener: DataOpener, training: FoundData, validation: FoundData | None, blueprint: Blueprint
) -> tuple[Settings, Blueprint, RunData]:
    """With the settings that the data decides."""
    settings, data, is_new = opener.settings, opener.load(training, validation), opener.stored is None
    if not settings.cuts_rows and (data.rows or data.longest > settings.seq_len):
        settings, blueprint = _fitted_to_rows(settings, blueprint, data, is_new)
        if is_new and data.steps.packed:
            log.info("The windows have %s tokens, to keep the longest row with a prompt whole.", f"{data.longest:,}")
            data = replace(opener, settings=settings).load(training, validation)
    if opener.fits_batch:
        settings = settings.model_copy(update={"batch_size": data.steps.batch_size})
    # The commit is stored, so that a resume reads the same files however the data set has grown.
    revision = settings.data_revision or training.source.revision
    settings = settings.model_copy(update={"pack": data.steps.packed, "data_revision": revision})
    check_positions(blueprint.config, data.longest)
    # A cadence that is inherited may have been for prompts that are now dropped.
    stored_cadence = opener.stored.settings.settings.get("val_every") if opener.stored else None
    is_for_samples = bool(settings.sample_prompt) or settings.val_every == stored_cadence
    for name in ("early_stop", "keep_best", "val_every") if data.validation is None else ():
        if getattr(settings, name) and not (name == "val_every" and is_for_samples):
            raise InputError(f"{flag(name)} needs data to validate on.", "Give --val-frac 0.05, or --val-data FILE.")
    return settings, blueprint, data


def _model_files(
    tokenizer: PreTrainedTokenizerBase,
    blueprint: Blueprint,
    prompts: PromptFormat,
    source: str | Path | None,
    carried: Callable[[], Carried],
) -> ModelFiles:
    eos, *other_stops = Encoder(tokenizer).stop_ids(prompts)
    generation = blueprint.generation_config(eos, source)
    stops = [generation.eos_token_id] if isinstance(generation.eos_token_id, int) else generation.eos_token_id
    if missing := [token for token in other_stops if token not in stops]:
        generation.eos_token_id = stops + missing
    processor = processor_files(blueprint, str(source), tokenizer.chat_template)
    towers = tower_configs(blueprint, str(source))
    return ModelFiles(
        blueprint.skeleton.config, generation, tokenizer, blueprint.adapter_config, prompts, processor, towers, carried
    )


def _reference(settings: Settings, stored: Checkpoint | None, ranks: Ranks) -> tuple[LogProbs, str | None]:
    """With its `reference_sha`."""
    if stored is None:
        return {}, ranks.on_lead(lambda: reference_sha(settings)) if settings.objective in WITH_A_REFERENCE else None
    path, is_there = stored.files.folder / REFERENCE, REFERENCE in stored.files.manifest.files
    return ranks.on_lead(lambda: read_log_probs(path) if is_there else {}), stored.records.progress.reference_sha


def _carried(settings: Settings, blueprint: Blueprint, stored: Checkpoint | None) -> Carried:
    if blueprint.lora is not None or (stored and CARRIED not in stored.files.manifest.files):
        return Carried()
    if stored:
        # Mapped from a copy with no name: some network disks could not prune a checkpoint that has a mapped file.
        with aside(cache_folder(settings.cache_dir)) as nameless:
            return Carried.read(shutil.copyfile(stored.files.folder / CARRIED, nameless))
    carried = Carried.of(blueprint)
    if carried.tensors and settings.warmstart_from is not None:
        return carried.updated_by(open_model(settings.warmstart_from, settings.trust_remote_code).carried)
    return carried


def _fitted_to_rows(
    settings: Settings, blueprint: Blueprint, data: RunData, is_new: bool
) -> tuple[Settings, Blueprint]:
    """No row is cut unless the user says so."""
    limit = position_limit(blueprint.config)
    if settings.model is not None and limit is not None and data.longest > limit:
        rows = data.rows_over(limit) or f"A row is longer than {limit:,} tokens"
        raise InputError(
            f"{rows}, which is the model's limit. The longest has {data.longest:,} ({data.longest_origin}).",
            f"Shorten or remove them, or give --seq-len {limit} to cut them. A reply that is cut has no end to learn.",
        )
    if not is_new:
        return settings, blueprint
    if settings.model is not None:
        return settings.model_copy(update={"seq_len": data.longest}), blueprint
    # This is also the new model's context, which short rows are no reason to lower.
    config, seq_len = copy.deepcopy(blueprint.config), max(settings.seq_len, data.longest)
    config.max_position_embeddings = seq_len
    return settings.model_copy(update={"seq_len": seq_len}), replace(blueprint, config=config)


def check_positions(config: PreTrainedConfig, longest: int, role: str = "model") -> None:
    limit = position_limit(config)
    if limit is None or longest <= limit:
        return
    if getattr(config.get_text_config(), "rope_parameters", None) is None:
        raise InputError(
            f"The {role} has {limit:,} positions, and a sample has {longest:,}.", f"Use --seq-len {limit}."
        )
    log.warning("Samples of up to %d tokens are longer than the %d that the %s was made for.", longest, limit, role)
