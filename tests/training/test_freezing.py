"""`--freeze`, against plain torch."""

import pytest
import torch

from plimsoll import InputError
from plimsoll.config.parsing import parse_settings
from plimsoll.config.resolve import with_defaults
from plimsoll.model.freezing import freeze
from plimsoll.training.spec import describe_model
from support.models import save_model, tiny_model
from support.recomputation import assert_all_agree, network_of
from support.reference import decay_groups, train_plainly
from support.runs import assert_identical, column, id_rows, pointed, read_json, tensors, train, write_jsonl

ROWS = id_rows([9, 20, 14])
GLOBS = "lm_head.*,*.layers.0.*,*.up_proj.*"
RUN = {"model": "base", "data": "rows.jsonl", "freeze": GLOBS, "max_steps": 3, "weight_decay": 0.1}
RUN |= {"schedule": "constant", "warmup_steps": 0}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    write_jsonl("rows.jsonl", ROWS)
    save_model("base", tie_word_embeddings=True)


def is_frozen(name):
    return "embed_tokens" in name or ".layers.0." in name or "up_proj" in name


def assert_only_the_rest_has_trained(out):
    base, final, saved = tensors("base"), tensors(f"{out}/final"), tensors(pointed(out))
    for name, before in base.items():
        assert torch.equal(final[name], before) == torch.equal(saved[name], before) == is_frozen(name), name
    assert {name.partition(":")[0] for name in saved if ":" in name} == {n for n in base if not is_frozen(n)}


def test_it_trains_as_plain_torch_does_and_takes_no_memory_for_the_frozen(capsys):
    rows = train("run", grad_ckpt=True, micro_tokens=20, **RUN)
    model = tiny_model(tie_word_embeddings=True)
    trained = [p for name, p in model.named_parameters() if p.requires_grad_(not is_frozen(name)).requires_grad]
    losses, norms = zip(*train_plainly(model, ROWS, [torch.optim.AdamW(decay_groups(trained, 0.1))], 3), strict=True)
    assert column(rows, "loss") + column(rows, "grad_norm") == pytest.approx(losses + norms, rel=1e-5)
    assert_only_the_rest_has_trained("run")
    count, parts = sum(p.numel() for p in trained), read_json("run/probe.json")["parts"]
    assert f"and so the tied model.embed_tokens.weight: {count:,} parameters train" in capsys.readouterr().out
    assert (parts["gradients"], parts["optimizer_state"]) == pytest.approx((4 * count, 8 * count), rel=0.05)


def test_weights_in_16_bits_leave_the_frozen_exact_over_a_resume():
    run = RUN | {"optim": "adamw_bf16", "precision": "bf16", "max_steps": 2}
    train("unbroken", **run)
    train("run", stop_after_steps=1, **run)
    with pytest.raises(InputError, match="--freeze"):
        train("run", **run | {"freeze": "lm_head.*"})
    train("run", **run | {"freeze": None})
    assert_identical("run", "unbroken")
    assert_only_the_rest_has_trained("run")


@pytest.mark.parametrize("globs", [["*embed*", "*.layers.[01].*", "lm_head.*"], ["*embed*", "*.layers.*"]])
def test_any_recomputation_gives_the_same_gradients(globs):
    freeze(model := tiny_model(num_hidden_layers=3), globs)
    assert_all_agree(network_of(model))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"freeze": "lm_head.*,up_proj"},
            r"(?s)up_proj matches no.*layers.0.mlp.up_proj.weight, and 1 .*'\*up_proj\*'",
        ),
        ({"freeze": "model.*"}, r"(?s)no parameter to train.*lm_head.weight"),
        ({"freeze": "lm_head.*", "lora_rank": 2}, "--lora-targets"),
    ],
)
def test_what_cannot_be_meant_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        describe_model(with_defaults(parse_settings(RUN | given), 1), 257, None)
