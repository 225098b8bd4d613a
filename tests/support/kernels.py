"""A GPU's variable-length attention operators for a CPU, as they are documented, behind torch's own schemas."""

import itertools
import math
from contextlib import contextmanager
from unittest import mock

import torch

from plimsoll.model.network import KernelSet
from plimsoll.model.ops import varlen


def _scores(query, key, boundaries, scale, behind=-1, cap=None):
    """[heads, tokens, tokens], with one mask over all tokens."""
    token = torch.arange(len(query))
    sample, distance = torch.bucketize(token, boundaries, right=True), token[:, None] - token
    visible = (sample[:, None] == sample) & (distance >= 0) & ((distance <= behind) | (behind < 0))
    scores = scale * _by_head(query, query) @ _by_head(key, query).mT
    return (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~visible, -math.inf)


def _by_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1).transpose(0, 1)


def plain_attention(query, key, value, boundaries, scale, behind=-1, cap=None, sinks=None):
    """On [tokens, heads, width]."""
    scores = _scores(query, key, boundaries, scale, behind, cap)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : len(key)]
    return (weights @ _by_head(value, query)).transpose(0, 1).to(value.dtype).contiguous()


def _gradients(upstream, q, k, v, output, log_sum_exp, boundaries, scale, behind=-1):
    """As the kernels do it, which take the output and the log-sum-exp on trust."""
    weights = (_scores(q, k, boundaries, scale, behind) - log_sum_exp[..., None]).exp()
    upstream, queries, keys, values, output = (_by_head(each, q) for each in (upstream, q, k, v, output))
    of_scores = scale * weights * (upstream @ values.mT - (upstream * output).sum(dim=-1, keepdim=True))
    gradients = of_scores @ keys, of_scores.mT @ queries, weights.mT @ upstream
    return tuple(
        gradient.unflatten(0, (like.shape[1], -1)).sum(dim=1).transpose(0, 1).to(like.dtype).contiguous()
        for gradient, like in zip(gradients, (q, k, v), strict=True)
    )


def _check_lengths(of_queries, of_keys, longest_query, longest_key):
    assert of_queries.dtype == torch.int32 and torch.equal(of_queries, of_keys)
    assert longest_query == longest_key == max(b - a for a, b in itertools.pairwise(of_queries.tolist()))


def _flash_options(lengths, is_causal, scale, window_size_left, window_size_right):
    _check_lengths(*lengths)
    assert window_size_right == 0 and is_causal == (window_size_left == -1)
    return lengths[0], scale, window_size_left


def _flash_forward(q, k, v, *arguments, **options):
    *lengths, dropout, is_causal, debug = arguments
    assert not (dropout or debug) and q.dtype != torch.float32 and q.shape[-1] == v.shape[-1] <= 256
    options = _flash_options(lengths, is_causal, **options)
    log_sum_exp = _scores(q, k, *options).logsumexp(dim=-1)
    return plain_attention(q, k, v, *options), log_sum_exp, *(torch.empty(0) for _ in range(3))


def _flash_backward(upstream, q, k, v, output, log_sum_exp, *arguments, **options):
    *lengths, dropout, is_causal, _, _ = arguments
    assert not dropout and log_sum_exp.shape == (q.shape[1], len(q)) and output.shape == q.shape
    assert log_sum_exp.is_contiguous() and log_sum_exp.dtype == torch.float32
    return _gradients(upstream, q, k, v, output, log_sum_exp, *_flash_options(lengths, is_causal, **options))


def _log_sum_exp_shape(q, k, v, bias, lengths, dropout, mask_type):
    _check_lengths(*lengths)
    assert len(q) == 1 and k.shape == q.shape and v.shape[:3] == q.shape[:3]
    assert q.shape[-1] % 8 == v.shape[-1] % 8 == 0 and (bias, dropout, mask_type) == (None, 0, 1)
    return len(lengths[0]) - 1, q.shape[2], math.ceil(lengths[2] / 32) * 32


def _efficient_forward(q, k, v, bias, *arguments, scale):
    """It pads a sample's log-sum-exp with infinity to a multiple of 32, and does not write the rest."""
    *lengths, dropout, mask_type, with_log_sum_exp = arguments
    assert with_log_sum_exp
    log_sum_exp = torch.full(_log_sum_exp_shape(q, k, v, bias, lengths, dropout, mask_type), math.nan)
    sizes, flat = lengths[0].diff().tolist(), _scores(q[0], k[0], lengths[0], scale).logsumexp(dim=-1)
    for padded, size, own in zip(log_sum_exp, sizes, flat.split(sizes, dim=1), strict=True):
        padded[:, :size], padded[:, size : size + -size % 32] = own, math.inf
    output = plain_attention(q[0], k[0], v[0], lengths[0], scale)[None]
    return output, log_sum_exp, torch.empty(()), torch.empty(()), lengths[2], 0


def _efficient_backward(upstream, q, k, v, bias, output, *arguments, scale):
    *lengths, log_sum_exp, dropout, _, _, mask_type, _ = arguments
    assert log_sum_exp.shape == _log_sum_exp_shape(q, k, v, bias, lengths, dropout, mask_type)
    samples = list(zip(log_sum_exp, lengths[0].diff().tolist(), strict=True))
    assert output.shape == v.shape and all(each[:, size : size + -size % 32].isposinf().all() for each, size in samples)
    flat = torch.cat([each[:, :size] for each, size in samples], dim=1)
    gradients = _gradients(upstream[0], q[0], k[0], v[0], output[0], flat, lengths[0], scale)
    return *(each[None] for each in gradients), torch.empty(0)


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
