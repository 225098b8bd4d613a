"""FP8 matmuls through torchao. Weights, gradients and checkpoints stay as they are."""

from importlib.util import find_spec

from torch import nn
from transformers import PreTrainedModel

from plimsoll.errors import InputError, missing_extra

_ALIGNMENT = 16


def convert_to_fp8(model: PreTrainedModel, emulate: bool) -> int:
    """In place, and under the same names. Returns how many layers changed. `emulate` is for hardware without FP8."""
    if find_spec("torchao") is None:
        raise missing_extra("FP8", "torchao", "fp8")
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    head = model.get_output_embeddings()
    # The head's logits need the precision, and an adapter's matmuls are too small to gain.
    chosen = {
        name
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and layer is not head and ".lora_" not in name
        if layer.in_features % _ALIGNMENT == layer.out_features % _ALIGNMENT == 0
    }
    if not chosen:
        raise InputError(
            f"FP8 needs linear layers whose sizes are multiples of {_ALIGNMENT}, and this model has none.",
            "Use --precision auto.",
        )
    # The number of tokens is the inner dimension of a weight's gradient, and a micro-batch may have any.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=emulate)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name in chosen)
    return len(chosen)
