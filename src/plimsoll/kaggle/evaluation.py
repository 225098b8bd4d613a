"""The kind of job that runs `plimsoll eval`. Results go to the Hub one by one, so a next session skips what is done."""

import os
from pathlib import Path

from plimsoll.config.settings import flag
from plimsoll.errors import InputError
from plimsoll.kaggle.cargo import Cargo
from plimsoll.kaggle.job import PLIMSOLL, Command, Commands
from plimsoll.kaggle.kinds import Draft
from plimsoll.release.evaluation.task_files import files_of, is_task_file
from plimsoll.release.options import EvaluationOptions

_REHEARSED_EXAMPLES = 2


def evaluation(model: str, options: EvaluationOptions, trust_remote_code: bool, uses_gpus: bool) -> Draft:
    if options.hub_repo is None:
        raise InputError("A session's disk is lost when it ends.", "Give --hub-repo OWNER/NAME, to keep results in.")
    cargo = Cargo()
    values = options.model_dump(exclude_defaults=True, exclude={"out"})
    values["data"] = [cargo.carry(data, f"data-{number}") for number, data in enumerate(options.data)]
    values["tasks"] = [_carried_task(Path(task), cargo) if is_task_file(task) else task for task in options.tasks]
    if options.include_path is not None:
        values["include_path"] = _carried_folder(Path(options.include_path), cargo)
    command = [*PLIMSOLL, "eval", cargo.carry_model(model, "model"), *["--trust-remote-code"] * trust_remote_code]
    return Draft(
        name=f"{options.hub_repo.partition('/')[2]} eval",
        repo=options.hub_repo,
        uses_gpus=uses_gpus,
        task=Commands(commands=[command + _as_flags(values)]),
        rehearsal=[command + _as_flags(values | {"hub_repo": None, "limit": _REHEARSED_EXAMPLES})],
        cargo=cargo,
        # Only the session opens the model, which may be an adapter, and one that was trained on a 4-bit base.
        extras=["qlora", *["eval"] * bool(options.chosen_tasks)],
    )


def _carried_folder(folder: Path, cargo: Cargo) -> str:
    if not (definitions := sorted(folder.expanduser().rglob("*.yaml"))):
        raise InputError(f"--include-path {folder} has no tasks.", "Give a folder of .yaml files.")
    for definition in definitions:
        _carried_task(definition, cargo)
    return _from_here(folder.expanduser())


def _carried_task(definition: Path, cargo: Cargo) -> str:
    """A task names its files by paths, so each gets the place in a session's folder that it has in this one."""
    definition = Path(_from_here(definition.expanduser()))
    for file in files_of(definition):
        if file.is_absolute():
            raise InputError(f"{definition} names {file}, which a session lacks.", "Name it by a relative path.")
        cargo.add(file, _from_here(file))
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
