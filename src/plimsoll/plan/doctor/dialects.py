"""What each trainer calls a fact, and what it does where its config is silent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from plimsoll.plan.doctor.facts import Facts


def _is_on(value: object) -> bool:
    return TypeAdapter(bool).validate_python(value)


@dataclass(frozen=True)
class Spelling:
    """A field that gives a fact."""

    field: str
    fact: str
    read: Callable[[Any], object] = lambda value: value
    """From the field's value to the fact's, or to `None` if it says nothing."""
    write: Callable[[Any], dict[str, object]] | None = None

    def fields_for(self, value: object) -> dict[str, object]:
        return {self.field: value} if self.write is None else self.write(value)


def _precision_switches(suffix: str) -> list[Spelling]:
    def switch(dtype: str) -> Spelling:
        return Spelling(
            dtype + suffix,
            "dtype",
            read=lambda value: dtype if _is_on(value) else None,
            write=lambda wanted: {each + suffix: each == wanted for each in ("bf16", "fp16")},
        )

    return [switch("bf16"), switch("fp16")]


def _named_precision(value: object) -> object:
    return None if str(value).lower() in ("no", "true", "false") else value


def _length(value: object) -> object:
    """Of steps and epochs, the one that does not count is written -1 or 0."""
    return None if str(value).removesuffix(".0") in ("-1", "0") else value


def _offloads(device: object) -> bool | None:
    return str(device).lower() in ("cpu", "nvme") or None


_OTHER_NAMES = {
    "per_device_batch_size": "per_device_train_batch_size train_micro_batch_size_per_gpu micro_batch_size micro_batch",
    "grad_accum_steps": "gradient_accumulation_steps accum",
    "target_effective_batch": "train_batch_size global_batch_size",
    "world_size": "num_processes num_gpus n_gpus nproc",
    "gradient_checkpointing": "activation_checkpointing grad_ckpt",
    "dtype": "precision",
    "optimizer": "optim optimizer.type",
    "max_grad_norm": "gradient_clipping grad_clip",
    "learning_rate": "peak_lr lr scheduler.params.warmup_max_lr optimizer.params.lr",
    "min_lr": "lr_scheduler_kwargs.min_lr",
    "schedule": "lr_scheduler_type scheduler.type",
    "warmup_ratio": "warmup_frac",
    "warmup_steps": "scheduler.params.warmup_num_steps",
    "total_steps": "scheduler.params.total_num_steps",
    "seq_len": "max_length max_seq_length",
    "packing": "pack",
    "zero_stage": "zero_optimization.stage",
    "lora_r": "lora_rank",
    "method": "finetuning_type",
    "max_checkpoints_to_keep": "save_total_limit keep",
    "dataloader_num_workers": "num_workers",
    "dataset_initialises_cuda": "dataset_initializes_cuda",
}

# Of two fields that disagree, the earlier counts: the precision of the products outranks that of the weights.
SPELLINGS = (
    Spelling("mixed_precision", "dtype", _named_precision),
    *_precision_switches(""),
    *_precision_switches(".enabled"),
    *(Spelling(fact, fact) for fact in Facts.model_fields),
    *(Spelling(name, fact) for fact, names in _OTHER_NAMES.items() for name in names.split()),
    Spelling("max_steps", "total_steps", _length),
    Spelling("num_train_epochs", "epochs", _length),
    Spelling("use_peft", "method", lambda value: "lora" if _is_on(value) else None),
    Spelling(
        "fp16.loss_scale",
        "use_grad_scaler",
        lambda scale: float(scale) != 1,
        lambda on: {"fp16.loss_scale": int(not on)},
    ),
    Spelling("zero_optimization.offload_optimizer.device", "offload", _offloads),
    Spelling("zero_optimization.offload_param.device", "offload", _offloads),
    Spelling(
        "engine",
        "zero_stage",
        read=lambda name: name.removeprefix("zero") if str(name).startswith("zero") else None,
        write=lambda stage: {"engine": f"zero{stage}"},
    ),
)


@dataclass(frozen=True, eq=False)
class Dialect:
    signs: frozenset[str] = frozenset()
    """Fields that only this trainer's configs have."""
    fields: frozenset[str] = frozenset()
    """Those to write a fix in, when the config does not have the fact yet."""
    implied: Mapping[str, object] = field(default_factory=dict)


FLAT = Dialect()
TRANSFORMERS = Dialect(
    signs=frozenset(
        {"per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type", "save_total_limit", "output_dir"}
        | {"bf16", "fp16", "deepspeed"}
    ),
    fields=frozenset({"per_device_train_batch_size", "gradient_accumulation_steps", "save_total_limit"}),
    implied={
        "per_device_batch_size": 8,
        "grad_accum_steps": 1,
        "gradient_checkpointing": False,
        "learning_rate": 5e-5,
        "schedule": "linear",
        "max_grad_norm": 1.0,
        "use_grad_scaler": True,
        "sampler": "DistributedSampler",
        "dataloader_num_workers": 0,
    },
)
DEEPSPEED = Dialect(
    signs=frozenset(
        {
            "train_micro_batch_size_per_gpu",
            "gradient_clipping",
            "zero_optimization.stage",
            "fp16.enabled",
            "bf16.enabled",
        }
    ),
    fields=frozenset(
        {"train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "zero_optimization.stage"}
        | {"optimizer.params.lr", "scheduler.params.warmup_num_steps"}
    ),
    implied={"use_grad_scaler": True},
)
PLIMSOLL = Dialect(
    signs=frozenset({"model", "preset", "layers", "hidden", "data", "out"}),
    fields=frozenset({"micro_batch", "accum", "grad_ckpt", "engine", "precision"}),
    implied={"use_grad_scaler": True, "grad_accum_steps": 1},
)
