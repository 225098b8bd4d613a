"""What a YAML file that defines a task for lm-eval is called, and which local files belong to it."""

import glob
from collections.abc import Iterator
from pathlib import Path

import yaml

from plimsoll.errors import InputError, first_line

_DATA_KEYS = frozenset({"dataset_path", "data_files", "data_dir"})


def is_task_file(task: str) -> bool:
    return task.lower().endswith((".yaml", ".yml"))


def declaration(path: Path) -> tuple[str, bool]:
    """Its name, and whether it is a group."""
    values = {keys: str(scalar.value) for keys, scalar in _scalars(_parsed(path), ())}
    name = values.get(("group",)) or values.get(("task",))
    if not name:
        raise InputError(f"{path} does not define a task.", "Give it a line such as `task: my_task`.")
    return name, ("group",) in values


def files_of(path: Path) -> list[Path]:
    """The file itself, those that it includes, the modules of its functions, and its data."""
    found, waiting = {path.resolve(): path}, [path]
    for definition in waiting:
        new = {file.resolve(): file for file in _named_in(definition) if file.is_file() and file.resolve() not in found}
        found |= new
        # lm-eval's own habit is to give an included file no extension.
        waiting += [file for file in new.values() if file.name.lower().endswith(("yaml", "yml"))]
    return list(found.values())


def _named_in(path: Path) -> Iterator[Path]:
    for keys, scalar in _scalars(_parsed(path), ()):
        if scalar.tag == "!function":
            yield path.parent / f"{scalar.value.rpartition('.')[0].replace('.', '/')}.py"
        elif "include" in keys:
            yield path.parent / scalar.value
        elif scalar.value and not _DATA_KEYS.isdisjoint(keys):
            # `datasets` reads these from the working folder, and takes folders and patterns too.
            for pattern in (scalar.value, f"{scalar.value}/**"):
                yield from map(Path, sorted(glob.iglob(pattern, recursive=True)))  # noqa: PTH207


def _scalars(node: yaml.Node | None, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], yaml.ScalarNode]]:
    """Each value, with the keys that lead to it."""
    if isinstance(node, yaml.ScalarNode):
        yield keys, node
    elif isinstance(node, yaml.MappingNode):
        for key, child in node.value:
            yield from _scalars(child, (*keys, str(key.value)))
    elif node is not None:
        for child in node.value:
            yield from _scalars(child, keys)


def _parsed(path: Path) -> yaml.Node | None:
    """As nodes, because lm-eval's own tags would import code."""
    try:
        root: yaml.Node | None = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1} of {path}" if mark else path
        problem = getattr(error, "problem", None) or first_line(error)
        raise InputError(f"Cannot read {where} as YAML: {problem}.", "Correct the file.") from None
    return root
