"""The machine that a plan is for: a named GPU, or else this one."""

from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pkgutil import resolve_name

import torch

from plimsoll.config.settings import Settings
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.engine.precision import DTYPES, asked_precision
from plimsoll.engine.specs import first_engine
from plimsoll.errors import InputError
from plimsoll.memory.host import available_bytes
from plimsoll.memory.machine import Host, Machine
from plimsoll.memory.meter import CpuMeter
from plimsoll.plan.arithmetic import GB
from plimsoll.plan.gpus import Gpu, find_gpu

# The kernels' code and workspaces, which a first forward and backward on a CPU were measured to leave resident.
_FIRST_PASS_BYTES = 35 * 2**20


def describe_machine(settings: Settings, named: Gpu | None, ranks: int, host_memory: int | None) -> Machine:
    gpu = named or _gpu_here()
    asked = next((precision for precision in DTYPES if precision == asked_precision(settings)), None)
    on_node = min(ranks, settings.nproc or (ranks if named or not gpu else torch.cuda.device_count()))
    if gpu is None:
        runtime, available = _measure_this_process(settings, on_node)
        limit = settings.memory_limit or available
        return Machine("this machine's CPU", "cpu", asked or "fp32", limit, ranks, on_node, runtime)
    if asked == "bf16" and not gpu.has_bf16:
        fix = "Use --precision fp16." if settings.precision == "bf16" else "Use --optim adamw_8bit."
        raise InputError(f"A {gpu.name} has no bf16 hardware.", fix)
    limit = min(settings.memory_limit or gpu.usable_bytes, gpu.usable_bytes)
    host = Host("--host-memory", host_memory, on_node) if host_memory else _describe_host(named, on_node)
    return Machine(gpu.name, "cuda", asked or ("bf16" if gpu.has_bf16 else "fp16"), limit, ranks, on_node, host=host)


def _describe_host(named: Gpu | None, on_node: int) -> Host:
    if named is None:
        return Host("available on this machine", available_bytes(), on_node)
    n_bytes = named.host_bytes(on_node)
    return Host(f"assumed: {n_bytes / GB:g} GB; --host-memory gives yours", n_bytes, on_node)


def _gpu_here() -> Gpu | None:
    if not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_properties(0)
    known = find_gpu(card.name) or Gpu(card.name, 0, 0, has_bf16=card.major >= 8)
    return replace(known, memory_gb=card.total_memory / GB, gibibytes=card.total_memory / 2**30)


def _measure_this_process(settings: Settings, ranks: int) -> tuple[int, int]:
    """What it holds, and what it may. On a CPU the limit counts all of a process, so this loads what a rank would."""
    loaded: list[object] = []
    with suppress(InputError):
        loaded.append(load_tokenizer(settings.tokenizer or "", settings.trust_remote_code, download=False))
    engine = first_engine(settings)
    if all(map(find_spec, engine.packages)):
        loaded.append(resolve_name(engine.implementation))
    meter = CpuMeter(None, ranks)
    return meter.used() + _FIRST_PASS_BYTES, meter.limit
