"""`release.json`: a published model's files, and what a correct copy of it computes."""

from typing import ClassVar

from pydantic import Field

from plimsoll.storage.contents import Contents
from plimsoll.storage.files import Frozen, Sha256


class Position(Frozen):
    """The likeliest next tokens at one position of the trial text."""

    token: int
    candidates: list[int] = Field(min_length=1)
    logits: list[float]


class Release(Contents):
    FILE: ClassVar[str] = "release.json"

    manifest_sha256: Sha256
    """Of the checkpoint that the weights come from."""
    text: str
    positions: list[Position] = Field(min_length=1)
    """In fp32 on a CPU, from the model as it was before it was exported."""
