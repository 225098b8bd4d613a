"""A multimodal model that is used for text alone: what it can do without, and which tokens are not text."""

from collections.abc import Collection, Iterable

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from plimsoll.model.families import family_of, is_wrapper, text_tower

_PLACEHOLDERS = [f"{kind}_token_id" for kind in ("image", "video", "audio", "boi", "eoi", "boa", "eoa")]


def text_prefix(model: PreTrainedModel) -> str:
    """How the names in a wrapper's text tower begin. Empty for any other model."""
    tower = text_tower(model) if is_wrapper(model.config) else None
    return next((f"{name}." for name, module in model.named_modules() if module is tower), "")


def text_modules(model: PreTrainedModel) -> list[tuple[str, nn.Module]]:
    prefix = text_prefix(model)
    return [(name, module) for name, module in model.named_modules() if name.startswith(prefix)]


def other_towers(model: PreTrainedModel) -> list[str]:
    """The names of a wrapper's modules that text does not pass through, each as far up as it goes."""
    used = {text_tower(model), model.get_output_embeddings()}

    def unused(prefix: str, parent: nn.Module) -> list[str]:
        children = [(prefix + name, child) for name, child in parent.named_children() if child not in used]
        return [
            each
            for name, child in children
            for each in ([name] if used.isdisjoint(child.modules()) else unused(f"{name}.", child))
        ]

    return unused("", model) if is_wrapper(model.config) else []


def set_aside(model: PreTrainedModel, keeps_all: bool) -> None:
    """Freeze its other towers, and leave an empty module in place of each that text is known not to need."""
    is_known = family_of(model) is not None
    for name in other_towers(model):
        tower = model.get_submodule(name).requires_grad_(False)
        if is_known and not (keeps_all or _embeds_tokens(tower)):
            model.set_submodule(name, nn.Module())


def gives_new_ids_away(model: PreTrainedModel) -> bool:
    """Gemma 3n looks up every id past its words in the table of another tower."""
    return any(_embeds_tokens(model.get_submodule(name)) for name in other_towers(model))


def _embeds_tokens(tower: nn.Module) -> bool:
    return hasattr(tower, "vocab_offset")


def in_other_towers(model: PreTrainedModel, names: Iterable[str]) -> set[str]:
    """Of the tensors with these `names`."""
    prefixes = tuple(f"{tower}." for tower in other_towers(model))
    return {name for name in names if name.startswith(prefixes)}


def names_text_alone(model: PreTrainedModel, names: Collection[str]) -> bool:
    """As a causal LM, some wrappers load as another class, which has only the text tower, under shorter names."""
    own = tuple(f"{name}." for name, _ in model.base_model.named_children())
    prefix = f"{model.base_model_prefix}."
    inner = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return is_wrapper(model.config) and bool(inner) and not any(name.startswith(own) for name in inner)


def placeholder_ids(config: PreTrainedConfig) -> frozenset[int]:
    """The tokens that stand where an image, a sound or a video goes."""
    ids = (getattr(config, name, None) for name in _PLACEHOLDERS)
    return frozenset(each for each in ids if isinstance(each, int) and is_wrapper(config))
