"""4-bit weights decoded by hand, since bitsandbytes' own decoder is wrong for some widths on some CPUs."""

import torch
from bitsandbytes.functional import quantize_4bit


def by_hand(packed, state):
    count, scales = state.shape.numel(), state.absmax
    if state.nested:
        scales = _scaled(state.state2.code[scales.long()], state.state2.absmax, state.state2.blocksize) + state.offset
    codes = torch.stack([packed.data >> 4, packed.data & 15], dim=-1).flatten()[:count]
    return _scaled(state.code[codes.long()], scales, state.blocksize).view(state.shape).to(state.dtype)


def _scaled(values, scales, block):
    return values * scales.repeat_interleave(block)[: len(values)]


def in_nf4(weight):
    """As --load-in-4bit rounds it."""
    return by_hand(*quantize_4bit(weight.contiguous(), compress_statistics=True, quant_type="nf4"))
