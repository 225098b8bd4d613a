"""A few rows that train, in a table that is frozen.

It computes what peft's `trainable_token_indices` does, and is exported as that. peft's layer copies the whole table in
each forward and makes a gradient as large, and its head is no plain linear layer, which the fused loss needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TOKEN_ROWS = "token_rows"


def add_token_rows(table: Any, ids: Sequence[int], rows: nn.Parameter) -> None:
    """`rows` stand in for those of these tokens."""
    table.register_parameter(TOKEN_ROWS, rows)
    # A model that has no weights yet may have real buffers.
    device = None if rows.is_meta else rows.device
    table.register_buffer("token_ids", torch.tensor(ids, device=device), persistent=False)
    if isinstance(table, nn.Embedding):
        places = torch.full((table.num_embeddings,), -1, device=device)
        places[list(ids)] = torch.arange(len(ids), device=device)
        table.register_buffer("token_places", places, persistent=False)
        table.register_forward_hook(_embed, prepend=True)
    else:
        table.register_forward_hook(_project, prepend=True)


def _embed(table: Any, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
    places = table.token_places[inputs[0]]
    rows = functional.embedding(places.clamp(min=0), table.token_rows).to(embedded.dtype)
    scale = torch.as_tensor(getattr(table, "embed_scale", 1), dtype=embedded.dtype)
    return torch.where(places[..., None] >= 0, rows * scale, embedded)


def _project(head: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    bias = None if head.bias is None else head.bias[head.token_ids]
    own = functional.linear(inputs[0], head.token_rows.to(inputs[0].dtype), bias)
    return logits.index_copy_(-1, head.token_ids, own.to(logits.dtype))
