"""A fused layer against the layer's own forward. As a program, on the device that its argument names."""

import sys

import torch

from plimsoll.model.families import FAMILIES
from plimsoll.model.ops import layers
from support.models import tiny_model

TOLERANCE = {torch.float32: 2e-6, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def fused_forward(layer):
    return next(filter(None, (layers.fused_forward(layer, family) for family in FAMILIES.values())), None)


def output_and_gradients(forward, layer, hidden, upstream):
    hidden = hidden.clone().requires_grad_()
    output = forward(hidden)
    trainable = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return output, *torch.autograd.grad(output, [hidden, *trainable], upstream.to(output.dtype))


def assert_fused_equals_own(layer, length=7, slack=1):
    weight = next(layer.parameters())
    # Neither is contiguous, and both are far from a mean of zero, which is where a layer norm would differ.
    hidden, upstream = (torch.randn(2, length, 3, weight.shape[-1]) + 1).to(weight).transpose(1, 2)

    fused = output_and_gradients(fused_forward(layer), layer, hidden, upstream)

    for actual, expected in zip(fused, output_and_gradients(layer, layer, hidden, upstream), strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).abs().max() <= slack * TOLERANCE[weight.dtype] * expected.abs().max()


if __name__ == "__main__":
    for dtype in TOLERANCE:
        block = tiny_model().to(sys.argv[1], dtype).model.layers[0]
        assert_fused_equals_own(block.mlp, slack=2)
        assert_fused_equals_own(block.input_layernorm, slack=2)
    # Past 65,536 rows, CUDA has another kernel for the weight's gradient.
    assert_fused_equals_own(block.input_layernorm.float(), length=25_000, slack=50)
