"""Telling which model this is: by its files, and for a published one by `release.json`."""

from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import Field

from plimsoll.checkpoint.run_summary import RunSummary
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.data.shards.corpus import fingerprint_of
from plimsoll.storage.contents import Contents
from plimsoll.storage.files import Frozen, Sha256, sha256_of
from plimsoll.store.exports import model_files
from plimsoll.store.layout import MANIFEST, SUMMARY

_WHAT_IS_LOADED = (".safetensors", ".bin", ".json", ".jinja", ".model", ".py")


class Position(Frozen):
    """The likeliest next tokens at one position of the trial text."""

    token: int
    candidates: list[int] = Field(min_length=1)
    logits: list[float]


class Release(Contents):
    """A published model's files, and what a correct copy of it computes."""

    FILE: ClassVar[str] = "release.json"

    manifest_sha256: Sha256
    """Of the checkpoint that the weights come from."""
    text: str
    positions: list[Position] = Field(min_length=1)
    """In fp32 on a CPU, from the model as it was before it was exported."""


@dataclass(frozen=True)
class ModelIdentity:
    files: str
    """A hash of the weights, the configuration and the tokenizer as they lie here."""
    origin: str
    """That of the checkpoint's manifest, which all its exports share. For a model from elsewhere, `files` again."""

    @classmethod
    def of(cls, saved: SavedModel) -> Self:
        if saved.manifest is not None:
            manifest = sha256_of(saved.folder / MANIFEST)
            return cls(manifest, manifest)
        names = [name for name in (*model_files(saved.folder), Release.FILE) if name.endswith(_WHAT_IS_LOADED)]
        paths = [saved.folder / name for name in names]
        files = fingerprint_of({path.name: sha256_of(path) for path in paths if path.exists()})
        summary = saved.folder / SUMMARY
        return cls(files, RunSummary.read(summary).manifest_sha256 if summary.exists() else files)
