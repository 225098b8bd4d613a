"""Attention by plain matmuls, for what no fused kernel computes, in memory that is linear in a sample's length.

A block of the flat batch's queries meets only the keys that it can see. No scores are kept: backward computes them
again, as FlashAttention does.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from plimsoll.model.alibi import alibi_bias
from plimsoll.model.ops.varlen import QkvGradients

_QUERIES = 256
# A GPU pays for every launch. A CPU pays for the scores that are masked, so there a block may end with a sample.
_FEWEST_QUERIES = {"cpu": 32}
# A GPU's matmuls are fastest on sizes that are multiples of this.
_ALIGNMENT = 8


@dataclass(frozen=True)
class _Block:
    """Its matrices are [heads of the keys, rows, columns]. The heads that share a key lie in the rows, one by one."""

    queries: slice
    keys: slice
    hidden: Tensor
    """[queries, keys]"""
    key_heads: int

    def of_queries(self, flat: Tensor) -> Tensor:
        return flat[self.queries].transpose(0, 1).reshape(self.key_heads, -1, flat.shape[-1])

    def of_keys(self, flat: Tensor) -> Tensor:
        return flat[self.keys].transpose(0, 1)

    def by_head(self, matrices: Tensor) -> Tensor:
        """A view as [heads, queries, columns]."""
        return matrices.view(-1, len(self.hidden), matrices.shape[-1])


@dataclass(frozen=True)
class BlockwiseKernel:
    """It takes and gives what the kernels of varlen.py do. Its dropout is drawn again by backward."""

    boundaries: Tensor
    host_boundaries: list[int]
    scale: float
    window: int | None
    cap: float | None
    alibi: bool
    dropout: float

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        tokens, heads, _ = query.shape
        output = value.new_empty(tokens, heads, value.shape[-1])
        log_sum_exp = query.new_empty(heads, tokens, dtype=torch.float32)
        for block in self._blocks(key):
            attended, log_sum_exp[:, block.queries] = self._forward(block, query, key, value)
            output[block.queries] = attended.transpose(0, 1)
        return output, log_sum_exp

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum_exp: Tensor
    ) -> QkvGradients:
        of_query = torch.empty_like(query)
        of_key, of_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        for block in self._blocks(key):
            queries, keys, upstreams = block.of_queries(query), block.of_keys(key), block.of_queries(upstream)
            weights, slope = self._scores(block, queries, keys, with_slope=True)
            block.by_head(weights).sub_(log_sum_exp[:, block.queries, None]).exp_()
            kept = self._dropped(weights)
            block.of_keys(of_value).add_(_product(kept.mT, upstreams))
            mean = (upstreams.float() * block.of_queries(output)).sum(dim=-1, keepdim=True)
            of_scores = _product(upstreams, block.of_keys(value).mT).mul_(kept).addcmul_(weights, mean, value=-1)
            of_scores.mul_(slope)
            of_query[block.queries] = block.by_head(_product(of_scores, keys)).transpose(0, 1)
            block.of_keys(of_key).add_(_product(of_scores.mT, queries))
            # Or they would be held beside the next block's.
            del weights, slope, kept, of_scores
        return of_query, of_key.to(key.dtype), of_value.to(value.dtype)

    def _forward(self, block: _Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        scores, _ = self._scores(block, block.of_queries(query), block.of_keys(key))
        weights = scores.softmax(dim=-1)
        # Any one weight gives the sum away, and the largest does so most precisely.
        log_sum_exp = block.by_head(scores).amax(dim=-1) - block.by_head(weights).amax(dim=-1).log()
        del scores
        return block.by_head(_product(self._dropped(weights), block.of_keys(value))), log_sum_exp

    def _scores(
        self, block: _Block, queries: Tensor, keys: Tensor, with_slope: bool = False
    ) -> tuple[Tensor, Tensor | float]:
        """With their derivative by the products of queries and keys."""
        scores = _product(queries, keys.mT).mul_(self.scale / (self.cap or 1))
        slope: Tensor | float = self.scale
        if self.cap:
            scores.tanh_()
            slope = scores.square().sub_(1).mul_(-self.scale) if with_slope else slope
            scores.mul_(self.cap)
        by_head = block.by_head(scores)
        if self.alibi:
            by_head.add_(alibi_bias(len(by_head), by_head.shape[1], by_head.shape[2], scores.device))
        by_head.masked_fill_(block.hidden, -torch.inf)
        return scores, slope

    def _dropped(self, weights: Tensor) -> Tensor:
        return torch.dropout(weights, self.dropout, train=True) if self.dropout else weights

    def _blocks(self, key: Tensor) -> Iterator[_Block]:
        tokens, ends = len(key), self.host_boundaries
        behind = (self.window or tokens) - 1
        token = torch.arange(tokens, dtype=self.boundaries.dtype, device=key.device)
        earliest = self.boundaries[torch.bucketize(token, self.boundaries, right=True) - 1].maximum(token - behind)
        fewest, stop = _FEWEST_QUERIES.get(key.device.type, _QUERIES), 0
        while (start := stop) < tokens:
            stop = min(start + _QUERIES, ends[bisect_left(ends, min(start + fewest, tokens))])
            first = max(ends[bisect_right(ends, start) - 1], start - behind)
            queries, keys = slice(start, stop), slice(first - first % _ALIGNMENT, stop)
            hidden = (token[keys] > token[queries, None]) | (token[keys] < earliest[queries, None])
            yield _Block(queries, keys, hidden, key.shape[1])


def scratch_bytes(query: Tensor, key: Tensor, value: Tensor, reach: int, matrices: int) -> int:
    """What backward holds beside its results, if a query sees `reach` keys at most."""
    tokens, heads, _ = query.shape
    scores = heads * min(tokens, _QUERIES) * min(tokens, reach + _QUERIES)
    sums = 0 if key.dtype == torch.float32 else key.numel() + value.numel()
    return torch.float32.itemsize * (matrices * scores + sums)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In fp32, as a fused kernel has it: scores can overflow fp16, and bf16 is too coarse for an exponent."""
    if right.is_cuda and right.dtype != torch.float32:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())
