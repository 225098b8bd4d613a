"""Whether some kernels give the loss and the gradients that the model's own forward gives, on two micro-batches."""

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from plimsoll.config.settings import Batching
from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.data.shards.corpus import Sample
from plimsoll.engine.base import Engine, Rehearsal
from plimsoll.memory.execution import Recomputation
from plimsoll.memory.meter import is_oom
from plimsoll.model.network import Kernel, KernelSet, Network
from plimsoll.model.ops.recompute import recomputable_blocks
from plimsoll.model.teacher import readable_ids
from plimsoll.training.overflow import not_finite, widen_at_start
from plimsoll.training.probe.routes import following_routes, noting_routes
from plimsoll.training.spec import RunSpec

# The samples of the two micro-batches. On a GPU, one is longer than a tile of its attention kernels.
_LENGTHS = {"cpu": ((16, 15, 7), (5,)), "cuda": ((150, 33, 7), (20,))}
# A GPU's compiler tunes its kernels for the first size that it sees, so the first batch is repeated up to this.
_TUNING_TOKENS = {"cpu": 0, "cuda": 4096}
_FP16_SCALES = (2.0**10, 1.0, 2.0**-10)
# A kernel may come nearer to an overflow than the model's own forward does, so that is tried at a higher scale.
_OVERFLOW_MARGIN = 4
TIMES_THE_NOISE = 4


@dataclass(frozen=True)
class Rounding:
    """What it may do to a well-behaved model. All three are relative."""

    of_an_activation: float
    of_the_loss: float
    of_a_gradient: float


ROUNDING = {
    "fp32": Rounding(0.0, 1e-4, 1e-2),
    "fp16": Rounding(2**-10, 1e-2, 0.1),
    "bf16": Rounding(2**-7, 3e-2, 0.3),
    "fp8": Rounding(2**-3, 5e-2, 0.5),
}


@dataclass(frozen=True)
class _Case:
    samples: list[Sample]
    repeats: int
    recomputation: Recomputation


@dataclass(frozen=True)
class _Reference:
    loss_scale: float
    plain: Rehearsal
    jittered: Rehearsal
    """With the embeddings moved by one rounding. Some models amplify that until a gradient is mostly noise."""


class Comparison:
    """All ranks make it, and call it, together."""

    def __init__(self, spec: RunSpec, engine: Engine, own: KernelSet) -> None:
        self._spec, self._engine, device = spec, engine, engine.ranks.device.type
        blueprint, longest = spec.blueprint, spec.data.longest_trained
        self._rounding = ROUNDING["fp8" if spec.settings.precision == "fp8" else spec.precision]
        first, second = compared_samples(spec, engine)
        # No more tokens than the longest sample, and with every block recomputed, so that it fits.
        repeats = max(1, min(longest, _TUNING_TOKENS[device]) // sum(map(len, first)))
        whole_blocks = Recomputation(blocks=len(recomputable_blocks(blueprint.skeleton)))
        self._cases = [_Case(first, repeats, whole_blocks), _Case(second, 1, Recomputation())]
        self._has_dropout = False
        self._own = own
        self._engine.use(own)
        widen_at_start(spec, engine, [*first, *second])
        try:
            self._references = [self._reference(case) for case in self._cases]
        except RuntimeError as error:
            # Code that runs only in training may mix a part in fp32 with another's weights in fp16.
            if is_oom(error) or not engine.network.fp32_parts.names:
                raise
            raise not_finite(spec, engine) from error

    def difference(self, kernels: KernelSet) -> str | None:
        """All is run before any is judged, because under ZeRO-3 a rank that stopped early would hang the others."""
        self._engine.use(kernels)
        references = self._references
        with noting_routes(self._engine.network) as routes:
            results = [self._run(case, each.loss_scale) for case, each in zip(self._cases, references, strict=True)]
        if self._has_dropout:
            self._run(self._cases[-1], 1.0, with_dropout=True)
        if routes:
            self._engine.use(self._own)
            with following_routes(self._engine.network, routes):
                references = [self._reference(case) for case in self._cases]
        pairs = zip(results, references, strict=True)
        return next((each for pair in pairs for each in _differences(*pair, self._rounding)), None)

    def _reference(self, case: _Case) -> _Reference:
        for scale in _FP16_SCALES if self._spec.precision == "fp16" else (1.0,):
            before = _generator_state(self._engine.ranks.device)
            plain = self._run(case, scale * _OVERFLOW_MARGIN, each_alone=True)
            if not torch.equal(before, _generator_state(self._engine.ranks.device)) and not self._has_dropout:
                # Two kernels draw different masks, so they are compared without any.
                self._has_dropout = True
                return self._reference(case)
            is_finite = math.isfinite(plain.loss) and all(each.isfinite().all() for each in plain.gradients.values())
            if not all(self._engine.ranks.together(partial(bool, is_finite))):
                continue
            if not self._rounding.of_an_activation:
                return _Reference(scale, plain, plain)
            with jittering(self._engine.network, self._rounding):
                return _Reference(scale, plain, self._run(case, scale, each_alone=True))
        raise not_finite(self._spec, self._engine)

    def _run(self, case: _Case, scale: float, each_alone: bool = False, with_dropout: bool = False) -> Rehearsal:
        """For each target, and unscaled."""
        network = self._engine.network
        # A run that needs tiles may have no room for the repeats. It then goes without compiling, as it would anyway.
        repeats = case.repeats if network.kernels.compiled else 1
        pieces = [[sample] for sample in case.samples] if each_alone else [case.samples * repeats]
        targets = sum(len(sample) - 1 for piece in pieces for sample in piece)
        batching: Batching = "flat" if Kernel.FLAT_ATTENTION in network.kernels else "pad"
        network.configure(case.recomputation, network.loss_chunk)
        network.train(with_dropout or not self._has_dropout)
        try:
            batches = [collate(piece, batching).to(self._engine.ranks.device) for piece in pieces]
            result = self._engine.rehearse(batches, scale / targets)
        finally:
            network.train()
        gradients = {name: each.cpu() / scale for name, each in result.gradients.items() if each.numel()}
        return Rehearsal(result.loss / targets, gradients, result.grad_norm / scale)


def compared_samples(spec: RunSpec, engine: Engine) -> list[list[Sample]]:
    """Those of each micro-batch."""
    longest, ids = spec.data.longest_trained, readable_ids(spec.blueprint, spec.teacher)
    # Samples that are scaled differently never share a micro-batch.
    most = max(2, min(longest, engine.network.cut_rules.unscaled or longest))
    batches = _LENGTHS[engine.ranks.device.type]
    return [synthetic_samples([min(length, most) for length in lengths], ids) for lengths in batches]


@contextmanager
def jittering(network: Network, rounding: Rounding) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)

    def jitter(_layer: object, _inputs: object, embedded: Tensor) -> Tensor:
        signs = 2 * torch.randint(2, embedded.shape, generator=generator) - 1
        return embedded * (1 + rounding.of_an_activation * signs).to(embedded)

    with network.model.get_input_embeddings().register_forward_hook(jitter):
        yield


def _differences(actual: Rehearsal, reference: _Reference, rounding: Rounding) -> Iterator[str]:
    plain, jittered = reference.plain, reference.jittered

    def agrees(error: float, noise: float, allowed: float) -> bool:
        return abs(error) <= max(allowed, TIMES_THE_NOISE * abs(noise))

    if not agrees(actual.loss - plain.loss, jittered.loss - plain.loss, rounding.of_the_loss * plain.loss):
        yield f"it gave a loss of {actual.loss:.6g} where the model gives {plain.loss:.6g}"
    sizes = {name: _size(gradient) for name, gradient in plain.gradients.items()}
    noises = {name: _size(gradient - jittered.gradients.get(name, 0)) for name, gradient in plain.gradients.items()}
    # The norm of a noisy gradient can come out the same by chance, so its noise is taken from the samples.
    noise = plain.grad_norm * math.hypot(*noises.values()) / (math.hypot(*sizes.values()) or 1)
    if not agrees(actual.grad_norm - plain.grad_norm, noise, rounding.of_a_gradient * plain.grad_norm):
        yield f"it gave a gradient norm of {actual.grad_norm:.6g} where the model gives {plain.grad_norm:.6g}"
    # A gradient that is zero but for rounding, as that of the keys' bias is, is judged by the others' size.
    floor = statistics.median(sizes.values())
    for name, gradient in plain.gradients.items():
        error = _size(gradient - actual.gradients.get(name, 0))
        if not agrees(error, noises[name], rounding.of_a_gradient * max(sizes[name], floor)):
            yield f"the gradient of {name} was {error / (sizes[name] or math.nan):.0%} off the model's own"


def _size(gradient: Tensor) -> float:
    return gradient.square().mean().sqrt().item()


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
