"""Tiny models that overflow fp16 in the ways that published ones do. All their weights are within its range."""

from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file, save_file

from plimsoll.checkpoint.state import Scaler
from support.faults import on_step
from support.models import save_model
from support.runs import id_rows, write_jsonl

RARE = 250
WAYS = {
    # Gemma 3: the norm after each layer has large weights.
    "residual": ("gemma3_text", {"post_attention_layernorm": 1e5, "post_feedforward_layernorm": 1e5}),
    # Gemma 3 and 4: the gate and the up projection fit, and their product does not.
    "product": ("gemma3_text", {"0.mlp.gate_proj": 300, "0.mlp.up_proj": 300}),
    "up": ("llama", {"1.mlp.up_proj": 2e4}),
    "down": ("llama", {"0.mlp.down_proj": 3e4}),
    # gpt-oss: the experts' down projection, within one module.
    "experts": ("gpt_oss", {"1.mlp.experts.down_proj": 4e4}),
    "mixer": ("qwen3_5_text", {"linear_attn.in_proj_z": 2e4}),
    "streams": ("gemma3n_text", {"1.post_feedforward_layernorm": 3e4}),
    "unknown family": ("bloom", {"0.mlp.dense_4h_to_h.weight": 3e4}),
}


def save_overflowing(folder, way, **overrides):
    family, factors = WAYS[way]
    return scaled(save_model(folder, family, **overrides), factors)


@contextmanager
def editing(folder):
    path = Path(folder, "model.safetensors")
    yield (weights := load_file(path))
    save_file(weights, path, {"format": "pt"})


def scaled(folder, factors):
    """Each weight that has one of these in its name."""
    with editing(folder) as weights:
        for part, factor in factors.items():
            names = [name for name in weights if part in name]
            assert names, part
            weights |= {name: weights[name] * factor for name in names}
    return folder


def save_with_a_massive_channel(folder):
    """As in gpt-oss, no layer gives too much, but it adds up."""
    with editing(save_model(folder, attention_bias=True, mlp_bias=True)) as weights:
        for name in weights:
            if name.endswith(("o_proj.bias", "down_proj.bias")):
                weights[name][0] = 2e4
    return folder


def save_with_a_rare_overflow(folder):
    """Its first feed-forward layer overflows on the token `RARE` alone."""
    with editing(save_model(folder)) as weights:
        weights["model.embed_tokens.weight"][:, 0] = weights["model.layers.0.self_attn.o_proj.weight"][0] = 0
        weights["model.embed_tokens.weight"][RARE, 0] = 100
        for name in ("gate_proj", "up_proj"):
            weights[f"model.layers.0.mlp.{name}.weight"][:, 0] = 100
    return folder


def rare_file(path, place):
    """Twelve rows, of which one has the token `RARE` at this place, or none has."""
    rows = [[token % 128 for token in row["input_ids"]] for row in id_rows(range(8, 20))]
    if place is not None:
        rows[5][place] = RARE
    return write_jsonl(path, [{"input_ids": ids} for ids in rows])


def at_a_low_loss_scale():
    """A tiny step has so few targets that the first scale would overflow its gradients, and the step be skipped."""
    return on_step("before", lambda step, engine: step.number == 1 and engine.load_scaler(Scaler(scale=64)))
