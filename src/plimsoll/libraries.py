"""Libraries' warnings that mean nothing to a run. transformers imports some of those wherever they are installed."""

import functools
import logging

_NOISE = {
    "DeepSpeed": "Setting accelerator to CPU",
    "huggingface_hub.hf_api": "No files have been modified",
    "torchao": "Failed to load",
    "torch.utils._pytree": "is an Enum subclass",
}


@functools.cache
def quieten_libraries() -> None:
    for name, phrase in _NOISE.items():
        logging.getLogger(name).addFilter(functools.partial(_lacks, phrase))


def _lacks(phrase: str, record: logging.LogRecord) -> bool:
    return phrase not in record.getMessage()
