"""The kinds of job. Each is one function, which says what a session runs and which local files that takes."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from plimsoll.checkpoint.choice import require_current_final
from plimsoll.config.resolve import is_demo, with_defaults
from plimsoll.config.settings import ABOUT, REPEATABLE, Settings, flag
from plimsoll.corpus.overlap import refuse_test_split_by_name
from plimsoll.corpus.recipe import MixRecipe
from plimsoll.data.reading.auto_objective import foreseen
from plimsoll.engine.specs import OPTIMIZERS, first_engine, width
from plimsoll.errors import InputError, first_line
from plimsoll.hub.repo import Repo
from plimsoll.hub.retries import RepoMissingError
from plimsoll.kaggle.bundle import SCRIPTS, Bundle
from plimsoll.kaggle.job_spec import (
    BUNDLED_MODELS,
    GPUS,
    PLIMSOLL,
    Command,
    CommandTask,
    TrainingTask,
    before_first_step,
)
from plimsoll.memory.machine import Host, Machine
from plimsoll.plan.arithmetic import NF4_BYTES
from plimsoll.plan.gpus import T4
from plimsoll.plan.sessions import require_whole_cadences
from plimsoll.release.evaluation.task_files import files_of, is_task_file
from plimsoll.release.options import EvaluationOptions
from plimsoll.store.exports import tokenizer_files
from plimsoll.store.remote import HubStore

log = logging.getLogger(__name__)

_REHEARSED = ("Data", "Chats", "Growth", "Optimizer")
_OF_TOKENS = ("tokenizer", "chat_template")
# They are about this machine, and a session has folders of its own.
_LOCAL_SETTINGS = ("out", "cache_dir")
_NOT_FOR_SESSIONS = {
    "resume": "Every session continues from the Hub. For a new run, name a new --hub-repo.",
    "stop_after_steps": "Use --session-steps.",
    "max_time": "Use --session-time.",
    "dry_run": "`plimsoll kaggle rehearse` includes a dry run.",
    "probe_only": "Every session probes before it trains.",
}
_PATIENCE_SECONDS = 60.0
_TINY = {"layers": 1, "hidden": 32, "heads": 2, "kv_heads": 2, "ffn": 64}
_REHEARSED_TOKENS = 20_000

_REHEARSED_EXAMPLES = 2


@dataclass(frozen=True, kw_only=True)
class JobDraft:
    name: str
    repo: str
    """The model repo that holds the job's files and its heartbeat."""
    public: bool = False
    """Whether that may be public."""
    publishes_to: Repo | None = None
    uses_gpus: bool
    task: CommandTask | TrainingTask
    rehearsal: list[Command]
    bundle: Bundle
    extras: list[str] = field(default_factory=list)
    """Of Plimsoll's, to install."""
    session_steps: int | None = None


def training(given: Settings, session_steps: int | None, uses_gpus: bool) -> JobDraft:
    if given.hub_repo is None:
        raise InputError("A session's disk is lost when it ends.", "Give --hub-repo OWNER/NAME, to keep the run in.")
    whole = _with_earlier_run(given, given.hub_repo) if given.continue_from else given
    _require_fit_for_sessions(whole, uses_gpus)
    ranks = given.nproc or (GPUS if uses_gpus else 1)
    planned = foreseen(whole)
    settled = with_defaults(planned, ranks)
    require_whole_cadences(session_steps, before_first_step(settled).cadence or 1)
    if uses_gpus:
        require_room_in_a_session(planned)
    bundle, sized = Bundle(), given if whole.batch_size or whole.batch_tokens else with_step_size(given, ranks)
    # A run that has begun keeps its step, and --micro-batch is then only its budget.
    values = _for_a_session(given if sized != given and _has_begun(given.hub_repo) else sized, bundle)
    bundle.add(json.dumps(values).encode(), "run.json")
    bundle.add(json.dumps(_for_a_rehearsal(values, settled) | {"nproc": ranks}).encode(), "rehearsal.json")
    command = [*PLIMSOLL, "train", "--config", "run.json", "--out", "run"]
    return JobDraft(
        name=given.hub_repo.partition("/")[2],
        repo=given.hub_repo,
        public=given.public,
        uses_gpus=uses_gpus,
        task=TrainingTask(command=command, settings=values),
        rehearsal=[
            [*command, "--dry-run", "--nproc", str(ranks)],
            [*PLIMSOLL, "train", "--config", "rehearsal.json", "--out", "run"],
        ],
        bundle=bundle,
        extras=_extras(whole),
        session_steps=session_steps,
    )


def mix(recipe: MixRecipe, dataset: str, public: bool, repo: str) -> JobDraft:
    """Build a mix in a CPU session, and publish it as `dataset`. Only that may be `public`, and never `repo`."""
    for benchmark in recipe.benchmarks:
        # In a session its path no longer tells.
        refuse_test_split_by_name(benchmark)
    bundle, values = Bundle(), recipe.model_dump(mode="json")
    values |= {name: bundle.include(at, name, tokenizer_files) for name in _OF_TOKENS if (at := getattr(recipe, name))}
    for table in ("sources", "benchmarks"):
        for number, entry in enumerate(values[table], start=1):
            entry["data"] = bundle.include(entry["data"], f"{table}-{number}")
    bundle.add(json.dumps(values).encode(), "recipe.json")
    build = [*PLIMSOLL, "mix", "recipe.json", "--out", "mix"]
    publish = [*PLIMSOLL, "publish", "mix", "--repo", dataset, "--public" if public else "--private"]
    return JobDraft(
        name=f"{dataset.partition('/')[2]} mix",
        repo=repo,
        publishes_to=Repo(dataset, "dataset", public=public),
        uses_gpus=False,
        task=CommandTask(commands=[build, publish]),
        rehearsal=[[*build, "--budget-tokens", str(_REHEARSED_TOKENS)], [*publish, "--dry-run"]],
        bundle=bundle,
        extras=["minhash"] if recipe.near_duplicates else [],
    )


def evaluation(model: str, options: EvaluationOptions, trust_remote_code: bool, uses_gpus: bool) -> JobDraft:
    """Results go to the Hub one by one, so a next session skips what is done."""
    if options.hub_repo is None:
        raise InputError("A session's disk is lost when it ends.", "Give --hub-repo OWNER/NAME, to keep results in.")
    require_current_final(Path(model).expanduser(), options.step)
    bundle = Bundle()
    values = options.model_dump(exclude_defaults=True, exclude={"out"})
    values["data"] = [bundle.include(data, f"data-{number}") for number, data in enumerate(options.data)]
    values["tasks"] = [_include_task(Path(task), bundle) if is_task_file(task) else task for task in options.tasks]
    if options.include_path is not None:
        values["include_path"] = _include_task_folder(Path(options.include_path), bundle)
    command = [*PLIMSOLL, "eval", bundle.include_model(model, "model"), *["--trust-remote-code"] * trust_remote_code]
    return JobDraft(
        name=f"{options.hub_repo.partition('/')[2]} eval",
        repo=options.hub_repo,
        public=options.public,
        uses_gpus=uses_gpus,
        task=CommandTask(commands=[command + _as_flags(values)]),
        rehearsal=[command + _as_flags(values | {"hub_repo": None, "limit": _REHEARSED_EXAMPLES})],
        bundle=bundle,
        # Only the session opens the model, which may be an adapter, and one that was trained on a 4-bit base.
        extras=["qlora", *["eval"] * bool(options.chosen_tasks)],
    )


def script(path: Path, arguments: list[str], repo: str, public: bool, uses_gpus: bool) -> JobDraft:
    """A Python file, with the modules beside it that it imports."""
    path = path.absolute()
    finder = ModuleFinder([str(path.parent)])
    try:
        finder.run_script(str(path))
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot take {path} along: {first_line(error)}", "Give a Python script.") from None
    bundle = Bundle()
    for file in filter(None, (getattr(module, "__file__", None) for module in finder.modules.values())):
        bundle.add(Path(file), f"{SCRIPTS}/{Path(file).relative_to(path.parent).as_posix()}")
    commands = [[f"{SCRIPTS}/{path.name}", *arguments]]
    name = f"{repo.partition('/')[2]} {path.stem}"
    task = CommandTask(commands=commands)
    return JobDraft(
        name=name, repo=repo, public=public, uses_gpus=uses_gpus, task=task, rehearsal=commands, bundle=bundle
    )


def with_step_size(given: Settings, ranks: int) -> Settings:
    """--micro-batch x --accum counts ranks, and a first session that gets one GPU must not halve the run's step."""
    if given.micro_batch is None or given.batch_size or given.batch_tokens:
        return given
    return given.model_copy(update={"batch_size": given.micro_batch * (given.accum or 1) * ranks})


def _require_fit_for_sessions(given: Settings, uses_gpus: bool) -> None:
    for name, fix in _NOT_FOR_SESSIONS.items():
        if getattr(given, name) != Settings.model_fields[name].default:
            raise InputError(f"{flag(name)} does not suit a run across sessions.", fix)
    if uses_gpus and (given.precision == "bf16" or (given.precision == "fp8" and not given.fp8_fallback)):
        raise InputError(f"Kaggle's T4s have no {given.precision} hardware.", "Use --precision auto.")
    if uses_gpus and not OPTIMIZERS[given.optim].has_masters:
        raise InputError(
            f"Kaggle's T4s have no bf16 hardware, which --optim {given.optim} needs.",
            "Drop it: a run shards and offloads by itself. --optim adamw_8bit also saves memory.",
        )
    if given.lora_rank and given.model and Path(given.model).expanduser().is_dir():
        raise InputError(
            "An adapter names its base model, and a folder in a session is gone when the session ends.",
            f"Give --model a Hub repo. `plimsoll publish {given.model} --repo OWNER/NAME` makes one.",
        )


def _with_earlier_run(given: Settings, repo: str) -> Settings:
    """With what --continue-from gives it. Once the run has begun, its own checkpoints say that too."""
    from plimsoll.training.continuing import as_continued

    if Path(str(given.continue_from)).expanduser().is_dir():
        raise InputError(
            f"A session cannot reach the checkpoints in {given.continue_from}.",
            "Give --continue-from the --hub-repo of that run.",
        )
    return as_continued(given.model_copy(update={"continue_from": repo}) if _has_begun(repo) else given)


def _has_begun(repo: str) -> bool:
    with suppress(RepoMissingError):
        return HubStore(repo, _PATIENCE_SECONDS).catalogue().holds_a_run
    return False


def _extras(given: Settings) -> list[str]:
    needs = {
        first_engine(given).extra: True,
        "8bit": given.optim == "adamw_8bit",
        "lora": given.lora_rank or given.ref_model,
        "qlora": given.load_in_4bit or given.teacher_in_4bit,
        "fp8": given.precision == "fp8",
    }
    return [*(extra for extra, is_needed in needs.items() if extra and is_needed), *given.report_to]


def _for_a_session(given: Settings, bundle: Bundle) -> dict[str, Any]:
    values = {name: value for name, value in given.given().items() if name not in _LOCAL_SETTINGS}
    if not (given.model or given.warmstart_from or given.continue_from) and (
        tokenizer := os.environ.get("TOKENIZER_ID")
    ):
        values.setdefault("tokenizer", tokenizer)
    included = {name: bundle.include_model(values[name], name) for name in BUNDLED_MODELS if name in values}
    included |= {name: bundle.include(values[name], name, tokenizer_files) for name in _OF_TOKENS if values.get(name)}
    places = bundle.include_together([name for setting in REPEATABLE for name in getattr(given, setting) or ()], "data")
    data = {setting: [places[name] for name in names] for setting in REPEATABLE if (names := getattr(given, setting))}
    return values | included | Settings.model_validate(data).given()


def _for_a_rehearsal(values: dict[str, Any], settled: Settings) -> dict[str, Any]:
    """The run's own data, tokenizer and optimizer, for two small steps of a tiny model that goes nowhere."""
    kept = {name: value for name, value in values.items() if ABOUT[name].group in _REHEARSED}
    kept |= {"keep_best": settled.keep_best, "add_tokens": list(settled.add_tokens)}
    # It decides how the rows are read. A teacher is too large to rehearse with.
    kept |= {"objective": "lm" if settled.teacher else settled.objective}
    model = {"preset": settled.preset, "tokenizer": values.get("tokenizer") or values.get("model")}
    model |= {} if is_demo(settled) else _TINY
    return kept | model | {"trust_remote_code": settled.trust_remote_code, "batch_size": 2, "max_steps": 2}


def _include_task_folder(folder: Path, bundle: Bundle) -> str:
    if not (definitions := sorted(folder.expanduser().rglob("*.yaml"))):
        raise InputError(f"--include-path {folder} has no tasks.", "Give a folder of .yaml files.")
    for definition in definitions:
        _include_task(definition, bundle)
    return _from_here(folder.expanduser())


def _include_task(definition: Path, bundle: Bundle) -> str:
    """A task names its files by paths, so each gets the place in a session's folder that it has in this one."""
    definition = Path(_from_here(definition.expanduser()))
    for file in files_of(definition):
        if file.is_absolute():
            raise InputError(f"{definition} names {file}, which a session lacks.", "Name it by a relative path.")
        bundle.add(file, _from_here(file))
    return str(definition)


def _from_here(path: Path) -> str:
    relative = os.path.relpath(path)
    if ".." in Path(relative).parts:
        raise InputError(f"{path} lies outside the working folder.", "Render from a folder that holds all the tasks.")
    return relative


def _as_flags(values: dict[str, object]) -> Command:
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [f"{flag(name)}={each}" for each in (value if isinstance(value, list) else [value])]
    return words


def require_room_in_a_session(given: Settings) -> None:
    """A model that the cards or the host cannot hold is better learnt before the queue and the quota."""
    # Nothing else takes much, and the count needs torch.
    if not (given.model or given.teacher or given.offload):
        return
    from plimsoll.engine.optimizers import Footprint
    from plimsoll.model.quantization.four_bit import is_stored_quantized
    from plimsoll.preflight.dry_run import outline, workload_of
    from plimsoll.training.memory_use import size_of
    from plimsoll.training.order import CostOrder
    from plimsoll.training.probe.refusal import model_refusal
    from plimsoll.training.teaching import describe_teacher
    from plimsoll.training.warmstart import shaped_by_earlier_model

    ranks = given.nproc or GPUS
    # A plan may name no data.
    given = Settings.model_validate(given.given() | {"dry_run": True})
    try:
        settings = with_defaults(shaped_by_earlier_model(given), ranks)
        # Adapters are small, and building them would need peft on this machine.
        blueprint = outline(settings.model_copy(update={"lora_rank": None}))[1]
        teacher = describe_teacher(settings, blueprint.vocabulary)
    except InputError as error:
        log.warning("Only a session can check the run's memory, since this fails here: %s", error.cause)
        return
    precision = settings.precision if settings.precision == "fp32" else "fp16"
    host = Host("a Kaggle session", T4.host_bytes(GPUS), ranks)
    machine = Machine(T4.name, "cuda", precision, T4.usable_bytes, ranks, ranks, host=host)
    optimizer = Footprint(OPTIMIZERS[settings.optim].state_bytes * blueprint.n_trained, scratch=0)
    size = size_of(settings, blueprint, optimizer, precision, teacher)
    if settings.lora_rank:
        is_rounded = settings.load_in_4bit or is_stored_quantized(blueprint.config)
        base = round((NF4_BYTES if is_rounded else width(precision)) * size.n_params)
        size = replace(size, n_trained=0, largest_trained=1, frozen_bytes=base, optimizer_bytes=0)
    order = CostOrder(settings, blueprint, size, machine, workload_of(settings, ranks), teacher=teacher)
    if not any(order.has_room_for_model(rung.placement) for rung in order.rungs):
        raise model_refusal(order)
