"""Keeping quiet the libraries that transformers imports wherever they are installed, whether a run uses them or not."""

import functools
import logging

_NOISE = {
    "DeepSpeed": "Setting accelerator to CPU",
    "torchao": "Failed to load",
    "torch.utils._pytree": "is an Enum subclass",
}


@functools.cache
def quieten_imports() -> None:
    for name, phrase in _NOISE.items():
        logging.getLogger(name).addFilter(functools.partial(_lacks, phrase))


def _lacks(phrase: str, record: logging.LogRecord) -> bool:
    return phrase not in record.getMessage()
