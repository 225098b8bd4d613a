"""`--warmstart-from`: a new run that begins with what fits of an earlier model's weights."""

import copy
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from plimsoll.checkpoint.piecewise import LazyTensors, on_demand
from plimsoll.checkpoint.saved import SavedModel, open_model
from plimsoll.config.presets import BYTE_TOKENIZER
from plimsoll.config.settings import GEOMETRY, PREFERENCES, Settings
from plimsoll.config.units import counted
from plimsoll.console import announce
from plimsoll.data.encoding.tokenizer import bare_template, load_tokenizer
from plimsoll.data.reading.rows import NO_TEMPLATE, PromptFormat
from plimsoll.data.reading.source import is_hub_name
from plimsoll.engine.base import Engine
from plimsoll.errors import InputError
from plimsoll.model.alibi import ALIBI
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.families import is_wrapper, text_tower
from plimsoll.model.lora.adapters import Lora, beyond_plain_lora, require_peft
from plimsoll.model.lora.token_rows import TOKEN_ROWS
from plimsoll.model.tables import Tables, is_tied
from plimsoll.store.exports import TOKENIZER_CONFIG
from plimsoll.training.continuing import as_continued
from plimsoll.training.prompt_formats import keeps_pairs_raw

log = logging.getLogger(__name__)

_IN_A_CONFIG = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_WRITE_TO_THE_RESIDUAL = ("o_proj.weight", "down_proj.weight")
_WORKINGS = ("rope_parameters", "rms_norm_eps", "hidden_act", "attention_bias", "mlp_bias", "tie_word_embeddings")
_OF_THE_HEADS = ("hidden_size", "num_attention_heads")
_MOST_LISTED = 20


def shaped_by_earlier_model(given: Settings) -> Settings:
    """With no model flags, the new model has the earlier one's shape and tokenizer. With --x2, twice its layers."""
    if given.continue_from is not None:
        return given if given.earlier_run else as_continued(given)
    if given.warmstart_from is not None and given.model:
        return _on_its_base(given, open_model(given.warmstart_from, given.trust_remote_code))
    has_shape = given.preset or any(getattr(given, name) for name in (*GEOMETRY, "head_rank"))
    if given.warmstart_from is None or (has_shape and not given.x2):
        return given
    earlier = open_model(given.warmstart_from, given.trust_remote_code)
    values = given.given() if has_shape else _settings_of(earlier, given.warmstart_from) | given.given()
    if given.x2:
        values["layers"] = 2 * earlier.blueprint.config.get_text_config().num_hidden_layers
        if given.layers not in (None, values["layers"]):
            raise InputError(f"--x2 gives {values['layers']} layers, not --layers {given.layers}.", "Drop --layers.")
    return Settings.model_validate(values)


def working_as_earlier_model(new: PreTrainedConfig, settings: Settings) -> PreTrainedConfig:
    """A new model's config, with what no flag sets and the earlier weights depend on."""
    earlier = open_model(str(settings.warmstart_from), settings.trust_remote_code).blueprint.config
    config = copy.deepcopy(new)
    if earlier.model_type == new.model_type:
        has_same_heads = all(getattr(earlier, key) == getattr(new, key) for key in _OF_THE_HEADS)
        for name in (*_WORKINGS, *["head_dim"] * (has_same_heads and settings.head_rank is None)):
            if hasattr(earlier, name):
                setattr(config, name, getattr(earlier, name))
    return config


def continuing_earlier_adapter(lora: Lora, settings: Settings, base: Blueprint) -> Lora:
    """The earlier adapter's own configuration, with any more targets and whole modules that `lora` has."""
    if settings.warmstart_from is None:
        return lora
    adapter = open_model(settings.warmstart_from, settings.trust_remote_code).adapter
    earlier = Lora.of_adapter(adapter.config, Tables.of(base.skeleton))
    if any(max(ids) >= base.embedding_rows for ids in earlier.rows.values()):
        raise _cannot_continue(settings, "has tokens that this run's tokenizer lacks")
    kept = replace(earlier, whole=(*earlier.whole, *lora.whole)).under(settings, base.config)
    return kept.targeting(settings.lora_targets, base.skeleton) if settings.lora_targets else kept


def warm_start(settings: Settings, blueprint: Blueprint, engine: Engine) -> None:
    """The lead reads the earlier model, and passes its tensors on one by one."""
    ranks, earlier = engine.ranks, dict[str, Callable[[], Tensor]]()

    def read() -> tuple[dict[str, tuple[int, ...]], str]:
        saved = open_model(str(settings.warmstart_from), settings.trust_remote_code)
        if blueprint.lora is not None:
            earlier.update(on_demand(_whole_adapter(saved, settings, blueprint)))
        else:
            _warn_of_other_workings(saved.blueprint.config.get_text_config(), blueprint.config.get_text_config())
            earlier.update(_named_as_in(blueprint, saved.blueprint, on_demand(_whole_model(saved))))
        step = f", at step {saved.step:,}{saved.role and f': {saved.role}'}" if saved.step is not None else ""
        return {name: tuple(make().shape) for name, make in earlier.items()}, f"{settings.warmstart_from}{step}"

    shapes, origin = ranks.on_lead(read)
    matching = [name for name, shape in blueprint.shapes.items() if shapes.get(name) == shape]
    if not matching:
        raise InputError(
            f"No tensor of {settings.warmstart_from} has the name and the shape of one of this model's.",
            "Give a model of the same family and width, or leave out the model flags to take its shape.",
        )
    engine.load_weights(lambda name: ranks.from_lead(lambda: earlier[name]()), matching)
    if settings.x2:
        # The added layers then pass their input through, so the new model begins where the earlier one ended.
        silent = [name for name in blueprint.shapes if name not in shapes and name.endswith(_WRITE_TO_THE_RESIDUAL)]
        engine.load_weights(lambda name: torch.zeros(blueprint.shapes[name]), silent)
    announce("Warm start", f"{len(matching):,} of {counted(len(blueprint.shapes), 'tensor')}, from {origin}")
    _list("not in it", blueprint.shapes.keys() - shapes.keys())
    _list("of another shape", (blueprint.shapes.keys() & shapes.keys()) - set(matching))
    _list("with no place here", shapes.keys() - blueprint.skeleton.state_dict().keys())


def _on_its_base(given: Settings, earlier: SavedModel) -> Settings:
    """With the earlier run's tokens and template, and under LoRA with what settings say of its adapter."""
    values: dict[str, Any] = {"tokenizer": given.tokenizer or _as_the_run_left_it(earlier, str(given.model))}
    if (prompts := PromptFormat.in_folder(earlier.folder)) and prompts.kind not in ("text", "ids"):
        if keeps_pairs_raw(prompts, load_tokenizer(str(earlier.folder), earlier.trust_remote_code)):
            values["chat_template"] = NO_TEMPLATE
        if prompts.options.system and not given.system:
            log.warning("%s was trained with a --system message, and this run has none.", given.warmstart_from)
    if given.lora_rank is None:
        return Settings.model_validate(values | given.given())
    if not earlier.is_adapter:
        raise InputError(
            f"{given.warmstart_from} is a whole model, and no adapter.",
            "Give it to --model, and drop --warmstart-from.",
        )
    require_peft("--lora-rank")
    config = earlier.adapter.config
    if options := beyond_plain_lora(config):
        raise _cannot_continue(given, f"has {', '.join(options)}, which Plimsoll cannot train")
    for setting, own in (("lora_rank", config["r"]), ("lora_alpha", config["lora_alpha"])):
        if getattr(given, setting) not in (None, own):
            raise _cannot_continue(given, f"has --{setting.replace('_', '-')} {own:g}", "Give that value")
    dropout = 0.0 if given.objective in PREFERENCES else config.get("lora_dropout", 0.0)
    values |= {"lora_alpha": config["lora_alpha"], "lora_dropout": dropout}
    values["load_in_4bit"] = bool(earlier.settings.get("load_in_4bit"))
    values["rounds_experts"] = bool(earlier.settings.get("rounds_experts")) or not values["load_in_4bit"]
    return Settings.model_validate(values | given.given())


def _whole_model(earlier: SavedModel) -> Mapping[str, Tensor]:
    if earlier.is_adapter or earlier.is_quantized:
        return dict(earlier.load(torch.float32).state_dict())
    return earlier.weights() if earlier.manifest is not None else earlier.blueprint.held_tensors()


def _named_as_in(new: Blueprint, earlier: Blueprint, tensors: LazyTensors) -> LazyTensors:
    """A text tower has longer names in its wrapper than alone."""
    if is_wrapper(new.config) == is_wrapper(earlier.config):
        return tensors
    ours, theirs = _text_prefix(new), _text_prefix(earlier)
    return {re.sub(f"^{re.escape(theirs)}", ours, name): tensor for name, tensor in tensors.items()}


def _text_prefix(blueprint: Blueprint) -> str:
    tower = text_tower(blueprint.skeleton)
    return next(f"{name}." for name, module in blueprint.skeleton.named_modules() if module is tower)


def _whole_adapter(earlier: SavedModel, settings: Settings, blueprint: Blueprint) -> dict[str, Tensor]:
    """All of its tensors must have a place. New tokens' rows come after its own."""
    base = replace(blueprint, lora=None)
    tensors, tables = dict(earlier.weights()), Tables.of(base.skeleton)
    for table in tables:
        # peft stores the base's own table beside an adapter on it.
        name, stored = f"{table}.base_layer.weight", base.stored_tables.get(table)
        if name in tensors and stored is not None and torch.equal(tensors[name], stored.to(tensors[name].dtype)):
            del tensors[name]
    if is_tied(base.skeleton):
        embeddings, head = tensors.get(f"{tables.embeddings}.weight"), tensors.pop(f"{tables.head}.weight", None)
        is_one = embeddings is head or (embeddings is not None and head is not None and torch.equal(embeddings, head))
        if not is_one and not earlier.adapter.is_own:
            raise _cannot_continue(settings, "has untied the head from the embeddings")
        if (
            earlier.adapter.config.get("ensure_weight_tying")
            and f"{tables.embeddings}.lora_embedding_A.default" in tensors
        ):
            raise _cannot_continue(settings, "shares one adapter between the embeddings and the head")
    for name, tensor in tensors.items():
        if name.endswith(TOKEN_ROWS) and name in blueprint.shapes:
            tensors[name] = torch.cat([tensor, blueprint.first_weight(name, settings.seed)[len(tensor) :]])
        if tuple(tensors[name].shape) != blueprint.shapes.get(name):
            fix = "Give its base to --model, with no other tokens, targets or --lora-also"
            raise _cannot_continue(settings, f"has {name}, which has no place in this run", fix)
    return tensors


def _cannot_continue(settings: Settings, why: str, fix: str | None = None) -> InputError:
    merging = f"`plimsoll export {settings.warmstart_from} --merge --out DIR`, and train on --model DIR."
    return InputError(
        f"The adapter {settings.warmstart_from} {why}.", f"{fix}; or run {merging}" if fix else f"Run {merging}"
    )


def _as_the_run_left_it(earlier: SavedModel, source: str) -> str:
    """The earlier model's own tokenizer, if that is the one in `source` with more tokens or another chat template."""
    if not (earlier.folder / TOKENIZER_CONFIG).exists():
        return source
    plain, own = (load_tokenizer(place, earlier.trust_remote_code) for place in (source, str(earlier.folder)))
    has_another_template = not plain.chat_template or bare_template(own) != bare_template(plain)
    has_more = len(own) > len(plain) or (own.chat_template and has_another_template)
    return str(earlier.folder) if has_more and own.get_vocab().items() >= plain.get_vocab().items() else source


def _settings_of(earlier: SavedModel, name: str) -> dict[str, Any]:
    config = earlier.blueprint.config
    if config.model_type not in ("llama", ALIBI):
        raise InputError(
            f"{name} is a {config.model_type}, which cannot be built new.",
            "Give it to --model instead, or of a run its final/.",
        )
    shape = {setting: getattr(config, key) for setting, key in zip(GEOMETRY, _IN_A_CONFIG, strict=True)}
    rank = {"head_rank": config.head_dim} if config.model_type == ALIBI else {}
    return shape | rank | {"tokenizer": _tokenizer_of(earlier, name)}


def _tokenizer_of(earlier: SavedModel, name: str) -> str:
    """Where the earlier run took it from, if that is still there, since a checkpoint's folder may be pruned."""
    source: str = earlier.settings.get("tokenizer") or name
    is_there = source == BYTE_TOKENIZER or is_hub_name(source) or Path(source).is_dir()
    if not is_there:
        return str(earlier.folder)
    return source if source == name else _as_the_run_left_it(earlier, source)


def _warn_of_other_workings(earlier: PreTrainedConfig, new: PreTrainedConfig) -> None:
    """Left only where the user has asked for another model."""
    names = ("model_type", "head_dim", *_WORKINGS)
    if differing := [name for name in names if getattr(earlier, name, None) != getattr(new, name, None)]:
        log.warning(
            "The earlier model differs in %s, so its weights will not work here as they did. --model keeps all of it.",
            ", ".join(differing),
        )


def _list(reason: str, names: Iterable[str]) -> None:
    """The same tensor of several layers is one line."""
    counts = Counter(re.sub(r"\.\d+\.", ".*.", name) for name in sorted(names))
    for pattern, count in list(counts.items())[:_MOST_LISTED]:
        announce("", f"{reason}: {pattern}" + (f" ({count})" if count > 1 else ""))
    if len(counts) > _MOST_LISTED:
        announce("", f"{reason}: {len(counts) - _MOST_LISTED} more")
