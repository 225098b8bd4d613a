"""What is known of each engine and optimizer without loading torch. Other packages ask here, and test no name."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec

from plimsoll.config.settings import PLAIN_ENGINE, EngineName, Precision, Settings
from plimsoll.config.units import FP32_BYTES, HALF_BYTES
from plimsoll.errors import InputError, missing_extra
from plimsoll.memory.execution import Placement
from plimsoll.memory.machine import Machine

UPDATED_AT_ONCE = 1 << 23
"""The elements in a piece, where an update goes piece by piece."""
PIECES_ON_DEVICE = 3
"""Of an offloaded optimizer: one arrives, one is updated, and one leaves."""


@dataclass(frozen=True)
class OptimizerSpec:
    state_bytes: int
    """For each parameter. It is for estimates: the probe measures the real state."""
    takes_flat_slices: bool = False
    """Its update is the same on a flattened slice of fp32 masters, which is all that ZeRO gives it."""
    takes_shards: bool = False
    """It can step on the rows of each parameter that FSDP gives a rank."""
    has_masters: bool = True
    """If not, it updates 16-bit weights."""


OPTIMIZERS = {
    "adamw": OptimizerSpec(8, takes_flat_slices=True, takes_shards=True),
    "sgd": OptimizerSpec(4, takes_flat_slices=True, takes_shards=True),
    "muon": OptimizerSpec(4, takes_shards=True),
    "adamw_bf16": OptimizerSpec(4, takes_shards=True, has_masters=False),
    "adamw_8bit": OptimizerSpec(2),
    "adafactor": OptimizerSpec(0),
}


def width(precision: Precision) -> int:
    return FP32_BYTES if precision == "fp32" else HALF_BYTES


@dataclass(frozen=True)
class ModelSize:
    """All that an engine's memory depends on, of a model and its optimizer. Counts are of elements."""

    n_params: int
    n_trained: int
    largest: int
    """Of any tensor."""
    largest_trained: int
    largest_block: int = 0
    outside_blocks: int = 0
    n_linear: int = 0
    """In the linear maps that train, which the tables and the routers are not."""
    largest_linear: int = 0
    n_frozen: int = 0
    """Those that are stored with the ones that train, as a LoRA's base is not."""
    frozen_bytes: int = 0
    """In the run's precision, or in 4 bits."""
    optimizer: OptimizerSpec = OPTIMIZERS["adamw"]
    optimizer_bytes: int = 0
    optimizer_scratch: int = 0
    is_loaded: bool = False
    """This launch reads pretrained weights. A new model, or one from a checkpoint, is filled in a tensor at a time."""
    stored_in: Precision | None = None
    """Of those weights. Loaded in that same precision, they stay mapped from their files and cost nothing."""
    is_packed: bool = False
    """They are in MXFP4 or FP8, and are decoded as they load."""
    teacher_bytes: int = 0
    """Of the model that it is distilled from."""

    @property
    def is_adapted(self) -> bool:
        return self.n_trained + self.n_frozen < self.n_params

    def converted_bytes(self, precision: Precision) -> int:
        """What it takes of host memory to load the whole model there."""
        is_mapped = self.stored_in == precision and not self.is_packed
        return width(precision) * self.n_params if self.is_loaded and not is_mapped else 0


@dataclass(frozen=True)
class ModelState:
    """One rank's bytes, whatever the batch. The first three, and the teacher, are on the device for the whole run."""

    weights: int
    gradients: int
    optimizer_state: int
    gathered: int = 0
    """Whole weights and gradients of the layers at work, beside the activations."""
    scratch: int = 0
    """What the reduction and the update need for a moment."""
    offloaded: int = 0
    """In host memory."""
    loading: int = 0
    """In host memory, until the model is on the device."""
    teacher: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer_state + self.teacher

    @property
    def peak(self) -> int:
        return self.total + max(self.gathered, self.scratch)


@dataclass(frozen=True)
class EngineSpec(ABC):
    name: EngineName
    implementation: str
    """Its `Engine`, for `pkgutil.resolve_name`."""
    packages: tuple[str, ...] = ()
    extra: str | None = None
    """The one that installs `packages`."""
    shards_optimizer: bool = False
    """The fp32 masters and the optimizer's state are spread over the ranks. The model then computes with weights in
    the run's precision. Otherwise it has the masters themselves, and runs under autocast."""
    shards_gradients: bool = False
    shards_weights: bool = False
    recovers_in_place: bool = True
    """A rank's micro-batches are its own business, so it can drop them after an OOM and start over. Otherwise every
    rank must run the same number of them, and an OOM restarts the workers."""
    can_compile: bool = True
    counts_all_gradients: bool = True
    """Otherwise those that autograd makes for a moment are left to the estimate of the activations."""
    loads_piecewise: bool = False
    """It takes a model whose parameters are on the meta device, and is then given each of them in turn."""

    @property
    def zero_stage(self) -> int:
        return self.shards_optimizer + self.shards_gradients + self.shards_weights

    def memory(self, model: ModelSize, placement: Placement, machine: Machine) -> ModelState:
        """No engine shards a teacher."""
        return replace(self._memory(model, placement, machine), teacher=model.teacher_bytes)

    @abstractmethod
    def _memory(self, model: ModelSize, placement: Placement, machine: Machine) -> ModelState: ...

    def frozen_originals(self, model: ModelSize, machine: Machine) -> int:
        """One rank's bytes in host memory, at most, of the exact copy of what --freeze names and 16 bits round."""
        has_fp32 = machine.precision == "fp32" or (model.optimizer.has_masters and not self.shards_optimizer)
        is_exact = has_fp32 or model.stored_in == machine.precision
        return 0 if is_exact else FP32_BYTES * model.n_frozen // machine.world_size

    def takes(self, optimizer: OptimizerSpec) -> bool:
        return True

    def shards(self, placement: Placement, machine: Machine) -> int:
        """The ranks over which it spreads what it shards."""
        return machine.world_size

    def check(self, settings: Settings, is_quantized: bool = False) -> None:
        """Refuse what cannot work with it, before any model loads."""
        if not self.takes(OPTIMIZERS[settings.optim]):
            others = " or ".join(name for name, optimizer in OPTIMIZERS.items() if self.takes(optimizer))
            raise InputError(
                f"--optim {settings.optim} cannot step on the shards that --engine {self.name} would hand it.",
                f"Drop --engine, or use --optim {others}.",
            )
        if self.shards_optimizer and (settings.load_in_4bit or is_quantized):
            raise InputError(f"--engine {self.name} cannot cast or shard 4-bit weights.", "Drop --engine.")
        if settings.halve_on_oom and not self.recovers_in_place:
            raise InputError(
                f"--halve-on-oom retries a step without a restart, which --engine {self.name} cannot.",
                "Drop --engine, or --halve-on-oom.",
            )
        if settings.torch_compile is True and not self.can_compile:
            raise InputError(
                f"--torch-compile cannot trace the hooks with which --engine {self.name} gathers its weights.",
                "Use --engine fsdp, or drop --torch-compile.",
            )
        for package in () if settings.dry_run else self.packages:
            if find_spec(package) is None:
                raise missing_extra(f"--engine {self.name}", package, str(self.extra))


class _DdpSpec(EngineSpec):
    def _memory(self, model: ModelSize, placement: Placement, machine: Machine) -> ModelState:
        """Offloading takes the linear maps' masters too. A model goes straight to the device, so loading is free."""
        masters = FP32_BYTES * model.n_trained * model.optimizer.has_masters
        # In half precision it computes with resident 16-bit copies.
        copies = 0 if machine.precision == "fp32" else HALF_BYTES * model.n_trained
        moves_masters = bool(placement.offload and masters and copies) and not model.is_adapted
        moved, offloaded = FP32_BYTES * model.n_linear * moves_masters, model.optimizer_bytes * placement.offload
        # Beside masters, what --freeze names stays in fp32 too.
        frozen = model.frozen_bytes + (FP32_BYTES - width(machine.precision)) * model.n_frozen * bool(masters)
        return ModelState(
            weights=frozen + masters - moved + copies,
            gradients=(FP32_BYTES if placement.accumulates else HALF_BYTES) * model.n_trained,
            optimizer_state=model.optimizer_bytes - offloaded,
            scratch=self._streaming(model, moves_masters) if placement.offload else model.optimizer_scratch,
            offloaded=offloaded + moved,
        )

    def _streaming(self, model: ModelSize, with_masters: bool) -> int:
        """The pieces that are on the device together, and the update of one."""
        optimizer, piece = model.optimizer, min(UPDATED_AT_ONCE, model.largest_trained)
        each, linear = optimizer.state_bytes + FP32_BYTES * with_masters, model.largest_linear
        if optimizer.takes_flat_slices or not optimizer.has_masters:
            together = max(optimizer.state_bytes * _in_flight(model.largest_trained), each * _in_flight(linear))
            # The one without masters goes piece by piece in any case.
            share = piece / model.largest_trained if optimizer.has_masters else 1
            return together + round(share * model.optimizer_scratch)
        # The others take whole matrices, and those that keep a state for each element leave the tables to AdamW.
        of_tables = OPTIMIZERS["adamw"].state_bytes * _in_flight(model.largest_trained) * bool(optimizer.state_bytes)
        return max(of_tables, PIECES_ON_DEVICE * each * linear + model.optimizer_scratch)


def _in_flight(size: int) -> int:
    """The elements that are on the device together, of tensors of this size. The last piece of each may be short."""
    whole = PIECES_ON_DEVICE * min(size, UPDATED_AT_ONCE)
    return whole if size <= UPDATED_AT_ONCE else min(whole, size + UPDATED_AT_ONCE)


class _ZeroSpec(EngineSpec):
    def takes(self, optimizer: OptimizerSpec) -> bool:
        return optimizer.takes_flat_slices

    def _memory(self, model: ModelSize, placement: Placement, machine: Machine) -> ModelState:
        ranks, each, stays = machine.world_size, width(machine.precision), not placement.offload
        working, full = model.frozen_bytes + each * model.n_trained, FP32_BYTES * model.n_trained
        shard = stays * full // ranks
        return ModelState(
            weights=(stays * working // ranks if self.shards_weights else working) + shard,
            gradients=shard if self.shards_gradients else full,
            optimizer_state=stays * model.optimizer_bytes // ranks,
            # It gathers a table or a feed-forward layer whole.
            gathered=each * max(model.largest, model.largest_block) * self.shards_weights,
            # It copies its shard of the gradients for the update.
            scratch=shard,
            offloaded=0 if stays else self._offloaded(model, each) // ranks,
            loading=self._loading(model, machine),
        )

    def _offloaded(self, model: ModelSize, each: int) -> int:
        """Over all ranks: the masters, their gradients and the optimizer's state, and DeepSpeed's buffers."""
        updated = 2 * FP32_BYTES * model.n_trained + model.optimizer_bytes
        if self.shards_weights:
            # All the weights, and the gradients as they accumulate.
            return updated + each * model.n_params + FP32_BYTES * model.n_trained
        # The new weights on their way back, and a second sum of the gradients, which is made only if it is needed.
        return updated + 2 * each * model.n_trained

    def _loading(self, model: ModelSize, machine: Machine) -> int:
        if self.shards_weights:
            # The first rank decodes a packed model whole.
            return HALF_BYTES * model.n_params * (model.is_loaded and model.is_packed) // machine.on_node
        # DeepSpeed joins the weights into one buffer, and does so on the host if the GPU cannot hold them twice.
        twice = 2 * width(machine.precision) * model.n_trained
        return max(model.converted_bytes(machine.precision), twice if twice > machine.limit else 0)


class _FsdpSpec(EngineSpec):
    def takes(self, optimizer: OptimizerSpec) -> bool:
        return optimizer.takes_shards

    def shards(self, placement: Placement, machine: Machine) -> int:
        return machine.world_size if placement.across_machines else machine.on_node

    def _memory(self, model: ModelSize, placement: Placement, machine: Machine) -> ModelState:
        ranks, each = self.shards(placement, machine), width(machine.precision)
        master = FP32_BYTES if model.optimizer.has_masters else each
        full, offloaded = FP32_BYTES * model.n_trained, model.optimizer_bytes * placement.offload
        if placement.keeps_weights:
            # In the precision that it computes in, the masters are rows of the whole weights.
            weights = model.frozen_bytes + each * model.n_trained + (master != each) * full // ranks
            # NCCL works in place. On a CPU, a step was measured to copy the largest tensor in each of its precisions.
            gathered, reduction = 0, sum({FP32_BYTES, each}) * model.largest_trained * (machine.device == "cpu")
        else:
            weights = (model.frozen_bytes + master * model.n_trained) // ranks
            gathered, reduction = self._in_transit(model, machine, ranks)
        return ModelState(
            weights=weights,
            gradients=full if placement.keeps_weights else full // ranks,
            optimizer_state=(model.optimizer_bytes - offloaded) // ranks,
            gathered=gathered,
            scratch=max(reduction, self._updating(model, placement, ranks)),
            offloaded=offloaded // ranks,
            # A tensor as it is stored, and one that is made from it.
            loading=(each + FP32_BYTES) * model.largest * model.is_loaded,
        )

    def _updating(self, model: ModelSize, placement: Placement, ranks: int) -> int:
        """Muon orthogonalises whole matrices. Offloaded pieces are taken to have AdamW's state, the largest."""
        piece = min(UPDATED_AT_ONCE, model.largest_trained // ranks) * placement.offload
        state_bytes = (
            model.optimizer.state_bytes if not model.optimizer.has_masters else OPTIMIZERS["adamw"].state_bytes
        )
        scratch = model.optimizer_scratch // (ranks if model.optimizer.takes_flat_slices else 1)
        return PIECES_ON_DEVICE * state_bytes * piece + scratch

    def _in_transit(self, model: ModelSize, machine: Machine, ranks: int) -> tuple[int, int]:
        """Whole weights and gradients: beside a micro-batch's activations, and before or after those."""
        each, on_gloo = width(machine.precision), machine.device == "cpu"
        outside, block = each * model.outside_blocks, each * model.largest_block
        head, trained = min(model.largest_trained, model.outside_blocks), model.largest_block * (not model.is_adapted)
        # Gradients beside their copy in fp32, and then that beside this rank's sum. gloo copies all that it sends.
        reducing = max(each + FP32_BYTES, FP32_BYTES * (1 + on_gloo) + FP32_BYTES / ranks)
        arriving = block * (1 + on_gloo)
        # The fused loss sums the head's gradient in fp32.
        in_loss = arriving + head * (FP32_BYTES + each * (each != FP32_BYTES))
        # A block runs its backward while the next one arrives, and the gradients of the one before are on their way.
        in_blocks = each * head + max(block + arriving + FP32_BYTES * trained, block + reducing * trained)
        at_start = outside * (2 + on_gloo) + block
        in_embeddings = outside + 2 * each * head + FP32_BYTES * trained
        at_end = reducing * min(model.n_trained, model.outside_blocks) + on_gloo * (each * head + block)
        return outside + round(max(in_loss, in_blocks)), round(max(at_start, in_embeddings, at_end))


_DDP = _DdpSpec("ddp", "plimsoll.engine.ddp:DdpEngine")

_ZERO1 = _ZeroSpec(
    "zero1",
    "plimsoll.engine.zero:ZeroEngine",
    ("deepspeed",),
    "zero",
    shards_optimizer=True,
    counts_all_gradients=False,
)
# Later stages reduce inside backward, where a rank that gives up leaves the others waiting.
_ZERO2 = replace(_ZERO1, name="zero2", shards_gradients=True, recovers_in_place=False)
_ZERO3 = replace(_ZERO2, name="zero3", shards_weights=True, can_compile=False)

_FSDP_KEEPING_WEIGHTS = _FsdpSpec(
    "fsdp", "plimsoll.engine.kept_weights:KeptWeightsEngine", shards_optimizer=True, loads_piecewise=True
)
_FSDP = replace(
    _FSDP_KEEPING_WEIGHTS,
    implementation="plimsoll.engine.fsdp:FsdpEngine",
    shards_gradients=True,
    shards_weights=True,
    recovers_in_place=False,
)

ENGINES = {engine.name: engine for engine in (_DDP, _ZERO1, _ZERO2, _ZERO3, _FSDP)}


def spec_of(placement: Placement) -> EngineSpec:
    return _FSDP_KEEPING_WEIGHTS if placement.keeps_weights else ENGINES[placement.engine]


def first_engine(settings: Settings) -> EngineSpec:
    """The one that was named, or the one that `auto` begins with."""
    return ENGINES[PLAIN_ENGINE if settings.engine == "auto" else settings.engine]


def placements(settings: Settings, machine: Machine, is_quantized: bool) -> Iterator[Placement]:
    """Those that can run this, each more sharded than the one before."""
    offload, on_one_each = bool(settings.offload), machine.on_node == 1 < machine.world_size
    within = Placement(engine="fsdp", offload=offload, across_machines=on_one_each)
    across = within.model_copy(update={"across_machines": machine.on_node < machine.world_size})
    if settings.engine == "fsdp":
        yield from (within, across)
        return
    yield Placement(engine=first_engine(settings).name, offload=offload)
    if settings.engine == "auto" and machine.world_size > 1:
        sharded = (within.model_copy(update={"keeps_weights": True}), within, across)
        yield from (each for each in sharded if _can_run(spec_of(each), settings, is_quantized))


def _can_run(engine: EngineSpec, settings: Settings, is_quantized: bool) -> bool:
    try:
        engine.check(settings, is_quantized)
    except InputError:
        return False
    return True
