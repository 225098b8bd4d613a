import math
import sys

import pytest
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import plimsoll
from plimsoll.checkpoint.saved import open_model
from plimsoll.model.alibi import alibi_bias
from support.models import tiny_model
from support.processes import run
from support.runs import TINY, assert_matches, ragged_file, read_json, train

IDS = torch.arange(3, 43)[None] * 5
NEW = TINY | {"kv_heads": None, "head_rank": 6, "data": "ragged.jsonl"}


@pytest.mark.parametrize("heads", [1, 6, 16, 24])
def test_the_bias_is_blooms(heads):
    # Bloom's grows with the key's position, which is the same to a softmax as falling with the distance.
    blooms = build_alibi_tensor(torch.ones(1, 9), heads, torch.float32)[:, 0]
    torch.testing.assert_close(alibi_bias(heads, 1, 9, "cpu")[:, 0], blooms - blooms[:, -1:])
    assert alibi_bias(heads, 2, 9, "cpu")[:, 0, -1].tolist() == [-math.inf] * heads


def test_attention_is_the_textbooks():
    attention = tiny_model("lowrank_alibi").model.layers[0].self_attn
    hidden, heads = torch.randn(7, 36), []
    for head, slope in enumerate([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]):
        rows = slice(4 * head, 4 * head + 4)
        q, k, v = (hidden @ each.weight[rows].T for each in (attention.q_proj, attention.k_proj, attention.v_proj))
        weights = [(k[: i + 1] @ q[i] / 2 - slope * torch.arange(i, -1, -1)).softmax(0) for i in range(7)]
        heads.append(torch.stack([each @ v[: len(each)] for each in weights]))
    torch.testing.assert_close(attention(hidden[None])[0][0], attention.o_proj(torch.cat(heads, dim=1)))


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_the_cache_and_padding_change_no_logit_far_past_the_training_length(kernel):
    model = tiny_model("lowrank_alibi", max_position_embeddings=8).eval()
    model.set_attn_implementation(kernel)
    ids, mask = torch.cat([IDS, IDS.roll(9)]), (torch.arange(40) >= torch.tensor([[0], [9]])).long()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    cached = model.generate(ids, attention_mask=mask, min_new_tokens=12, max_new_tokens=12, **options)
    for row, padding in enumerate((0, 9)):
        whole = model(cached.sequences[row : row + 1, padding:-1], use_cache=False).logits[0, -12:]
        torch.testing.assert_close(torch.stack(cached.logits)[:, row], whole, rtol=1e-4, atol=1e-4)


def test_a_new_one_trains_under_either_batching_and_its_export_needs_no_plimsoll(capsys):
    ragged_file()
    assert_matches(train("flat", batching="flat", **NEW), train("pad", batching="pad", grad_ckpt=True, **NEW))
    assert "fused loss" in capsys.readouterr().out
    assert read_json("flat/final/config.json")["head_dim"] == 6
    program = (
        "import sys; sys.modules['plimsoll'] = None; import torch, transformers; "
        "model = transformers.AutoModelForCausalLM.from_pretrained('flat/final', trust_remote_code=True); "
        f"torch.save(model(torch.tensor({IDS.tolist()})).logits, 'logits.pt')"
    )
    finished = run([sys.executable, "-c", f"import os; os.environ['HF_MODULES_CACHE'] = 'modules'; {program}"])
    assert finished.status == 0, finished.output
    torch.testing.assert_close(torch.load("logits.pt"), open_model("flat").load(torch.float32)(IDS).logits)
    train("tuned", model="flat/final", data="ragged.jsonl", trust_remote_code=True, max_steps=1)
    assert "fused loss" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("preset", "width", "layers", "heads", "rank", "ffn"),
    [("small", 512, 8, 16, 64, 1344), ("smallx2", 512, 16, 16, 64, 1344), ("base", 768, 12, 24, 96, 2048)],
)
def test_the_presets(preset, width, layers, heads, rank, ffn, capsys):
    plimsoll.train(preset=preset, dry_run=True)
    parameters = 151_669 * width + layers * width * (4 * heads * rank + 3 * ffn + 2) + width
    assert f"ALiBi at rank {rank}: {parameters:,} parameters" in capsys.readouterr().out
