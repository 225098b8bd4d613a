"""Loading an export and running it as any user of transformers would, in little memory.

It imports nothing of Plimsoll, so that the clean room of `publish` can run it too.
"""

import re
import runpy
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import find_adapter_config_file

UNLIKELIEST = -100.0
"""Log-probabilities end here, since a model may rule a token out altogether."""
_IN_A_CAUSAL_LM = "base_model.model.model.layers."
_GPU_KERNELS = ("causal_conv1d", "fla", "mamba_ssm")
# By its path, since the clean room may not import the package.
_DECODING = runpy.run_path(str(Path(__file__).parents[1] / "model" / "quantization" / "decoding.py"))


def examine(where: str, trial: dict[str, Any], trust_remote_code: bool, revision: str | None = None) -> dict[str, Any]:
    """What the model in a folder or a repo makes of a trial."""
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    tokenizer = AutoTokenizer.from_pretrained(where, **options)
    # In the precision of its files it stays mapped from them, and may be larger than the memory.
    options |= {"dtype": "auto", "use_kernels": False}
    quantization = trial["quantization"] or {}
    if quantization.get("load_in_4bit"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        options |= {"quantization_config": BitsAndBytesConfig(**quantization), "device_map": device}
    if find_adapter_config_file(where, revision=revision):
        model = _load_adapter(where, len(tokenizer), **options)
    else:
        config = AutoConfig.from_pretrained(where, revision=revision, trust_remote_code=trust_remote_code)
        model = auto_class_of(config).from_pretrained(where, **options)
    _round_by_hand(model, quantization.get("rounded", ()))
    rounding = max(trial["rounding"], torch.finfo(model.dtype).eps)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        # Some versions of transformers choose sdpa for such a model, which leaves the cap out.
        model.set_attn_implementation("eager")
    return {"tokens": tokenizer(trial["text"], verbose=False).input_ids} | run(_widened(model), trial, rounding)


def auto_class_of(config: PreTrainedConfig, adapted: Collection[str] = ()) -> Any:
    """The one that loads it whole, unless the names of an adapter's tensors are those of the text tower alone."""
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    is_multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not has_own_code
    is_text_alone = any(name.startswith(_IN_A_CAUSAL_LM) for name in adapted)
    return (
        AutoModelForImageTextToText
        if is_multimodal and config.sub_configs and not is_text_alone
        else AutoModelForCausalLM
    )


def _load_adapter(where: str, tokens: int, revision: str | None, **options: Any) -> Any:
    import peft

    adapter: Any = peft.PeftConfig.from_pretrained(where, revision=revision)
    name, is_trusted = adapter.base_model_name_or_path, options["trust_remote_code"]
    base = AutoConfig.from_pretrained(name, revision=adapter.revision, trust_remote_code=is_trusted)
    auto = auto_class_of(base, peft.load_peft_weights(where, "cpu", revision=revision) if base.sub_configs else ())
    if (packing := getattr(base, "quantization_config", None) or {}).get("quant_method") in ("mxfp4", "fp8"):
        options["quantization_config"] = AutoQuantizationConfig.from_dict(packing | {"dequantize": True})
    if tokens > base.get_text_config().vocab_size:
        if auto is AutoModelForCausalLM:
            # Only peft grows the base's embeddings.
            return peft.AutoPeftModelForCausalLM.from_pretrained(where, revision=revision, **options).get_base_model()
        model = auto.from_pretrained(name, revision=adapter.revision, **options)
        model.resize_token_embeddings(tokens)
        return peft.PeftModel.from_pretrained(model, where, revision=revision).get_base_model()
    # transformers looks for a plain `revision` in the repos of both.
    options |= {"adapter_kwargs": {"revision": revision}} if revision else {"revision": adapter.revision}
    return auto.from_pretrained(where, **options)


def _round_by_hand(model: nn.Module, patterns: Collection[str]) -> None:
    """transformers rounds no experts to 4 bits, and no base that it has had to decode."""
    for name, parameter in model.named_parameters():
        if re.sub(r"\.\d+\.", ".*.", name.replace(".base_layer", "")) in patterns:
            from bitsandbytes.functional import quantize_4bit

            packed, state = quantize_4bit(parameter.data.contiguous(), compress_statistics=True, quant_type="nf4")
            parameter.data = _DECODING["decoded"](packed, state)


class _InFp32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _widened(model: PreTrainedModel) -> PreTrainedModel:
    """It computes in fp32, and widens each weight only while it uses it."""
    modules: list[Any] = list(model.modules())
    # Half of a small Gemma is one such table, 9 GB in fp32, so only the rows that are looked up are widened.
    tables = [module for name, module in model.named_modules() if name.endswith("embed_tokens_per_layer")]
    for table in tables:
        table.register_forward_hook(lambda _table, _ids, rows: rows.float())
    # peft puts a parametrization of its own on an adapted expert, and cannot take it off again beside another.
    experts = {module.get_param(): module for module in modules if hasattr(module, "parameter_name")}
    for parameter, wrapper in experts.items():
        _widen_while_it_runs(wrapper, parameter)
    for module in modules:
        if hasattr(module, "compute_type_is_set"):
            # A 4-bit layer.
            module.compute_dtype = torch.float32
            _DECODING["make_exact_on_cpu"](module)
        for name, parameter in list(module.named_parameters(recurse=False)):
            is_narrow = parameter.dtype in (torch.bfloat16, torch.float16) and not hasattr(parameter, "quant_state")
            if is_narrow and parameter not in experts and module not in tables:
                parametrize.register_parametrization(module, name, _InFp32(), unsafe=True)
    return model


def _widen_while_it_runs(module: nn.Module, parameter: Tensor) -> None:
    narrow = parameter.data
    module.register_forward_pre_hook(lambda *_: setattr(parameter, "data", narrow.float()))
    module.register_forward_hook(lambda *_: setattr(parameter, "data", narrow))


@contextmanager
def without_gpu_kernels() -> Iterator[None]:
    """Once a hybrid's kernels are installed, transformers 5.16 calls them even on a CPU, unless torch is exporting."""
    before = torch.compiler.is_exporting()
    torch.compiler._is_exporting_flag = before or any(package in sys.modules for package in _GPU_KERNELS)
    try:
        yield
    finally:
        torch.compiler._is_exporting_flag = before


@torch.no_grad()
@without_gpu_kernels()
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
