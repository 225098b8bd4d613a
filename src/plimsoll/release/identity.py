"""Telling which model this is, without loading it."""

from dataclasses import dataclass

from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.summary import RunSummary
from plimsoll.data.shards.corpus import fingerprint_of
from plimsoll.storage.files import sha256_of
from plimsoll.store.layout import MANIFEST, SUMMARY

_WHAT_IS_LOADED = (".safetensors", ".bin", ".json", ".jinja", ".model", ".py")


@dataclass(frozen=True)
class Identity:
    files: str
    """A hash of the weights, the configuration and the tokenizer as they lie here."""
    origin: str
    """That of the checkpoint's manifest, which all its exports share. For a model from elsewhere, `files` again."""

    @classmethod
    def of(cls, saved: SavedModel) -> "Identity":
        if saved.manifest is not None:
            manifest = sha256_of(saved.folder / MANIFEST)
            return cls(manifest, manifest)
        paths = [path for path in saved.folder.iterdir() if path.suffix in _WHAT_IS_LOADED and path.is_file()]
        files = fingerprint_of({path.name: sha256_of(path) for path in paths})
        summary = saved.folder / SUMMARY
        return cls(files, RunSummary.read(summary).manifest_sha256 if summary.exists() else files)
