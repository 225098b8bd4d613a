"""transformers' 4-bit loading, extended to the experts, which are no linear layers. Importing it needs bitsandbytes."""

import math
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_blockwise, quantize_4bit, quantize_blockwise
from bitsandbytes.nn import Params4bit
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.integrations.bitsandbytes import Bnb4bitQuantize
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from plimsoll.model.linear_layers import ordinary_layers
from plimsoll.model.mixtures import expert_stacks
from plimsoll.model.quantization.decoding import decoded

_METHOD = "plimsoll_nf4"
_BLOCK, _SCALES_BLOCK = 64, 256


def with_experts(config: BitsAndBytesConfig) -> BitsAndBytesConfig:
    config.quant_method = _METHOD
    return config


@register_quantizer(_METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    """Each tensor is rounded as soon as it is read, and a layer's experts as soon as they are stacked."""

    def _process_model_before_weight_loading(self, model: PreTrainedModel, device_map: Any, **kwargs: Any) -> None:
        layers = {name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
        self.quantization_config.llm_int8_skip_modules = sorted(layers - {*ordinary_layers(model)})
        self.stacks = frozenset(expert_stacks(model))
        super()._process_model_before_weight_loading(model, device_map, **kwargs)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.stacks or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> Bnb4bitQuantize:
        return _Quantize(self)


class _Quantize(Bnb4bitQuantize):
    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not input_dict.keys() <= self.hf_quantizer.stacks:
            return super().convert(input_dict, *args, **kwargs)
        return {name: _rounded(each[0] if isinstance(each, list) else each) for name, each in input_dict.items()}


def _rounded(stack: Tensor) -> Tensor:
    """What `quantize_4bit` gives. That counts in 32 bits, and on a CPU makes several copies, so it gets small parts."""
    step = math.lcm(stack[0].numel(), _BLOCK) // stack[0].numel()
    packed, states = zip(
        *(quantize_4bit(part.contiguous(), quant_type="nf4") for part in stack.split(step)), strict=True
    )
    scales = torch.cat([state.absmax for state in states])
    narrow, of_scales = quantize_blockwise(scales - (offset := scales.mean()), blocksize=_SCALES_BLOCK)
    state = QuantState(narrow, stack.shape, states[0].code, _BLOCK, "nf4", stack.dtype, offset, of_scales)
    rounded: Tensor = Params4bit(torch.cat(packed), quant_state=state, quant_type="nf4", bnb_quantized=True)
    return rounded


class Widener:
    """Gives some of the matrices of a 4-bit stack."""

    def __init__(self, stack: Any, dtype: torch.dtype) -> None:
        self._packed, self._state, self._dtype = stack.data, stack.quant_state, dtype
        self._scales = dequantize_blockwise(self._state.absmax, self._state.state2).add_(self._state.offset)

    def __call__(self, first: int, last: int) -> Tensor:
        shape, code = self._state.shape[1:], self._state.code
        start, end = first * shape.numel(), last * shape.numel()
        if shape.numel() % _BLOCK:
            # Two matrices share a block.
            return decoded(self._packed, self._state)[first:last].to(self._dtype)
        scales = self._scales[start // _BLOCK : end // _BLOCK]
        state = QuantState(scales, (last - first, *shape), code, _BLOCK, "nf4", self._dtype)
        return decoded(self._packed[start // 2 : end // 2], state)
