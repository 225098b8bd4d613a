"""The jobs that `gpu.py` times, with random weights and random tokens, so that nothing is downloaded."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from plimsoll.data.encoding.tokenizer import load_tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SHARD_BYTES = 1 << 30


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    tied: bool = True

    @property
    def config(self) -> LlamaConfig:
        return LlamaConfig(
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            intermediate_size=self.ffn,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.tied,
            dtype="bfloat16",
        )


@dataclass(frozen=True)
class Workload:
    shape: Shape
    goal: str
    window: int | None = None
    """Without one, the rows are as long as Alpaca's."""
    lora_rank: int | None = None
    four_bit: bool = False
    batch_size: int = 32
    longest: int = 1024

    def shrunk(self) -> "Workload":
        window = self.window and 32
        return replace(self, shape=Shape(2, 64, 4, 2, 128, 513), window=window, batch_size=8, longest=48)


_FINE_TUNING = "2x Trainer, 1.3x unsloth"
_8B = Shape(32, 4096, 32, 8, 14336, 128_256, tied=False)
# The shapes are those of SmolLM2-135M, the `ounce100m` preset, Llama 3.2 1B, Llama 3.1 8B and Qwen2.5 1.5B.
WORKLOADS = {
    "sft-135m": Workload(Shape(30, 576, 9, 3, 1536, 49_152), _FINE_TUNING),
    "pretrain-100m": Workload(Shape(22, 576, 9, 3, 1536, 49_152), "40% of an H100", window=1024, batch_size=64),
    "sft-1b": Workload(Shape(16, 2048, 32, 8, 8192, 128_256), _FINE_TUNING),
    "qlora-8b": Workload(_8B, "1.2x unsloth", lora_rank=16, four_bit=True),
    "lora-8b": Workload(_8B, "1.2x unsloth, 43% of an H100", lora_rank=16),
    "pretrain-1.5b": Workload(Shape(28, 1536, 12, 2, 8960, 151_936), "55% of an H100", window=1024, batch_size=64),
}


def write_model(config: LlamaConfig, folder: Path) -> Path:
    """A shard at a time, so that neither the host nor the GPU has to hold it."""
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    config.architectures = [f"{type(config).__name__.removesuffix('Config')}ForCausalLM"]
    config.save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    generator, files, shard = torch.Generator(DEVICE).manual_seed(0), {}, {}
    for number, (name, shape) in enumerate(shapes.items(), start=1):
        weight = torch.ones(shape, dtype=torch.bfloat16, device=DEVICE)
        shard[name] = (weight.normal_(std=0.02, generator=generator) if len(shape) > 1 else weight).cpu()
        if number == len(shapes) or sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            save_file(shard, folder / f"model-{number}.safetensors", {"format": "pt"})
            files, shard = files | dict.fromkeys(shard, f"model-{number}.safetensors"), {}
    # The runs that are measured need the whole GPU.
    del weight
    torch.cuda.empty_cache()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def make_rows(workload: Workload, steps: int) -> list[dict]:
    """An Alpaca row has about 166 tokens, with a long tail, and a prompt of about 20."""
    generator, rows = random.Random(0), []
    for _ in range(steps * workload.batch_size):
        length = workload.window or min(workload.longest, max(24, round(generator.lognormvariate(4.85, 0.75))))
        ids, prompt = generator.choices(range(workload.shape.vocabulary), k=length), 0 if workload.window else 20
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows
