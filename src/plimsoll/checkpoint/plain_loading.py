"""Loading an export and running it as any user of transformers would, in little memory.

It imports nothing of Plimsoll, so that the clean room of `publish` can run it too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedModel

UNLIKELIEST = -100.0
"""Log-probabilities end here, since a model may rule a token out altogether."""


def examine(where: str, trial: dict[str, Any], trust_remote_code: bool, **options: Any) -> dict[str, Any]:
    """What the model in a folder or a repo makes of a trial. `options` are for loading the model."""
    revision = options.get("adapter_kwargs", options).get("revision")
    tokenizer = AutoTokenizer.from_pretrained(where, trust_remote_code=trust_remote_code, revision=revision)
    model = load(where, trial["quantization"], trust_remote_code=trust_remote_code, **options)
    rounding = max(trial["rounding"], torch.finfo(model.dtype).eps)
    return {"tokens": tokenizer(trial["text"], verbose=False).input_ids} | run(widened(model), trial, rounding)


def load(where: str, quantization: dict[str, Any] | None, **options: Any) -> PreTrainedModel:
    """In the precision of its files, so that it stays mapped from them, and may be larger than the memory."""
    options |= {"dtype": "auto", "use_kernels": False}
    if quantization is not None:
        # Rounded from another precision than in training, some weights would land on other 4-bit values.
        config = BitsAndBytesConfig(**quantization)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        options |= {"quantization_config": config, "dtype": config.bnb_4bit_compute_dtype, "device_map": device}
    model, report = AutoModelForCausalLM.from_pretrained(where, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {missing[0]}, which would be random")
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # That kernel computes in bf16, whatever the precision.
            module.support_avx512bf16_for_cpu = False
    return model


class _InFp32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def widened(model: PreTrainedModel) -> PreTrainedModel:
    """It computes in fp32, and widens each weight only while it uses it."""
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype in (torch.bfloat16, torch.float16) and not hasattr(parameter, "quant_state"):
                parametrize.register_parametrization(module, name, _InFp32(), unsafe=True)
    return model


@torch.no_grad()
def run(model: PreTrainedModel, trial: dict[str, Any], rounding: float) -> dict[str, Any]:
    """The candidates' log-probabilities: as they are, and with every layer's output off by one `rounding`."""
    tokens = torch.tensor([[position["token"] for position in trial["positions"]]], device=model.device)
    candidates = torch.tensor([position["candidates"] for position in trial["positions"]])

    def score() -> Any:
        return log_probabilities(model(tokens, use_cache=False).logits[0]).gather(1, candidates).tolist()

    exact = score()
    with _jittering(model, rounding):
        return {"exact": exact, "jittered": score()}


def log_probabilities(logits: Tensor) -> Tensor:
    return logits.cpu().float().log_softmax(dim=-1).clamp_(min=UNLIKELIEST)


@contextmanager
def _jittering(model: nn.Module, rounding: float) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)

    def jitter(_layer: object, _inputs: object, output: object) -> object:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return output
        return output * (1 + rounding * (torch.rand(output.shape, generator=generator) - 0.5)).to(output)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            if "parametrizations" not in name:
                stack.enter_context(module.register_forward_hook(jitter))
        yield
