"""What the rules may know of a run, what each trainer calls it, and what each does where its config is silent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from plimsoll.config.settings import Count, parse_count
from plimsoll.engine.specs import ENGINES


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _keyword(**parts_by_keyword: tuple[str, ...]) -> BeforeValidator:
    """Trainers have many names for one thing. The first keyword with a part that is in the name stands for it."""

    def keyword(value: object) -> str:
        name = str(value).strip().lower()
        return next((word for word, parts in parts_by_keyword.items() if any(part in name for part in parts)), name)

    return BeforeValidator(keyword)


Whole = Annotated[int, BeforeValidator(parse_count), Field(ge=0)]
Quantity = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=0)]
PositiveQuantity = Annotated[Quantity, Field(gt=0)]
Signed = Annotated[float, BeforeValidator(_not_a_switch)]
Dtype = Annotated[str, _keyword(bf16=("bf16", "bfloat16"), fp16=("16", "half"), fp32=("32",))]
TrainingMethod = Annotated[
    str, _keyword(lora=("lora", "peft", "adapter"), pretrain=("pretrain", "scratch"), full=("full",))
]
Optimizer = Annotated[
    str,
    _keyword(
        adafactor=("adafactor",),
        adamw_8bit=("8bit",),
        adamw_bf16=("adamw_bf16",),
        adamw=("adam",),
        sgd=("sgd",),
        muon=("muon",),
    ),
]
Loss = Annotated[str, _keyword(dpo=("sigmoid",), ipo=("ipo",), kto=("kto",))]
ScheduleShape = Annotated[
    str, _keyword(other=("restart",), linear=("linear", "warmupdecay"), cosine=("cosine",), constant=("constant",))
]


class Facts(BaseModel):
    """`None` means that a fact is not known."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    params_billions: PositiveQuantity | None = None
    method: TrainingMethod | None = None
    objective: Loss | None = None
    beta: Quantity | None = None
    lora_r: Whole | None = None
    adapter_requires_grad: bool | None = None
    base_model_frozen: bool | None = None
    embedding_vocab_size: Count | None = None
    tokenizer_vocab_size: Count | None = None

    gpu_name: str | None = None
    gpu_memory_gb: PositiveQuantity | None = None
    world_size: Count | None = None
    tensor_parallel: Count = 1
    pipeline_parallel: Count = 1
    zero_stage: Annotated[Literal[0, 1, 2, 3], BeforeValidator(parse_count)] = 0
    offload: bool = False
    dtype: Dtype | None = None
    use_grad_scaler: bool | None = None
    model_device: str | None = None
    loss_device: str | None = None

    fixed_memory_gb: Quantity | None = None
    activation_gb_per_sample: PositiveQuantity | None = None
    """As the run is configured, with or without checkpointing."""
    activation_gb_per_sample_uncheckpointed: PositiveQuantity | None = None
    gradient_checkpointing: bool | None = None

    per_device_batch_size: Count | None = None
    grad_accum_steps: Count | None = None
    target_effective_batch: Count | None = None

    dataset_examples: Count | None = None
    dataset_size_gb: PositiveQuantity | None = None
    examples_per_rank: Whole | None = None
    shard_size_gb: Quantity | None = None
    seq_len: Count | None = None
    avg_len: PositiveQuantity | None = None
    packing: bool = False
    sampler: str | None = None
    dataloader_num_workers: Whole | None = None
    dataloader_multiprocessing_context: str | None = None
    dataset_initialises_cuda: bool | None = None

    epochs: PositiveQuantity | None = None
    total_tokens: Count | None = None
    batch_tokens: Count | None = None
    total_steps: Count | None = None
    """The schedule's length, which is taken at its word."""
    planned_total_steps: Whole | None = None
    """What the user expects, which is checked."""
    tokens_per_sec_per_gpu: PositiveQuantity | None = None
    planned_time_hours: Quantity | None = None

    optimizer: Optimizer | None = None
    max_grad_norm: Signed | None = None
    learning_rate: Quantity | None = None
    min_lr: Quantity = 0.0
    schedule: ScheduleShape | None = None
    warmup_ratio: Quantity | None = None
    warmup_steps: Quantity | None = None
    """Below 1 it is a share of the run, as in transformers."""
    audit_step: Whole | None = None
    current_learning_rate: Quantity | None = None

    max_checkpoints_to_keep: Whole | None = None
    checkpoint_disk_budget_gb: PositiveQuantity | None = None
    checkpoint_size_gb: PositiveQuantity | None = None

    @property
    def model_split(self) -> int:
        """The ranks that hold one copy of the model between them."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def uses_adapters(self) -> bool:
        if self.method is not None:
            return self.method == "lora"
        return bool(self.lora_r) or self.adapter_requires_grad is not None


def is_on(value: object) -> bool:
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
            read=lambda value: dtype if is_on(value) else None,
            write=lambda wanted: {each + suffix: each == wanted for each in ("bf16", "fp16")},
        )

    return [switch("bf16"), switch("fp16")]


def _named_precision(value: object) -> object:
    return None if str(value).lower() in ("no", "true", "false") else value


def run_length(value: object) -> object:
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
    "objective": "loss_type",
    "max_checkpoints_to_keep": "save_total_limit keep",
    "dataloader_num_workers": "num_workers",
    "dataset_initialises_cuda": "dataset_initializes_cuda",
}

# Of two fields that disagree, the earlier counts: the precision of the matmuls outranks that of the weights.
SPELLINGS = (
    Spelling("mixed_precision", "dtype", _named_precision),
    *_precision_switches(""),
    *_precision_switches(".enabled"),
    *(Spelling(fact, fact) for fact in Facts.model_fields),
    *(Spelling(name, fact) for fact, names in _OTHER_NAMES.items() for name in names.split()),
    Spelling("max_steps", "total_steps", run_length),
    Spelling("num_train_epochs", "epochs", run_length),
    Spelling("use_peft", "method", lambda value: "lora" if is_on(value) else None),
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
        read=lambda name: (ENGINES[name].zero_stage or None) if str(name) in ENGINES else None,
        write=lambda stage: {"engine": next(each.name for each in ENGINES.values() if each.zero_stage == stage)},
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
