"""Loading the large libraries quickly and quietly."""

import atexit
import functools
import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Warnings that mean nothing to a run. transformers imports some of these libraries wherever they are installed.
_NOISE = {
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm_4bit_forward",
    "DeepSpeed": "Setting accelerator to CPU",
    "huggingface_hub.hf_api": "No files have been modified",
    "torchao": "Failed to load",
    "transformers.modeling_utils": "use `mean_resizing=False`",
    "torch.utils._pytree": "is an Enum subclass",
}


@contextmanager
def loading_for_good() -> Iterator[None]:
    """For imports in a process of our own. Their objects live as long as it does, so no search for cycles sees them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """triton prints a page of "leaks" for objects that are never freed. Without it, exit is spared those seconds."""
    if "triton" in sys.modules:
        gc.unfreeze()


@functools.cache
def quieten_libraries() -> None:
    for name, phrase in _NOISE.items():
        logging.getLogger(name).addFilter(functools.partial(_lacks, phrase))


def _lacks(phrase: str, record: logging.LogRecord) -> bool:
    return phrase not in record.getMessage()
