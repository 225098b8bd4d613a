"""Telling which model this is: by its files, and for a published one by `release.json`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from plimsoll.checkpoint.run_summary import RunSummary
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.trial import TextTrial
from plimsoll.data.shards.corpus import fingerprint_of
from plimsoll.storage.contents import Contents
from plimsoll.storage.files import Sha256, sha256_of
from plimsoll.store.exports import model_files
from plimsoll.store.layout import MANIFEST, SUMMARY

_WHAT_IS_LOADED = (".safetensors", ".bin", ".json", ".jinja", ".model", ".py")


class Release(Contents):
    """A published model's files, and what a correct copy of it computes."""

    FILE: ClassVar[str] = "release.json"

    format: int = Field(default=2, ge=1)
    manifest_sha256: Sha256
    """Of the checkpoint that the weights come from."""
    trial: TextTrial

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(positions := values.get("positions"), list)):
            return values
        trial = {"text": values.get("text"), "positions": positions, "text_tokens": len(positions)}
        return values | {"trial": trial | {"is_normalised": False}}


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
