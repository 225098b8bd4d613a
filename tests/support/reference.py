"""Training as plain transformers and torch would do it, with none of Plimsoll's code."""

import torch


def loss_per_target(model, rows):
    """Each row goes through the model alone, with the model's own loss."""
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    losses = [
        model(input_ids=torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss * count
        for row, count in zip(rows, counts, strict=True)
        if count
    ]
    return sum(losses) / sum(counts)


def train_plainly(model, rows, optimizers, steps, max_grad_norm=1.0):
    """Full-batch steps. Gives (loss, gradient norm) for each."""
    history = []
    for _ in range(steps):
        model.zero_grad()
        loss = loss_per_target(model, rows)
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm).item()))
        for optimizer in optimizers:
            optimizer.step()
    return history


def decay_groups(parameters, weight_decay):
    parameters = list(parameters)
    return [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
