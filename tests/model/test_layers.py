"""The fused norm and feed-forward layer, against the families' own."""

import copy
import itertools
from unittest import mock

import pytest
import torch

from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.model.families import FAMILIES
from plimsoll.model.network import Kernel, KernelSet, Network
from plimsoll.objectives.base import CausalLm
from support.layers import TOLERANCE, assert_fused_equals_own, fused_forward, output_and_gradients
from support.models import PUBLISHED, save_model, tiny_model
from support.runs import ragged_file, train

LISTED = {name for family in FAMILIES.values() for name in (family.norm, family.centred_norm, family.mlp) if name}


@pytest.fixture(scope="module")
def fusable():
    """One layer of each class that has a fused forward."""
    return {
        type(each).__name__: each for name in PUBLISHED for each in tiny_model(name).modules() if fused_forward(each)
    }


def test_every_listed_class_is_tested(fusable):
    assert fusable.keys() == LISTED


@pytest.mark.parametrize("kind", sorted(LISTED))
def test_output_and_gradients_equal_the_layers_own(fusable, kind):
    for dtype, frozen in itertools.product(TOLERANCE, [False, True]):
        assert_fused_equals_own(copy.deepcopy(fusable[kind]).to(dtype).requires_grad_(not frozen))


@pytest.mark.parametrize("weights", [torch.float16, torch.float32])
@pytest.mark.parametrize("size", [0, 3000])
def test_a_norm_takes_fp16_inputs_of_nothing_and_inputs_whose_squares_overflow(fusable, size, weights):
    norm, hidden = copy.deepcopy(fusable["Qwen2RMSNorm"]).to(weights), torch.full((3, 32), size, dtype=torch.float16)
    torch.testing.assert_close(fused_forward(norm)(hidden), norm(hidden).half(), rtol=2e-3, atol=0)


def test_another_activation_keeps_its_own_forward():
    assert fused_forward(tiny_model(hidden_act="gelu").model.layers[0].mlp) is None


def test_a_models_own_code_under_a_listed_name_keeps_its_forward():
    model = tiny_model()
    model.__class__ = type("LlamaForCausalLM", (type(model),), {"__module__": "transformers_modules.own"})
    Network(model, CausalLm().loss).use(KernelSet("sdpa", frozenset({Kernel.FUSED_LAYERS})))
    assert not any("forward" in vars(layer) for layer in model.modules())


def test_a_norms_backward_is_the_same_inside_autocast(fusable):
    norm, hidden, upstream = fusable["Qwen2RMSNorm"], torch.randn(3, 32), torch.full((3, 32), 4096.0)
    expected = output_and_gradients(fused_forward(norm), norm, hidden, upstream)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(output_and_gradients(fused_forward(norm), norm, hidden, upstream), expected)


def bytes_kept_for_backward(network, kernels):
    network.use(kernels)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        network(collate(synthetic_samples([50, 30], 256), "flat")).backward()
    return sum(kept.values())


def test_the_fused_layers_keep_less_and_can_be_left_again():
    network, unfused = (
        Network(tiny_model(), CausalLm().loss),
        KernelSet("sdpa", frozenset({Kernel.FUSED_LOSS, Kernel.FLAT_ATTENTION})),
    )
    before = bytes_kept_for_backward(network, unfused)
    # For each of 80 tokens, in fp32: the normalised input of five norms, and the activation of two blocks.
    assert before - bytes_kept_for_backward(network, unfused.adding(Kernel.FUSED_LAYERS)) == 80 * 4 * (5 * 32 + 2 * 48)
    assert bytes_kept_for_backward(network, unfused) == before


def test_a_pretrained_model_takes_no_kernels_from_the_hub_and_stays_fused_after_a_validation():
    with mock.patch.object(Network, "forward", autospec=True, side_effect=Network.forward) as forward:
        train("run", model=save_model("model"), data=ragged_file(), max_steps=2, val_frac=0.1, val_every=1)
    model = forward.call_args.args[0].model
    assert not model.use_kernels
    assert model.model.norm.forward.func is fused_forward(model.model.norm).func
