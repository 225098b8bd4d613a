"""The fused norm and feed-forward layer, against the families' own."""

import copy
from unittest import mock

import pytest
import torch

from plimsoll.data.batch import collate, synthetic_samples
from plimsoll.model import layers
from plimsoll.model.layers import fused_forward
from plimsoll.model.objective import Objective, Route
from support.models import FAST, save_model, tiny_model
from support.runs import ragged_file, train

TOLERANCE = {torch.float32: 2e-6, torch.float16: 3e-3, torch.bfloat16: 3e-2}


@pytest.fixture(scope="module")
def fusable():
    """One layer of each class that has a fused forward."""
    return {type(each).__name__: each for name in FAST for each in tiny_model(name).modules() if fused_forward(each)}


def output_and_gradients(forward, layer, hidden, upstream):
    hidden = hidden.clone().requires_grad_()
    output = forward(hidden)
    trainable = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return output, *torch.autograd.grad(output, [hidden, *trainable], upstream.to(output.dtype))


def test_every_listed_class_is_tested(fusable):
    assert fusable.keys() == layers._NORMS | layers._GATED


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("kind", sorted(layers._NORMS | layers._GATED))
def test_output_and_gradients_equal_the_layers_own(fusable, kind, dtype, frozen):
    layer = copy.deepcopy(fusable[kind]).to(dtype).requires_grad_(not frozen)
    # Neither is contiguous, and both are far from a mean of zero, which is where a layer norm would differ.
    hidden, upstream = (torch.randn(2, 7, 3, next(layer.parameters()).shape[-1]) + 1).to(dtype).transpose(1, 2)

    fused = output_and_gradients(fused_forward(layer), layer, hidden, upstream)

    for actual, expected in zip(fused, output_and_gradients(layer, layer, hidden, upstream), strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).abs().max() <= TOLERANCE[dtype] * expected.abs().max()


@pytest.mark.parametrize("weights", [torch.float16, torch.float32])
@pytest.mark.parametrize("size", [0, 3000])
def test_a_norm_takes_fp16_inputs_of_nothing_and_inputs_whose_squares_overflow(fusable, size, weights):
    norm, hidden = copy.deepcopy(fusable["Qwen2RMSNorm"]).to(weights), torch.full((3, 32), size, dtype=torch.float16)
    torch.testing.assert_close(fused_forward(norm)(hidden), norm(hidden), rtol=2e-3, atol=0)


def test_another_activation_keeps_its_own_forward():
    assert fused_forward(tiny_model(hidden_act="gelu").model.layers[0].mlp) is None


def bytes_kept_for_backward(objective, route):
    objective.take(route)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        objective(collate(synthetic_samples([50, 30], 256), "flat", torch.device("cpu"))).backward()
    return sum(kept.values())


def test_the_fast_route_keeps_less_and_can_be_left_again():
    objective, unfused = Objective(tiny_model()), Route.fastest("sdpa", compiled=True)
    before = bytes_kept_for_backward(objective, unfused)
    # For each of 80 tokens, in fp32: the normalised input of five norms, and the activation of two blocks.
    assert before - bytes_kept_for_backward(objective, Route.fastest("sdpa")) == 80 * 4 * (5 * 32 + 2 * 48)
    assert bytes_kept_for_backward(objective, unfused) == before


def test_a_pretrained_model_takes_no_kernels_from_the_hub_and_stays_fused_after_a_validation():
    with mock.patch.object(Objective, "forward", autospec=True, side_effect=Objective.forward) as forward:
        train("run", model=save_model("model"), data=ragged_file(), max_steps=2, val_frac=0.1, val_every=1)
    model = forward.call_args.args[0].model
    assert not model.use_kernels
    assert model.model.norm.forward.func is fused_forward(model.model.norm).func
