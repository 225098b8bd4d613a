"""Which errors a restart may cure. Any other ends the launch at once, with its traceback."""

from typing import Literal

from plimsoll.errors import first_line

_LOST_PEER = ("gloo", "timed out", "distnetworkerror", "connection closed", "connection reset", "connection refused")
# A sick GPU or link. An assert, an illegal address or a missing kernel is a fault of the program, and is not here.
_SICK_DEVICE = (
    *("ecc error", "nvlink", "unspecified launch failure", "busy or unavailable", "cuda error: unknown error"),
    *("unhandled system error", "remote process exited", "communicator was aborted", "launch timed out"),
)
_LASTING_WITHIN_NCCL = ("device-side assert", "illegal memory access", "invalid usage", "invalid argument")


def curable_cause(error: Exception) -> Literal["device", "peer"] | None:
    """torch reports both as a `RuntimeError`, so only the text tells."""
    if not isinstance(error, RuntimeError | ConnectionError | TimeoutError) or isinstance(error, NotImplementedError):
        return None
    # Not all of the text: CUDA's advice on any error mentions device-side asserts.
    gist, text = first_line(error).lower(), f"{type(error).__name__} {error}".lower()
    if any(sign in gist for sign in _LASTING_WITHIN_NCCL):
        return None
    if any(sign in text for sign in _SICK_DEVICE):
        return "device"
    return "peer" if isinstance(error, ConnectionError) or any(sign in text for sign in _LOST_PEER) else None
