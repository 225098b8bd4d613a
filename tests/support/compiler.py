"""A compiler that traces and differentiates as the real one does, and generates no code, which takes the time."""

from unittest import mock

import torch


def without_code_generation(backend="aot_eager"):
    real = torch.compile
    return mock.patch.object(
        torch, "compile", lambda function, options, **rest: real(function, backend=backend, **rest)
    )
