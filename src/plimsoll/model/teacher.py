"""The frozen model that a run distils. Each rank holds it whole, beside its engine, which never sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import pairwise

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plimsoll.data.sampling.batches import Batch, Cost, CutRules
from plimsoll.memory.execution import Recomputation
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.network import Kernel, KernelSet, Network
from plimsoll.model.ops.layers import HeadPass, transformed
from plimsoll.model.quantization.four_bit import FourBit, unmap

_MATMULS_OF_A_STEP = 3


class Teacher:
    """It computes in the precision of its weights, with no autocast, and so in the same way under every engine."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self.network, self.dtype = Network(model.requires_grad_(False), _outputs).eval(), dtype
        self._takes_samples_singly = False

    @property
    def goes_flat(self) -> bool:
        return Kernel.FLAT_ATTENTION in self.network.kernels

    def fastest_kernels(self, device: torch.device, eager: bool) -> KernelSet:
        return KernelSet.fastest(self.network.model, device, self.dtype, accumulates=False, compiled=False, eager=eager)

    @torch.no_grad()
    def outputs(self, batch: Batch) -> Tensor:
        """A row for each target, to give to `logits`: its last hidden state, or without a fused head its logits."""
        is_flat = len(batch.input_ids) < len(batch.host_boundaries) - 1
        with torch.autocast(batch.input_ids.device.type, enabled=False):
            if self._takes_samples_singly or (is_flat and not self.goes_flat):
                return torch.cat([self.network.forward(each) for each in _samples_of(batch)])
            outputs: Tensor = self.network.forward(batch)
        return outputs

    def logits(self, outputs: Tensor, chunk: int) -> Iterator[Tensor]:
        """In fp32, a chunk of targets at a time. Each may be overwritten by the next."""
        if (head := self.network.head_in_use) is None:
            yield from (each.float() for each in outputs.split(chunk))
            return
        for _, projection in HeadPass(head, outputs, self.dtype).chunks(len(outputs), chunk):
            yield transformed(projection.float(), head.bias, head.transform)[0]

    @contextmanager
    def taking_samples_singly(self) -> Iterator[None]:
        """Meanwhile it gives a sample the same bits in any micro-batch."""
        self._takes_samples_singly = True
        try:
            yield
        finally:
            self._takes_samples_singly = False


def _outputs(network: Network, batch: Batch, _factor: float | None) -> Tensor:
    return network.target_logits(batch) if network.head_in_use is None else network.target_states(batch)


class Student(Network):
    """A `Teacher` is no module, so an engine neither wraps, shards nor saves this one's."""

    teacher: Teacher

    def learn_from(self, teacher: Teacher) -> None:
        self.teacher, self.cut_rules = teacher, _rules_for_both(self.cut_rules, teacher.network.cut_rules)

    def configure(self, recomputation: Recomputation, loss_chunk: int) -> None:
        """Of the measures that save memory, only tiles mean something to a forward alone."""
        super().configure(recomputation, loss_chunk)
        self.teacher.network.configure(Recomputation(tile_tokens=recomputation.tile_tokens), loss_chunk)


def teacher_of(network: Network) -> Teacher | None:
    return network.teacher if isinstance(network, Student) else None


def goes_flat(network: Network) -> bool:
    """Whether a micro-batch's samples may lie end to end, for this model and for its teacher."""
    teacher = teacher_of(network)
    return Kernel.FLAT_ATTENTION in network.kernels and (teacher is None or teacher.goes_flat)


@dataclass(frozen=True)
class TeacherBlueprint:
    model: Blueprint
    rounded: FourBit | None
    """What is asked for. One that is stored quantized stays as it is."""

    @property
    def n_in_4bit(self) -> int:
        return self.model.n_in_4bit(self.rounded)

    def build(self, dtype: torch.dtype, attention: str | None, device: torch.device) -> Teacher:
        model = self.model.as_stored().build_frozen(dtype, attention, device, self.rounded)
        # What stays mapped from a file is not yet resident, so the probe would miss it.
        unmap(model)
        return Teacher(model, dtype)


def cost_of(student: Blueprint, teacher: TeacherBlueprint | None) -> Cost:
    """With the teacher's forward."""
    if teacher is None:
        return student.cost
    pairs = zip(astuple(student.cost), astuple(teacher.model.cost), strict=True)
    return Cost(*(own + taught // _MATMULS_OF_A_STEP for own, taught in pairs))


def readable_ids(student: Blueprint, teacher: TeacherBlueprint | None) -> int:
    """How many ids have an embedding in each of a run's models."""
    return min(student.embedding_rows, (teacher.model if teacher else student).embedding_rows)


def _rules_for_both(first: CutRules, second: CutRules) -> CutRules:
    lengths = {each.unscaled for each in (first, second) if each.unscaled is not None}
    scales_by_length = first.scales_by_length or second.scales_by_length or len(lengths) > 1
    return CutRules(max(first.chunk, second.chunk), min(lengths, default=None), scales_by_length)


def _samples_of(batch: Batch) -> Iterator[Batch]:
    """Each with its padding, if it has any. This waits for the device, and only the checks before step 1 need it."""
    for start, end in pairwise(batch.host_boundaries.tolist()):
        is_own = (batch.target_positions >= start) & (batch.target_positions < end)
        boundaries = torch.tensor([0, end - start], dtype=batch.host_boundaries.dtype)
        yield Batch(
            input_ids=batch.input_ids.view(1, -1)[:, start:end],
            position_ids=batch.position_ids.view(1, -1)[:, start:end],
            attention_mask=batch.attention_mask.view(1, -1)[:, start:end],
            target_positions=batch.target_positions[is_own] - start,
            target_ids=batch.target_ids[is_own],
            boundaries=boundaries.to(batch.boundaries.device),
            host_boundaries=boundaries,
        )
