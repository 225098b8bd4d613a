"""From whatever a user calls a trained model to its files: a run, a checkpoint, an export, or a Hub repo of either."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.tensors import optimizer_files
from plimsoll.data.shards.cache import cache_folder
from plimsoll.errors import CheckpointError, InputError, first_line
from plimsoll.model.lora import ADAPTER_CONFIG
from plimsoll.storage.files import DamageError, FileEntry, aside, move_into_place, write_atomically
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Manifest, Reference, Stored, first_intact
from plimsoll.store.layout import FINAL, MANIFEST, POINTER
from plimsoll.store.local import LocalStore
from plimsoll.store.runs import open_store

_FIX = "Give a run's folder, a checkpoint, a folder that transformers loads, or a Hub repo as OWNER/NAME."
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]


def open_model(where: str | Path, trust_remote_code: bool = False) -> SavedModel:
    """Of a run, its newest intact checkpoint. The optimizer's state is neither read nor downloaded."""
    folder = Path(where).expanduser()
    is_remote = not folder.is_dir()
    if is_remote:
        folder = _top_level_of_repo(str(where))
    if (folder / POINTER).exists() or LocalStore(folder).catalogue().holds_a_run:
        store = open_store(where)
        catalogue = store.catalogue()
        # --prune leaves a finished run with nothing but its export.
        if catalogue.checkpoints or not (folder / FINAL).is_dir():
            found = first_intact(catalogue.candidates(), lambda each: _obtain(store, each.reference), store.name)
            return SavedModel(*found, trust_remote_code)
        folder /= FINAL
    elif (folder / "progress.json").exists():
        try:
            return SavedModel(folder, _checked(folder, Manifest.read(folder / MANIFEST)), trust_remote_code)
        except DamageError as error:
            raise CheckpointError(f"The checkpoint {folder} is damaged: {error}.", "Give another.") from None
    if not any((folder / name).exists() for name in ("config.json", ADAPTER_CONFIG)):
        raise InputError(f"{where} holds no trained model.", _FIX)
    return SavedModel(folder, None, trust_remote_code)


def _top_level_of_repo(name: str) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_MODEL_FILES, ignore_patterns="*/*"))
    except HFValidationError:
        raise InputError(f"{name} is neither a folder nor the name of a Hub repo.", _FIX) from None
    except Exception as error:  # The library's errors have no common base.
        raise InputError(f"{name} is no folder, and the Hub does not give it: {first_line(error)}", _FIX) from None


def _obtain(store: Store[Any], reference: Reference) -> tuple[Path, Manifest]:
    stored = store.stored(reference)
    folder = store.root / stored.path if isinstance(store, LocalStore) else _download(store, stored)
    return folder, _checked(folder, stored.manifest)


def _download(store: Store[Any], stored: Stored) -> Path:
    folder = cache_folder(None) / "models" / stored.manifest_sha256
    for name, entry in _without_optimizer(stored.manifest).items():
        if not (folder / name).exists() or FileEntry.of(folder / name) != entry:
            with aside((folder / name).parent) as partial:
                store.copy(f"{stored.path}/{name}", entry, partial)
                move_into_place(partial, folder / name)
    write_atomically(folder / MANIFEST, store.read(f"{stored.path}/{MANIFEST}") or b"")
    return folder


def _checked(folder: Path, manifest: Manifest) -> Manifest:
    manifest.require_whole()
    for name, entry in _without_optimizer(manifest).items():
        entry.check(folder / name)
    return manifest


def _without_optimizer(manifest: Manifest) -> dict[str, FileEntry]:
    unwanted = optimizer_files(manifest)
    return {name: entry for name, entry in manifest.files.items() if name not in unwanted}
