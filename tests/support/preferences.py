"""Preference data, and its losses as plain torch computes them from their formulas, with none of Plimsoll's code."""

import copy
import random
from pathlib import Path

import torch
from torch.nn.functional import logsigmoid

from support.runs import write_jsonl

BETA, GAMMA, KTO_WEIGHTS = 0.3, 0.7, (1.0, 1.5)


def preference_rows(objective, count=6, seed=0):
    generator = random.Random(seed)

    def words(first, most):
        return first + "".join(generator.choices("abcdefgh", k=generator.randint(1, most)))

    if objective == "kto":
        return [{"prompt": words(str(n), 12), "completion": words(":", 9), "label": n % 3 > 0} for n in range(count)]
    # The replies begin alike, so that more than the prompt is shared.
    return [{"prompt": words(str(n), 12), "chosen": words(":y", 9), "rejected": words(":n", 9)} for n in range(count)]


def preference_run(objective, **settings):
    """Plain SGD on the whole file, fast enough that the second step is far from the reference."""
    if not (data := Path(f"{objective}.jsonl")).exists():
        write_jsonl(data, preference_rows(objective))
    own = {"simpo": {"simpo_gamma": GAMMA}, "kto": {"kto_weights": KTO_WEIGHTS}}.get(objective, {})
    step = {"optim": "sgd", "betas": (0, 0), "lr": 0.05, "schedule": "constant", "warmup_frac": 0, "batch_size": 6}
    return {"model": "base", "data": data, "objective": objective, "beta": BETA, "max_steps": 3} | own | step | settings


def log_probs(model, prompt, reply):
    """Of each token but the first, and of the reply's alone."""
    ids = torch.tensor([*(prompt + reply).encode(), 256])
    each = model(ids[None]).logits[0, :-1].double().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return each, each[len(prompt) - 1 :]


def pair_loss(objective, model, reference, row):
    (whole, chosen), (_, rejected) = (log_probs(model, row["prompt"], row[side]) for side in ("chosen", "rejected"))
    before = [log_probs(reference, row["prompt"], row[side])[1].detach() for side in ("chosen", "rejected")]
    better, worse = chosen - before[0], rejected - before[1]
    odds = [each.mean().exp() / (1 - each.mean().exp()) for each in (chosen, rejected)]
    margin = BETA * (better.sum() - worse.sum() if objective in ("dpo", "ipo") else chosen.mean() - rejected.mean())
    return {
        "dpo": -logsigmoid(margin),
        "ipo": (better.mean() - worse.mean() - 0.5 / BETA) ** 2,
        "simpo": -logsigmoid(margin - GAMMA),
        "orpo": -whole.mean() - BETA * logsigmoid((odds[0] / odds[1]).log()),
    }[objective], margin


def kto_loss(model, reference, rows):
    def ratio(row, other):
        ours, theirs = (log_probs(each, row["prompt"], other["completion"])[1].sum() for each in (model, reference))
        return ours - theirs.detach()

    baseline = torch.stack([ratio(row, rows[n - 1]) for n, row in enumerate(rows)]).mean().detach().clamp(min=0)
    ratios, is_good = torch.stack([ratio(row, row) for row in rows]), torch.tensor([row["label"] for row in rows])
    good, bad = (1 - torch.sigmoid(sign * BETA * (ratios - baseline)) for sign in (1, -1))
    loss = torch.where(is_good, KTO_WEIGHTS[0] * good, KTO_WEIGHTS[1] * bad).mean()
    return {"loss": loss, "reward_margin": BETA * (ratios[is_good].mean() - ratios[~is_good].mean()), "z": baseline}


def figures(objective, model, reference, rows):
    if objective == "kto":
        return kto_loss(model, reference, rows)
    losses, margins = map(torch.stack, zip(*(pair_loss(objective, model, reference, row) for row in rows), strict=True))
    return {"loss": losses.mean(), "reward_margin": margins.mean(), "reward_accuracy": (margins > 0).double().mean()}


def train_plainly(objective, model, reference=None, steps=3):
    """As `preference_run` says. Gives each step's figures."""
    reference, history = reference or copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(steps):
        model.zero_grad()
        step = figures(objective, model, reference, preference_rows(objective))
        step["loss"].backward()
        step["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        history.append({name: value.item() for name, value in step.items()})
        optimizer.step()
    return history
