"""Tiny models whose files are laid out as those of the real ones, which is not how transformers saves them."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from plimsoll.data.encoding.tokenizer import load_tokenizer
from support.models import WRAPPERS, tiny_config, tiny_model
from support.runs import read_json, tensors

PROCESSOR = {"preprocessor_config.json": '{"do_resize": true}', "video_preprocessor_config.json": '{"fps": 2}'}
_UNTRAINED = r"vision|visual|audio|multi_modal|^mtp\.|model\.layers\.2\.|layers\.[23]\.self_attn\.[kv]_proj"
_IN_FP32 = ("A_log", "e_score_correction_bias")
_AS_LLAVA = {
    r"^model\.language_model": "language_model.model",
    r"^lm_head": "language_model.lm_head",
    r"^model\.vision_tower(\.vision_model)?": "vision_tower.vision_model",
    r"^model\.multi_modal": "multi_modal",
}


def _as_llava(state):
    for old, new in _AS_LLAVA.items():
        state = {re.sub(old, new, name): tensor for name, tensor in state.items()}
    return state


def _with_unused_keys(state):
    shared = [f"model.language_model.layers.{n}.self_attn.{kind}_proj.weight" for n in (2, 3) for kind in "kv"]
    scalars = {name: torch.full_like(each, 0.8) for name, each in state.items() if name.endswith("layer_scalar")}
    return state | scalars | {name: torch.randn(16, 32) for name in shared}


def _with_a_further_layer(state):
    state |= {name.replace("layers.1.", "layers.2."): each + 1 for name, each in state.items() if "layers.1." in name}
    for name in [name for name in state if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        owner, _, role = name.rpartition(".")
        roles = ("gate_proj", "up_proj") if role == "gate_up_proj" else (role,)
        for number, expert in enumerate(state.pop(name)):
            state |= {f"{owner}.{number}.{r}.weight": w for r, w in zip(roles, expert.chunk(len(roles)), strict=True)}
    return state


LAYOUTS = {
    "gemma3": _as_llava,
    "gemma4": _with_unused_keys,
    "glm4_moe": _with_a_further_layer,
    "llava": _as_llava,
    "qwen3_5_moe": lambda state: state | {"mtp.fc.weight": torch.randn(32, 64)},
    "qwen3_vl_moe": lambda state: {name: each.mT if ".experts." in name else each for name, each in state.items()},
}


def _model(family):
    if family != "llava":
        return tiny_model(family, **{"moe_intermediate_size": 24} if "moe" in family else {})
    torch.manual_seed(0)
    vision = {"model_type": "clip_vision_model"} | WRAPPERS["gemma3"][1]["vision_config"]
    config = AutoConfig.for_model(family, text_config=tiny_config().to_dict(), vision_config=vision)
    return AutoModelForImageTextToText.from_config(config)


def save_published(folder, family, dtype=torch.bfloat16):
    folder, model = Path(folder), _model(family)
    state = model.state_dict()
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del state["lm_head.weight"]
    state = LAYOUTS.get(family, dict)(state)
    state = {name: each.to(each.dtype if name.endswith(_IN_FP32) else dtype) for name, each in state.items()}
    model.config.architectures = [type(model).__name__]
    model.config.dtype, model.config.get_text_config().dtype = None, dtype
    model.config.save_pretrained(folder)
    save_file({name: each.contiguous().clone() for name, each in state.items()}, folder / "model.safetensors")
    load_tokenizer("bytes").save_pretrained(folder)
    for name, content in PROCESSOR.items() if "text_config" in model.config else ():
        (folder / name).write_text(content)
    (folder / "notes.json").write_text(json.dumps("a stray"))
    return folder


def assert_as_published(export, base, dtype=None, frozen=()):
    """With no `dtype`, each tensor has the base's. Those with a `frozen` ending have its values."""
    ours, theirs = tensors(export), tensors(base)
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    for name, tensor in theirs.items():
        is_untouched = re.search(_UNTRAINED, name.replace("language_model.", "text."))
        if is_untouched or name.endswith(("e_score_correction_bias", "layer_scalar", *frozen)):
            assert torch.equal(ours[name].double(), tensor.double()), name
        if is_untouched or (dtype is None and name.endswith(_IN_FP32)):
            assert ours[name].dtype == tensor.dtype, name
        elif "proj" in name:
            assert ours[name].dtype == (dtype or tensor.dtype), name
    assert any(not torch.equal(ours[name].float(), each.float()) for name, each in theirs.items())
    configs = [read_json(Path(folder, "config.json")) for folder in (export, base)]
    assert len({(config["model_type"], *config["architectures"]) for config in configs}) == 1
    assert not Path(export, "notes.json").exists()
    for name, content in PROCESSOR.items() if "text_config" in configs[1] else ():
        assert Path(export, name).read_text() == content
