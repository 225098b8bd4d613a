import os
import sys
from pathlib import Path

import pytest
import torch

from plimsoll.memory import host
from plimsoll.memory.meter import is_oom
from support.processes import run

GIB = 2**30


@pytest.mark.parametrize(
    ("own", "mount", "limit", "usage", "cache", "unlimited"),
    [
        ("0::/jobs/one", "", "memory.max", "memory.current", "inactive_file", "max"),
        (
            "4:memory:/jobs/one",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
            2**63,
        ),
    ],
)
def test_a_parent_cgroups_limit_counts(own, mount, limit, usage, cache, unlimited, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"7:pids:/\n{own}\n")
    for group, size in (("jobs", GIB), ("jobs/one", unlimited)):
        folder = tmp_path / mount / group
        folder.mkdir(parents=True)
        for name, content in ((limit, size), (usage, GIB - 1000), ("memory.stat", f"{cache} 234")):
            (folder / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    assert host.available_bytes() == 1234


def test_a_real_allocator_failure_is_an_oom():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_oom(failure.value)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("anything"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (MemoryError(), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), False),
        (ValueError("CUDA out of memory"), False),
    ],
)
def test_no_other_error_is(error, expected):
    assert is_oom(error) == expected


@pytest.mark.parametrize(("setting", "is_advised"), [(None, True), ("0", False)])
def test_large_tensors_get_huge_pages_unless_the_user_says_no(setting, is_advised):
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not (mode.exists() and "[madvise]" in mode.read_text()):
        pytest.skip("this kernel does not give huge pages on request")
    script = (
        "from plimsoll.memory.malloc import prefer_huge_pages; prefer_huge_pages(); import torch\n"
        "def advised(): return open('/proc/self/smaps').read().count(' hg')\n"
        "before = advised(); tensor = torch.ones(1 << 24); print(advised() > before)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    environment |= {"THP_MEM_ALLOC_ENABLE": setting} if setting else {}
    assert run([sys.executable, "-c", script], environment=environment).output.split()[-1] == str(is_advised)
