"""What is known of each engine and optimizer without loading torch. Other packages ask here, and test no name."""

from dataclasses import dataclass, replace
from importlib.util import find_spec

from plimsoll.config.settings import EngineName, Precision, Settings
from plimsoll.config.units import FP32_BYTES
from plimsoll.errors import InputError, missing_extra


@dataclass(frozen=True)
class OptimizerSpec:
    state_bytes: int
    """For each parameter. It is for estimates: the probe measures the real state."""
    is_elementwise: bool = False
    """Its update is the same on a flattened slice of the parameters, which is all that ZeRO gives it."""


OPTIMIZERS = {
    "adamw": OptimizerSpec(8, is_elementwise=True),
    "sgd": OptimizerSpec(4, is_elementwise=True),
    "muon": OptimizerSpec(4),
    "adamw_8bit": OptimizerSpec(2),
    "adafactor": OptimizerSpec(0),
}


@dataclass(frozen=True)
class ModelState:
    """The bytes that one rank holds for the whole run, whatever the batch."""

    weights: int
    gradients: int
    optimizer_state: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer_state


@dataclass(frozen=True)
class EngineSpec:
    name: EngineName
    implementation: str
    """Its `Engine`, for `pkgutil.resolve_name`."""
    packages: tuple[str, ...] = ()
    extra: str | None = None
    """The one that installs `packages`."""
    shards_optimizer: bool = False
    """The fp32 masters and the optimizer's state are spread over the ranks, and can be offloaded. The model then has
    weights in the run's precision. Otherwise it has the masters themselves, and runs under autocast."""
    shards_gradients: bool = False
    shards_weights: bool = False
    recovers_in_place: bool = True
    """A rank's micro-batches are its own business, so it can drop them after an OOM and start over. Otherwise every
    rank must run the same number of them, and an OOM restarts the workers."""
    can_compile: bool = True

    @property
    def zero_stage(self) -> int:
        return self.shards_optimizer + self.shards_gradients + self.shards_weights

    def model_state(
        self, n_params: int, optimizer_bytes: int, precision: Precision, world_size: int, offload: bool
    ) -> ModelState:
        """What it keeps on the device. `optimizer_bytes` is the optimizer's state for the whole model."""
        full = FP32_BYTES * n_params
        if not self.shards_optimizer:
            # In half precision it computes with a resident 16-bit copy of the fp32 masters.
            return ModelState(full + (0 if precision == "fp32" else full // 2), full, optimizer_bytes)
        working = full if precision == "fp32" else full // 2
        shard = 0 if offload else full // world_size
        if self.shards_weights:
            working = 0 if offload else working // world_size
        state = 0 if offload else optimizer_bytes // world_size
        return ModelState(working + shard, shard if self.shards_gradients else full, state)

    def check(self, settings: Settings) -> None:
        """Refuse what cannot work with it, before any model loads."""
        if self.shards_optimizer:
            self._check_sharding(settings)
        elif settings.offload:
            raise InputError("--offload is a feature of ZeRO.", "Add --engine zero2, or drop --offload.")
        if settings.halve_on_oom and not self.recovers_in_place:
            raise InputError(
                f"--halve-on-oom retries a step without a restart, which --engine {self.name} cannot.",
                "Use --engine ddp or zero1, or drop --halve-on-oom.",
            )
        if settings.torch_compile is True and not self.can_compile:
            raise InputError(
                f"--torch-compile cannot trace the hooks with which --engine {self.name} gathers its weights.",
                "Use --engine zero2, or drop --torch-compile.",
            )
        for package in () if settings.dry_run else self.packages:
            if find_spec(package) is None:
                raise missing_extra(f"--engine {self.name}", package, str(self.extra))

    def _check_sharding(self, settings: Settings) -> None:
        if not OPTIMIZERS[settings.optim].is_elementwise:
            others = " or ".join(name for name, optimizer in OPTIMIZERS.items() if optimizer.is_elementwise)
            raise InputError(
                f"--optim {settings.optim} needs whole parameters, and --engine {self.name} hands it flat slices.",
                f"Use --engine ddp, or --optim {others}.",
            )
        if settings.load_in_4bit:
            raise InputError("ZeRO cannot cast or shard 4-bit weights.", "Use --engine ddp, or drop --load-in-4bit.")


_DDP = EngineSpec("ddp", "plimsoll.engine.ddp:DdpEngine")
_ZERO1 = EngineSpec(
    "zero1", "plimsoll.engine.zero:ZeroEngine", ("deepspeed", "accelerate"), "zero", shards_optimizer=True
)
# Later stages reduce inside backward, where a rank that gives up leaves the others waiting.
_ZERO2 = replace(_ZERO1, name="zero2", shards_gradients=True, recovers_in_place=False)
MOST_SHARDED = replace(_ZERO2, name="zero3", shards_weights=True, can_compile=False)

ENGINES = {engine.name: engine for engine in (_DDP, _ZERO1, _ZERO2, MOST_SHARDED)}
"""From the simplest on."""
