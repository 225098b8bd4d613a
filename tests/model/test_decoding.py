"""Whatever reads a 4-bit weight gets its values, also where its rows are no multiple of a block."""

import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from transformers import AutoModelForCausalLM

from plimsoll.checkpoint import plain_loading
from plimsoll.checkpoint.piecewise import pieces_of
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.quantization.decoding import decoded
from plimsoll.model.quantization.four_bit import FourBit
from support.models import save_in_4bit, save_model
from support.nf4 import by_hand, in_nf4

IDS = torch.arange(12)[None]


@pytest.mark.parametrize("shape", [(8, 64), (8, 32), (3, 48), (3, 34), (7, 4304), (3, 4, 80)], ids=str)
@pytest.mark.parametrize(("kind", "block", "is_nested"), [("nf4", 64, True), ("fp4", 128, False)])
def test_a_weight_of_any_shape_is_decoded(shape, kind, block, is_nested):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    stored = quantize_4bit(weight, blocksize=block, compress_statistics=is_nested, quant_type=kind)
    torch.testing.assert_close(decoded(*stored), by_hand(*stored))
    assert (decoded(*stored) - weight).norm() < 0.2 * weight.norm()


def test_training_a_merge_and_the_check_of_an_export_have_the_rounded_weights():
    base = save_model("base", "qwen2", hidden_size=48, intermediate_size=80)
    plain = AutoModelForCausalLM.from_pretrained(base)
    for weight in (each for each in plain.model.layers.parameters() if each.ndim == 2):
        weight.data = in_nf4(weight.data)
    ours = Blueprint.of_base(str(base), 0, False).build_frozen(torch.float32, None, torch.device("cpu"), FourBit.LINEAR)

    logits = [model(IDS).logits for model in (ours, plain)]
    torch.testing.assert_close(*logits)
    tables = [model.get_input_embeddings().weight for model in (ours, plain)]
    gradients = [torch.autograd.grad(each.square().sum(), table) for each, table in zip(logits, tables, strict=True)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close({name: make() for name, make in pieces_of(ours).items()}, dict(plain.named_parameters()))

    stored = AutoModelForCausalLM.from_pretrained(save_in_4bit("stored", base))
    for name, weight in stored.named_parameters():
        if hasattr(weight, "quant_state"):
            plain.get_parameter(name).data = by_hand(weight, weight.quant_state)
    torch.testing.assert_close(plain_loading._widened(stored)(IDS).logits, plain(IDS).logits)
