"""Whether some kernels give the teacher the logits that its own forward gives each sample alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plimsoll.data.sampling.batches import collate
from plimsoll.data.shards.corpus import Sample
from plimsoll.engine.base import Engine
from plimsoll.model.network import KernelSet
from plimsoll.model.teacher import Teacher
from plimsoll.training.overflow import teacher_not_finite, widen_teacher
from plimsoll.training.probe.comparison import ROUNDING, TIMES_THE_NOISE, compared_samples, jittering
from plimsoll.training.spec import RunSpec

_COLUMNS = 4096


class TeacherComparison:
    """All ranks make it together."""

    def __init__(self, spec: RunSpec, engine: Engine, teacher: Teacher, own: KernelSet) -> None:
        self._teacher, self._device, self._rounding = teacher, engine.ranks.device, ROUNDING[spec.precision]
        self._samples = compared_samples(spec, engine)[0]
        teacher.network.use(own)
        widen_teacher(spec, engine, teacher, self._samples)
        self._plain = self._run([[each] for each in self._samples])
        with jittering(teacher.network, self._rounding):
            self._jittered = self._run([[each] for each in self._samples])
        if not all(engine.ranks.together(lambda: all(each.isfinite().all() for each in self._plain))):
            raise teacher_not_finite(spec, engine)

    def difference(self, kernels: KernelSet) -> str | None:
        """Sample by sample, since a leak spares the first, which is the longest."""
        self._teacher.network.use(kernels)
        for actual, plain, jittered in zip(self._run([self._samples]), self._plain, self._jittered, strict=True):
            error, noise, size = (torch.dist(actual, plain), torch.dist(jittered, plain), plain.norm())
            if not error <= max(self._rounding.of_a_gradient * size, TIMES_THE_NOISE * noise):
                return f"a sample's logits were {error / size:.0%} off the teacher's own"
        return None

    def _run(self, pieces: Sequence[Sequence[Sample]]) -> Sequence[Tensor]:
        """Some of each sample's logits."""
        teacher, chunks = self._teacher, list[Tensor]()
        for piece in pieces:
            outputs = teacher.outputs(collate(piece, "flat").to(self._device))
            chunks += map(_centred, teacher.logits(outputs, teacher.network.loss_chunk))
        return torch.split(torch.cat(chunks), [len(each) - 1 for each in self._samples])


def _centred(logits: Tensor) -> Tensor:
    """What all of a target's logits share would hide an error. An infinite one may rule a token out."""
    some = logits[:, :: 1 + logits.shape[1] // _COLUMNS]
    some = some.masked_fill(some.isneginf(), 0)
    return (some - some.mean(dim=1, keepdim=True)).cpu()
