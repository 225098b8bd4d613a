import pytest
import torch

from plimsoll.memory import host
from plimsoll.memory.oom import is_oom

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
