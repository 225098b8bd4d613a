"""What the makers' data sheets say of common GPUs."""

import math
import re
from dataclasses import dataclass, replace

from plimsoll.plan.arithmetic import GB

_TERA = 10**12
# What CUDA's context and the libraries' workspaces take of a card before the first tensor.
_CONTEXT_BYTES = 500 << 20


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gb: float
    teraflops: float
    """Dense half-precision matmuls, accumulated in fp32."""
    has_bf16: bool = True
    gibibytes: float | None = None
    """What the driver reports, where that is known. It is mostly above what the name says in GB."""
    host_gb_for_two: float = 0
    """Kaggle has the same for one."""

    @property
    def memory_bytes(self) -> int:
        return round(self.memory_gb * GB)

    @property
    def usable_bytes(self) -> int:
        return round(self.gibibytes * 2**30 if self.gibibytes else self.memory_bytes) - _CONTEXT_BYTES

    def host_bytes(self, cards: int) -> int:
        """The host memory to assume. Few machines have less than their cards do."""
        return round((self.host_gb_for_two * math.ceil(cards / 2) or cards * self.memory_gb) * GB)

    @property
    def peak_flops(self) -> float:
        return self.teraflops * _TERA


T4 = Gpu("T4", 16, 65, has_bf16=False, gibibytes=15, host_gb_for_two=29)
GPUS = (
    Gpu("P100", 16, 18.7, has_bf16=False),
    Gpu("V100", 16, 125, has_bf16=False),
    T4,
    Gpu("RTX 2080 Ti", 11, 53.8, has_bf16=False),
    Gpu("A10", 24, 125),
    Gpu("A10G", 24, 70),
    Gpu("A40", 48, 150),
    Gpu("A100", 80, 312, gibibytes=79.6),
    Gpu("L4", 24, 121),
    Gpu("L40", 48, 181),
    Gpu("L40S", 48, 362),
    Gpu("H100", 80, 989, gibibytes=79.6),
    Gpu("H100 PCIe", 80, 756, gibibytes=79.6),
    Gpu("H100 NVL", 94, 835),
    Gpu("H200", 141, 989),
    Gpu("B200", 180, 2250),
    Gpu("RTX A6000", 48, 155),
    Gpu("RTX 3090", 24, 71),
    Gpu("RTX 4090", 24, 165),
    Gpu("RTX 5090", 32, 210),
)


def find_gpu(name: str) -> Gpu | None:
    """The GPU that a name such as `t4` or `NVIDIA A100-SXM4-40GB` means, with the memory that the name gives."""
    words = _words(name)
    # A laptop's chip borrows a desktop card's name, and has neither its memory nor its speed.
    matches = [gpu for gpu in GPUS if _words(gpu.name) <= words and "LAPTOP" not in words]
    if not matches:
        return None
    gpu = max(matches, key=lambda each: len(each.name))
    size = re.search(r"\b(\d+) ?GB\b", name.replace("_", " "), re.IGNORECASE)
    return replace(gpu, memory_gb=int(size[1]), gibibytes=None) if size and int(size[1]) != gpu.memory_gb else gpu


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", name.upper().replace("RTX", " ")))
