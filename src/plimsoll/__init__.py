"""Plimsoll trains language models as close to the memory limit as is safe, and survives what happens to the machine.

The names here are the public interface. Everything in the submodules may change.
"""

from plimsoll.api import evaluate, export, generate, preview, train
from plimsoll.errors import CheckpointError, DivergedError, DoesNotFitError, InputError, PlimsollError
from plimsoll.training.result import TrainResult
from plimsoll.version import __version__

__all__ = [
    "CheckpointError",
    "DivergedError",
    "DoesNotFitError",
    "InputError",
    "PlimsollError",
    "TrainResult",
    "__version__",
    "evaluate",
    "export",
    "generate",
    "preview",
    "train",
]
