"""What a run on GPUs holds in host memory. Linux answers too much of that with a kill, and no word of why."""

from dataclasses import dataclass

from plimsoll.config.settings import Precision, Settings
from plimsoll.config.units import FP32_BYTES, format_size
from plimsoll.engine.specs import ENGINES, MOST_SHARDED
from plimsoll.errors import DoesNotFitError
from plimsoll.plan.arithmetic import GB, OPTIMIZER_STATE_BYTES
from plimsoll.store.layout import FILES_PER_CHECKPOINT

RANK_RUNTIME_BYTES = 2 * GB
"""An allowance, not a measurement, for Python, torch and CUDA's libraries in one process."""


@dataclass(frozen=True)
class ModelSize:
    n_params: int
    n_trained: int
    largest: int
    """The elements of the largest tensor."""
    stored_in: Precision | None
    """Of pretrained weights. Loaded in that same precision, they stay mapped from their files and cost nothing."""
    is_packed: bool = False
    """They are in MXFP4 or FP8, and are decoded as they load."""
    largest_trained: int | None = None
    """Under LoRA, where no larger tensor is saved, or is ever wider than the run's precision."""


@dataclass(frozen=True)
class HostState:
    """Over all ranks of one machine."""

    runtime: int
    loading: int
    offloaded_state: int
    saving: int

    @property
    def total(self) -> int:
        """What was loaded is on the GPUs before the optimizer is built."""
        return self.runtime + max(self.loading, self.offloaded_state + self.saving)

    def __str__(self) -> str:
        parts = ", ".join(f"{name.replace('_', ' ')} {format_size(size)}" for name, size in vars(self).items() if size)
        return f"{parts}; loading is over before what follows it"


@dataclass(frozen=True)
class Host:
    name: str
    limit: int
    ranks: int
    """On this machine, of `world_size`."""
    world_size: int
    gpu_limit: int
    runtime: int = RANK_RUNTIME_BYTES
    """What each rank is yet to take of the limit before the model is there."""

    def state(self, settings: Settings, model: ModelSize, precision: Precision, resumes: bool = False) -> HostState:
        largest, state = FP32_BYTES * (model.largest_trained or model.largest), OPTIMIZER_STATE_BYTES[settings.optim]
        on_each = max(
            largest,
            _width(precision) * model.largest,
            _pretrained_bytes(settings, model, precision, resumes, self.ranks),
            self._flattening_bytes(settings, model, precision),
        )
        # The lead alone reads an earlier model.
        earlier = FP32_BYTES * model.n_trained if settings.warmstart_from and not resumes else 0
        # A whole snapshot is taken only where there is room. Otherwise a save holds one file, and the next tensor.
        saving = max(largest, (FP32_BYTES + state) * model.n_trained // FILES_PER_CHECKPOINT) + largest
        offloaded = _offloaded_bytes(settings, model, precision) * self.ranks // self.world_size
        return HostState(self.runtime * self.ranks, on_each * self.ranks + earlier, offloaded, saving)

    def holds(self, state: HostState, headroom: float) -> bool:
        return state.total <= self.limit * (1 - headroom)

    def can_offload(self, settings: Settings, model: ModelSize, precision: Precision) -> bool:
        offloading = settings.model_copy(update={"engine": MOST_SHARDED.name, "offload": True})
        return self.holds(self.state(offloading, model, precision), settings.headroom)

    def require_room(self, settings: Settings, model: ModelSize, precision: Precision, resumes: bool = False) -> None:
        state = self.state(settings, model, precision, resumes)
        if not self.holds(state, settings.headroom):
            raise DoesNotFitError(
                f"The run needs about {format_size(state.total)} of host memory ({state}), and {self.name} has "
                f"{format_size(self.limit)}, of which {settings.headroom:.0%} is kept free.",
                f"Use {', or '.join(_remedies(settings, state))}. `plimsoll plan` looks for settings that fit.",
            )

    def _flattening_bytes(self, settings: Settings, model: ModelSize, precision: Precision) -> int:
        """DeepSpeed joins the weights into one buffer, and does so on the host if the GPU cannot hold them twice."""
        engine, twice = ENGINES[settings.engine], 2 * _width(precision) * model.n_trained
        return twice if engine.shards_optimizer and not engine.shards_weights and twice > self.gpu_limit else 0


def _width(precision: Precision) -> int:
    return FP32_BYTES if precision == "fp32" else FP32_BYTES // 2


def _pretrained_bytes(settings: Settings, model: ModelSize, precision: Precision, resumes: bool, ranks: int) -> int:
    """On each rank. A new model, or one from a checkpoint, is filled in on the GPU, a tensor at a time."""
    is_adapted, engine = settings.lora_rank is not None, ENGINES[settings.engine]
    goes_straight_to_the_gpu = engine.shards_weights or (is_adapted and not engine.shards_optimizer)
    loaded_in: Precision = precision if engine.shards_optimizer else "fp32"
    if settings.model is None or (resumes and not is_adapted):
        return 0
    if goes_straight_to_the_gpu:
        # Under ZeRO-3 the first rank decodes it whole.
        return _width("bf16") * model.n_params // ranks if model.is_packed and engine.shards_weights else 0
    return 0 if model.stored_in == loaded_in and not model.is_packed else _width(loaded_in) * model.n_params


def _offloaded_bytes(settings: Settings, model: ModelSize, precision: Precision) -> int:
    """Over all ranks: the masters, their gradients and the optimizer's state, and DeepSpeed's buffers beside them."""
    if not settings.offload:
        return 0
    updated = (2 * FP32_BYTES + OPTIMIZER_STATE_BYTES[settings.optim]) * model.n_trained
    if ENGINES[settings.engine].shards_weights:
        # All the weights, and the gradients as they accumulate.
        return updated + _width(precision) * model.n_params + FP32_BYTES * model.n_trained
    # The new weights on their way back, and a second sum of the gradients, which DeepSpeed makes only if it needs one.
    return updated + 2 * _width(precision) * model.n_trained


def _remedies(settings: Settings, state: HostState) -> list[str]:
    without_zero = "--engine ddp" + " --no-offload" * settings.offload
    engine, advice = ENGINES[settings.engine], []
    if settings.lora_rank and engine.shards_optimizer:
        advice.append(f"{without_zero} --load-in-4bit")
    elif settings.model and not settings.lora_rank:
        advice.append("--lora-rank 16" + f" {without_zero}" * engine.shards_optimizer)
    if not engine.shards_weights and not settings.offload:
        advice.append("--engine zero3, which shards the model as it loads")
    enough = format_size(state.total / (1 - settings.headroom))
    return [*advice, "a smaller model", f"a machine with {enough} of host memory"]
