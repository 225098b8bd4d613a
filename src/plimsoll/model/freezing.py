"""`--freeze`: the parameters that globs name. A tied one has several names, and any of them freezes it."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from plimsoll.config.units import counted
from plimsoll.errors import InputError
from plimsoll.model.network import named_state

_MOST_SHOWN = 30


def freeze(model: nn.Module, globs: Sequence[str]) -> None:
    for name in _matching(model, globs):
        model.get_parameter(name).requires_grad_(False)


def frozen_names(model: nn.Module) -> list[str]:
    """Of the parameters that a checkpoint holds, which a LoRA's base is not among."""
    stored = named_state(model)
    return [name for name, parameter in model.named_parameters() if name in stored and not parameter.requires_grad]


def frozen_in_words(model: nn.Module, globs: Sequence[str]) -> str:
    """With what is frozen only because it is tied to a match."""
    matches = _matching(model, globs)
    frozen = {model.get_parameter(name) for name in matches}
    tied = [name for name in _names(model) if name not in matches and model.get_parameter(name) in frozen]
    words = f"{counted(len(frozen), 'tensor')} by {','.join(globs)}"
    return f"{words}, and so the tied {', '.join(tied)}" if tied else words


def require_matches(model: nn.Module, globs: Sequence[str]) -> None:
    for glob in globs:
        if not _matching(model, [glob]):
            wider = f"*{glob.strip('*')}*"
            raise InputError(
                f"--freeze {glob} matches no parameter. The model's are:{_listed(_names(model))}",
                "A glob has to match a whole name" + f", as '{wider}' does" * bool(_matching(model, [wider])) + ".",
            )


def nothing_to_train(model: nn.Module, globs: Sequence[str]) -> InputError:
    return InputError(
        f"--freeze {','.join(globs)} leaves no parameter to train. The model's are:{_listed(_names(model))}",
        "Give globs that leave some out.",
    )


def _names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_parameters(remove_duplicate=False)]


def _matching(model: nn.Module, globs: Sequence[str]) -> list[str]:
    return [name for name in _names(model) if any(fnmatchcase(name, glob) for glob in globs)]


def _listed(names: Iterable[str]) -> str:
    """The same parameter of several layers is one line."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\.\d+\.", ".*.", name), []).append(name)
    lines = [first + f", and {len(rest):,} like it" * bool(rest) for first, *rest in alike.values()]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN - 2 : -1] = ["..."]
    return "".join(f"\n  {line}" for line in lines)
