"""What `plimsoll plan` may be told beside a run's settings."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from plimsoll.config.settings import Count, NonNegative, Positive, Size, parse_count
from plimsoll.plan.gpus import GPUS, Gpu, find_gpu


def _known_gpu(name: object) -> Gpu:
    if gpu := find_gpu(str(name)):
        return gpu
    raise ValueError(f"the known GPUs are {', '.join(each.name for each in GPUS)}")


def _segments(value: object) -> list[list[str]]:
    written = value if isinstance(value, list) else str(value).split(",")
    pairs = [re.split(r"\s*x\s*", str(each).strip().lower()) for each in written]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("expected DAYSxGPUS, such as 9.5x512,35x1024")
    return pairs


def _about(metavar: str, description: str) -> object:
    return Field(title=metavar, description=description)


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # fmt: off
    params: Annotated[Count | None, _about("N", "The model's parameters, in place of a real model.")] = None
    gpus: Annotated[Count | None, _about("N", "The ranks, over all machines. Default: --nproc, or 1.")] = None
    gpu: Annotated[Gpu | None, BeforeValidator(_known_gpu), _about("NAME",
        "Such as T4, H100 or A100-40GB. For another, give its memory as --memory-limit.")] = None
    host_memory: Annotated[Size | None, _about("SIZE",
        "With a model on GPUs: the RAM of a machine, which runs all ranks or --nproc of them.")] = None
    activations: Annotated[Size | None, _about("SIZE",
        "With --params: one sample's activations, without checkpointing.")] = None
    tensor_parallel: Annotated[Count, _about("N", "With --params: the ranks that share a layer.")] = 1
    pipeline_parallel: Annotated[Count, _about("N", "With --params: the stages of a pipeline.")] = 1
    examples: Annotated[Count | None, _about("N", "The rows of the data.")] = None
    avg_len: Annotated[Positive | None, _about("N", "Their mean length in tokens.")] = None
    data_size: Annotated[Size | None, _about("SIZE", "The size of the data.")] = None
    tokens_per_sec: Annotated[Count | None, _about("N", "The speed of one GPU.")] = None
    mfu: Annotated[float, Field(gt=0, le=1), _about("SHARE",
        "Without a speed: the share of the GPU's peak to assume. Default: 0.35.")] = 0.35
    segments: Annotated[tuple[tuple[Positive, Count], ...], BeforeValidator(_segments), _about("DAYSxGPUS,...",
        "The stretches that a run took, such as 9.5x512,35x1024.")] = ()
    price: Annotated[NonNegative | None, _about("USD", "The price of a GPU for an hour.")] = None
    at_step: Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(parse_count), _about("N",
        "Give the learning rate after this many steps.")] = None
    disk: Annotated[Size | None, _about("SIZE", "The room for checkpoints.")] = None
    # fmt: on

    @property
    def model_split(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel
