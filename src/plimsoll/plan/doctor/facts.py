"""What the rules may know of a run, whichever trainer it is from. `None` means that a fact is not known."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from plimsoll.config.settings import Count
from plimsoll.config.units import parse_count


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
Amount = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=0)]
Positive = Annotated[Amount, Field(gt=0)]
Signed = Annotated[float, BeforeValidator(_not_a_switch)]
Dtype = Annotated[str, _keyword(bf16=("bf16", "bfloat16"), fp16=("16", "half"), fp32=("32",))]
Method = Annotated[str, _keyword(lora=("lora", "peft", "adapter"), pretrain=("pretrain", "scratch"), full=("full",))]
Optimizer = Annotated[
    str, _keyword(adafactor=("adafactor",), adamw_8bit=("8bit",), adamw=("adam",), sgd=("sgd",), muon=("muon",))
]
ScheduleShape = Annotated[
    str, _keyword(other=("restart",), linear=("linear", "warmupdecay"), cosine=("cosine",), constant=("constant",))
]


class Facts(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    params_billions: Positive | None = None
    method: Method | None = None
    lora_r: Whole | None = None
    adapter_requires_grad: bool | None = None
    base_model_frozen: bool | None = None
    embedding_vocab_size: Count | None = None
    tokenizer_vocab_size: Count | None = None

    gpu_name: str | None = None
    gpu_memory_gb: Positive | None = None
    world_size: Count | None = None
    tensor_parallel: Count = 1
    pipeline_parallel: Count = 1
    zero_stage: Annotated[Literal[0, 1, 2, 3], BeforeValidator(parse_count)] = 0
    offload: bool = False
    dtype: Dtype | None = None
    use_grad_scaler: bool | None = None
    model_device: str | None = None
    loss_device: str | None = None

    fixed_memory_gb: Amount | None = None
    activation_gb_per_sample: Positive | None = None
    """As the run is configured, with or without checkpointing."""
    activation_gb_per_sample_uncheckpointed: Positive | None = None
    gradient_checkpointing: bool | None = None

    per_device_batch_size: Count | None = None
    grad_accum_steps: Count | None = None
    target_effective_batch: Count | None = None

    dataset_examples: Count | None = None
    dataset_size_gb: Positive | None = None
    examples_per_rank: Whole | None = None
    shard_size_gb: Amount | None = None
    seq_len: Count | None = None
    avg_len: Positive | None = None
    packing: bool = False
    sampler: str | None = None
    dataloader_num_workers: Whole | None = None
    dataloader_multiprocessing_context: str | None = None
    dataset_initialises_cuda: bool | None = None

    epochs: Positive | None = None
    total_tokens: Count | None = None
    batch_tokens: Count | None = None
    total_steps: Count | None = None
    """The schedule's length, which is taken at its word."""
    planned_total_steps: Whole | None = None
    """What the user expects, which is checked."""
    tokens_per_sec_per_gpu: Positive | None = None
    planned_time_hours: Amount | None = None

    optimizer: Optimizer | None = None
    max_grad_norm: Signed | None = None
    learning_rate: Amount | None = None
    min_lr: Amount = 0.0
    schedule: ScheduleShape | None = None
    warmup_ratio: Amount | None = None
    warmup_steps: Amount | None = None
    """Below 1 it is a share of the run, as in transformers."""
    audit_step: Whole | None = None
    current_learning_rate: Amount | None = None

    max_checkpoints_to_keep: Whole | None = None
    checkpoint_disk_budget_gb: Positive | None = None
    checkpoint_size_gb: Positive | None = None

    @property
    def model_split(self) -> int:
        """The ranks that hold one copy of the model between them."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def uses_adapters(self) -> bool:
        if self.method is not None:
            return self.method == "lora"
        return bool(self.lora_r) or self.adapter_requires_grad is not None
