"""No credential goes to the Hub with a user's files."""

import mmap
import os
import re
from pathlib import Path

import huggingface_hub

from plimsoll.errors import InputError
from plimsoll.storage.ownership import followed

_NAMES = re.compile(
    r"((hf|huggingface|hub|api|access|auth|client|github|kaggle|wandb|my)[._-]?)*"
    r"(token|secrets?|credentials?|api[_-]?keys?)(\.(txt|json|toml|ya?ml|ini))?"
    r"|(.*\.)?env|\.env\..*|stored_tokens|kaggle\.json|[._]netrc|id_(rsa|dsa|ecdsa|ed25519)|.*\.pem",
    re.IGNORECASE,
)
_VARIABLES = ("HUGGING_FACE_HUB_TOKEN", "KAGGLE_API_TOKEN", "KAGGLE_KEY", "WANDB_API_KEY")
# Anything shorter is a placeholder, and could be in any text.
_SHORTEST_SECRET = 16


def is_credential(path: Path) -> bool:
    """By its name, or that of the file that it is a link to."""
    return any(_NAMES.fullmatch(name) for name in (path.name, followed(path).name))


def require_no_secret(content: Path | bytes, name: object) -> None:
    """Refused, and not left out, because the file may be one that is needed."""
    secrets = {"your Hugging Face token": huggingface_hub.get_token()}
    secrets |= {f"${variable}": os.environ.get(variable) for variable in _VARIABLES}
    for label, secret in secrets.items():
        if secret and len(secret) >= _SHORTEST_SECRET and _contains(content, secret.encode()):
            raise InputError(
                f"{name} holds {label}, which would be uploaded with it.",
                "Take it out. A program can read it from the environment, as $HF_TOKEN.",
            )


def _contains(content: Path | bytes, secret: bytes) -> bool:
    if isinstance(content, bytes):
        return secret in content
    if not content.stat().st_size:
        return False
    with content.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return mapped.find(secret) >= 0
