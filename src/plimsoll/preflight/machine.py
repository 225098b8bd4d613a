"""The machine that a plan is for: a named GPU, or else this one."""

from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pkgutil import resolve_name

import torch

from plimsoll.config.settings import Precision, Settings
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.engine.precision import DTYPES
from plimsoll.engine.specs import ENGINES
from plimsoll.errors import InputError
from plimsoll.memory.host import available_bytes
from plimsoll.memory.meter import CpuMeter
from plimsoll.plan.arithmetic import GB
from plimsoll.plan.gpus import Gpu, find_gpu
from plimsoll.plan.host import Host

# What CUDA's context and the libraries' workspaces take of a card before the first tensor.
_CUDA_CONTEXT_BYTES = 500 << 20


@dataclass(frozen=True)
class Machine:
    name: str
    device: torch.device
    ranks: int
    precision: Precision
    limit: int
    runtime: int
    """What counts against the limit before the model is there."""
    host: Host | None = None
    """`None` for a CPU, where `limit` is of host memory."""


def describe_machine(settings: Settings, named: Gpu | None, ranks: int, host_memory: int | None) -> Machine:
    gpu = named or _gpu_here()
    asked = next((precision for precision in DTYPES if precision == settings.precision), None)
    if gpu is None:
        runtime, available = _measure_this_process(settings, ranks)
        limit = settings.memory_limit or available
        return Machine("this machine's CPU", torch.device("cpu"), ranks, asked or "fp32", limit, runtime)
    if asked == "bf16" and not gpu.has_bf16:
        raise InputError(f"A {gpu.name} has no bf16 hardware.", "Use --precision fp16.")
    limit = min(settings.memory_limit or gpu.memory_bytes, gpu.memory_bytes - _CUDA_CONTEXT_BYTES)
    host = _describe_host(settings, named, ranks, limit)
    host = replace(host, name="--host-memory", limit=host_memory) if host_memory else host
    return Machine(gpu.name, torch.device("cuda"), ranks, asked or ("bf16" if gpu.has_bf16 else "fp16"), limit, 0, host)


def _describe_host(settings: Settings, named: Gpu | None, ranks: int, gpu_limit: int) -> Host:
    on_node = min(ranks, settings.nproc or (ranks if named else torch.cuda.device_count()))
    if named is None:
        return Host("available on this machine", available_bytes(), on_node, ranks, gpu_limit)
    name = f"assumed: {named.host_bytes / GB:g} GB for each {named.name}; --host-memory gives yours"
    return Host(name, on_node * named.host_bytes, on_node, ranks, gpu_limit)


def _gpu_here() -> Gpu | None:
    if not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_properties(0)
    known = find_gpu(card.name) or Gpu(card.name, 0, 0, has_bf16=card.major >= 8)
    return replace(known, memory_gb=card.total_memory / GB)


def _measure_this_process(settings: Settings, ranks: int) -> tuple[int, int]:
    """What it holds, and what it may. On a CPU the limit counts all of a process, so this loads what a rank would."""
    loaded: list[object] = []
    with suppress(InputError):
        loaded.append(load_tokenizer(settings.tokenizer or "", settings.trust_remote_code, download=False))
    engine = ENGINES[settings.engine]
    if all(map(find_spec, engine.packages)):
        loaded.append(resolve_name(engine.implementation))
    meter = CpuMeter(None, ranks)
    return meter.used(), meter.limit
