"""A GPU's variable-length attention operators for a CPU, as they are documented, behind torch's own schemas."""

import itertools
import math
from contextlib import contextmanager
from unittest import mock

import torch

from plimsoll.memory.torch_private import autograd_inside_an_operator
from plimsoll.model.network import KernelSet
from plimsoll.model.ops import varlen


def plain_attention(query, key, value, boundaries, scale, behind=-1):
    """On [tokens, heads, width], with one mask over all tokens."""
    token = torch.arange(len(query))
    sample, distance = torch.bucketize(token, boundaries, right=True), token[:, None] - token
    visible = (sample[:, None] == sample) & (distance >= 0) & ((distance <= behind) | (behind < 0))
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query.float(), key.float()).mul(scale).masked_fill(~visible, -math.inf)
    return torch.einsum("hqk,khw->qhw", scores.softmax(dim=-1), value.float()).to(value.dtype).contiguous()


def _gradients(upstream, tensors, *options):
    with autograd_inside_an_operator():
        tensors = [each.detach().requires_grad_() for each in tensors]
        return torch.autograd.grad(plain_attention(*tensors, *options), tensors, upstream)


def _check_lengths(of_queries, of_keys, longest_query, longest_key):
    assert of_queries.dtype == torch.int32 and torch.equal(of_queries, of_keys)
    assert longest_query == longest_key == max(b - a for a, b in itertools.pairwise(of_queries.tolist()))


def _flash_options(lengths, is_causal, scale, window_size_left, window_size_right):
    _check_lengths(*lengths)
    assert window_size_right == 0 and is_causal == (window_size_left == -1)
    return lengths[0], scale, window_size_left


def _flash_forward(q, k, v, *arguments, **options):
    *lengths, dropout, is_causal, debug = arguments
    assert not (dropout or debug) and q.dtype != torch.float32
    output = plain_attention(q, k, v, *_flash_options(lengths, is_causal, **options))
    return output, torch.zeros(q.shape[1], len(q)), *(torch.empty(0) for _ in range(3))


def _flash_backward(upstream, q, k, v, output, log_sum_exp, *arguments, **options):
    *lengths, dropout, is_causal, _, _ = arguments
    assert not dropout and log_sum_exp.shape == (q.shape[1], len(q)) and output.shape == q.shape
    return _gradients(upstream, (q, k, v), *_flash_options(lengths, is_causal, **options))


def _log_sum_exp_shape(q, k, bias, lengths, dropout, mask_type):
    _check_lengths(*lengths)
    assert len(q) == 1 and k.shape == q.shape and (bias, dropout, mask_type) == (None, 0, 1)
    return len(lengths[0]) - 1, q.shape[2], math.ceil(lengths[2] / 32) * 32


def _efficient_forward(q, k, v, bias, *arguments, scale):
    *lengths, dropout, mask_type, with_log_sum_exp = arguments
    assert with_log_sum_exp
    log_sum_exp = torch.zeros(_log_sum_exp_shape(q, k, bias, lengths, dropout, mask_type))
    output = plain_attention(q[0], k[0], v[0], lengths[0], scale)[None]
    return output, log_sum_exp, torch.empty(()), torch.empty(()), lengths[2], 0


def _efficient_backward(upstream, q, k, v, bias, output, *arguments, scale):
    *lengths, log_sum_exp, dropout, _, _, mask_type, _ = arguments
    assert log_sum_exp.shape == _log_sum_exp_shape(q, k, bias, lengths, dropout, mask_type) and output.shape == q.shape
    return *(each[None] for each in _gradients(upstream[0], (q[0], k[0], v[0]), lengths[0], scale)), torch.empty(0)


def choosing_as_for_a_gpu():
    fastest = KernelSet.fastest
    return mock.patch.object(KernelSet, "fastest", lambda model, _, *rest: fastest(model, torch.device("cuda"), *rest))


@contextmanager
def as_on_a_gpu(generation):
    """Gives a list of the operators that are called, each with the number of heads of its keys."""
    calls = []

    def noting(name, kernel):
        def noted(*arguments, **options):
            calls.append((name, arguments[2].shape[-2]))
            return kernel(*arguments, **options)

        return noted

    kernels = {"flash": (_flash_forward, _flash_backward), "efficient": (_efficient_forward, _efficient_backward)}
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kind, both in kernels.items():
            for direction, kernel in zip(("forward", "backward"), both, strict=True):
                library.impl(f"_{kind}_attention_{direction}", noting(f"{kind} {direction}", kernel), "CPU")
        with mock.patch.object(varlen, "_generation", lambda _: generation):
            yield calls
