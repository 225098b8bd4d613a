"""From the names in --lora-targets to the places that get an adapter, spelled so that peft finds just those."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from plimsoll.errors import InputError
from plimsoll.model.linear_layers import in_mambas_kernel, ordinary_layers
from plimsoll.model.mixtures import expert_stacks, router_names
from plimsoll.model.tables import Tables
from plimsoll.model.towers import text_modules, text_prefix

ALL_LINEAR = "all-linear"
_WITHOUT = "-"


@dataclass(frozen=True)
class _Place:
    name: str
    """Of a module, or of a parameter."""
    is_default: bool = False
    is_parameter: bool = False
    aliases: tuple[str, ...] = ()

    def is_called(self, target: str) -> bool:
        return self.is_default if target == ALL_LINEAR else bool(called(target, (self.name, *self.aliases)))


def called(end: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{end}")]


def peft_targets(targets: Collection[str], skeleton: PreTrainedModel) -> dict[str, Any]:
    """For peft's `LoraConfig`."""
    places = _places(skeleton)
    chosen = _chosen(targets, places, skeleton)
    prefix, head = text_prefix(skeleton), Tables.of(skeleton).head
    modules = [place.name for place in chosen if not place.is_parameter]
    parameters = [place.name for place in chosen if place.is_parameter]
    # In some families peft takes a bare `gate_proj` or `down_proj` to mean the experts too, at twice the rank.
    stacks = [name for place in places if place.is_parameter for name in (place.name, *place.aliases)]
    all_modules = [name for name, _ in text_modules(skeleton)]
    return {
        "target_modules": _shortest(modules, [*all_modules, *stacks]),
        "target_parameters": _shortest(parameters, [*all_modules, *dict(skeleton.named_parameters())], 2) or None,
        "exclude_modules": f"(?!{re.escape(prefix)}|{re.escape(head)}$).*" if prefix else None,
    }


def targets_fix(model: PreTrainedModel) -> str:
    usual = {*ordinary_layers(model)} - {*in_mambas_kernel(model)}
    names = {name.rpartition(".")[2] for name in usual}
    names |= {"experts"} if expert_stacks(model) else set()
    return f"Give --lora-targets some of {', '.join(sorted(names))}; or leave it out, for all of them."


def _chosen(targets: Collection[str], places: list[_Place], skeleton: PreTrainedModel) -> list[_Place]:
    wanted = [each for each in targets if not each.startswith(_WITHOUT)] or [ALL_LINEAR]
    unwanted = [each.removeprefix(_WITHOUT) for each in targets if each.startswith(_WITHOUT)]
    # peft is content if any one of them matches.
    for target in (*wanted, *unwanted):
        if not any(place.is_called(target) for place in places):
            raise InputError(_why_not(target, skeleton), targets_fix(skeleton))
    chosen = [each for each in places if any(map(each.is_called, wanted)) and not any(map(each.is_called, unwanted))]
    if not chosen:
        raise InputError("--lora-targets leaves no layer, so there is nothing to train.", targets_fix(skeleton))
    return chosen


def _why_not(target: str, skeleton: PreTrainedModel) -> str:
    names = called(target, dict(skeleton.named_modules()))
    if not names:
        return f"The model has no layer called {target!r}, so there is nothing to train."
    if not any(name.startswith(text_prefix(skeleton)) for name in names):
        return f"{target} is not in the model's text tower, and no other tower trains."
    return f"LoRA cannot adapt {target}: it is no linear layer, or the model reads its weight and skips adapters."


def _places(model: PreTrainedModel) -> list[_Place]:
    fused = set(in_mambas_kernel(model))
    tables = [name for name, each in text_modules(model) if isinstance(each, nn.Embedding)]
    return [
        *(_Place(name, is_default=name not in fused) for name in ordinary_layers(model)),
        *(_Place(name) for name in (*tables, Tables.of(model).head)),
        *map(_stack, expert_stacks(model)),
        *(place for name in router_names(model) for place in _router(name, model.get_submodule(name))),
    ]


def _stack(name: str) -> _Place:
    experts, _, stack = name.rpartition(".")
    halves = (f"{experts}.gate_proj", f"{experts}.up_proj") if stack == "gate_up_proj" else ()
    return _Place(name, is_default=True, is_parameter=True, aliases=(experts, *halves))


def _router(name: str, router: nn.Module) -> list[_Place]:
    aliases = (name, "router")
    if layers := [each for each, layer in router.named_modules(prefix=name) if isinstance(layer, nn.Linear)]:
        return [_Place(each, aliases=aliases) for each in layers]
    return [_Place(f"{name}.weight", is_parameter=True, aliases=aliases)] if hasattr(router, "weight") else []


def _shortest(names: list[str], among: list[str], fewest_parts: int = 1) -> list[str]:
    """The ends that tell these names from the others."""

    def ends(name: str) -> list[str]:
        pieces = name.split(".")
        return [".".join(pieces[-count:]) for count in range(fewest_parts, len(pieces) + 1)]

    taken = {end for other in {*among} - {*names} for end in ends(other)}
    return sorted(
        {next((end for end in ends(name) if end not in taken and not end[0].isdigit()), name) for name in names}
    )
