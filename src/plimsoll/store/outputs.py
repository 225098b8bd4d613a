"""What a run writes for its user, beside its checkpoints: making way for it, `probe.json` and `final/`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from plimsoll.config.settings import REPEATABLE, Settings, flag
from plimsoll.errors import InputError
from plimsoll.storage.contents import BLANK_SEAL, sealed
from plimsoll.storage.files import write_atomically
from plimsoll.storage.ownership import Receipt, followed, is_users, movable, replacing_folder, set_aside
from plimsoll.store.exports import MODEL_SETTINGS, model_files
from plimsoll.store.layout import (
    ADAPTERS,
    CHECKPOINTS,
    EVENTS,
    FINAL,
    METRICS,
    MODEL_CONFIG,
    OWNER,
    POINTER,
    PROBE,
    REPORT,
    SEGMENTS,
    SUMMARY,
)
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import has_events, users_lines

_UNSEALED_PROBE = (
    "format micro_tokens estimate_bytes limit_bytes headroom batching grad_ckpt loss_chunk longest_sample parts "
    "trials seconds"
)
"""The keys of a `probe.json` from before they were sealed."""


def require_no_foreign_files(store: LocalStore) -> None:
    """A run would overwrite them, and one may even be its data."""
    if store.catalogue().holds_a_run or has_events(store.root):
        return
    taken = [name for name in (METRICS, EVENTS, REPORT, FINAL) if _has_content(store.root / name)]
    if taken := taken + [PROBE] * _is_users_probe(store.root / PROBE):
        raise InputError(
            f"{store.root} holds no run, but has {' and '.join(taken)}, which a run would overwrite.",
            "Give another --out.",
        )


def require_inputs_to_stay(store: LocalStore, given: Settings) -> None:
    """Of a new run: nothing that it reads may be among what it moves aside or replaces."""
    stored = _run_files(store)
    doomed = [store.root / name for name in (FINAL, REPORT, EVENTS, METRICS, PROBE, *stored)]
    inputs = [(setting, getattr(given, setting)) for setting in MODEL_SETTINGS]
    inputs += [(setting, name) for setting in REPEATABLE for name in getattr(given, setting) or ()]
    for setting, name in inputs:
        path = Path(name or "").expanduser()
        is_the_run = setting in ("warmstart_from", "ref_model") and stored and followed(path) == followed(store.root)
        if name and (is_the_run or any(_lies_in(path, each) for each in doomed)):
            raise InputError(
                f"{flag(setting)} {name} is part of {store.root}, and a new run there would move it aside.",
                "Give another --out.",
            )


def require_no_model_in(root: Path) -> None:
    """Or one name would mean the old model to transformers, and the new one to Plimsoll."""
    if (root / MODEL_CONFIG).exists() and any((*root.glob("*.safetensors"), *root.glob("pytorch_model*.bin"))):
        raise InputError(
            f"{root} holds a model. A run there would not replace it, so whoever loaded {root} would get the old one.",
            f"Give an --out of the run's own. The trained model will be in its {FINAL}/.",
        )


def note_adapter(base: Path, adapter: Path) -> None:
    """An adapter holds none of its base. If that is a run's `final/`, the run has to know not to replace it."""
    for final in {Path(os.path.normpath(base.absolute())), followed(base)}:
        # Where this cannot be written, neither can a new `final/`.
        with suppress(OSError):
            if final.name == FINAL and (final.parent / POINTER).exists():
                with (final.parent / ADAPTERS).open("a") as file:
                    file.write(json.dumps({"adapter": str(adapter.absolute()), "base": str(final.parent)}) + "\n")


def require_no_adapter_on_final(root: Path) -> None:
    if _has_content(root / FINAL) and (adapters := ", ".join(dict.fromkeys(_adapters_on(root)))):
        raise InputError(
            f"Training in {root} would replace its {FINAL}/, without which the adapter in {adapters} is of no use.",
            f"Give another --out, with --resume {root} to go on with this run there. "
            f"If the adapter is merged or no longer needed, delete {root / ADAPTERS}.",
        )


def _adapters_on(root: Path) -> Iterator[str]:
    """Those that are still there, and load their base from this very folder, not from one that it is a copy of."""
    for line in (root / ADAPTERS).read_bytes().splitlines() if (root / ADAPTERS).exists() else ():
        with suppress(OSError, ValueError, LookupError, TypeError):
            note = json.loads(line)
            if Path(note["adapter"]).exists() and root.samefile(note["base"]):
                yield note["adapter"]


def make_way(store: LocalStore) -> None:
    """For a new run. What an earlier one has left is set aside, and not deleted."""
    root, stored = store.root, _run_files(store)
    if has_events(root) and not (stored or _has_content(root / FINAL)):
        # A launch that died before its first checkpoint has left nothing worth keeping.
        edited = {METRICS: users_lines(root / METRICS), REPORT: is_users(root / REPORT)}
        for name in (METRICS, REPORT, EVENTS):
            if not edited.get(name):
                followed(root / name).unlink(missing_ok=True)
    # The pointer goes last. Until then a kill leaves an error to look into, and not a silent step 0.
    taken = [name for name in (REPORT, EVENTS, METRICS) if _has_content(root / name)]
    taken += [name for name in stored if (root / name).exists()]
    moved = [each for name in taken for each in movable(root, name) if Path(each).name != OWNER]
    set_aside(root, [*_earlier_export(root), *moved])


@contextmanager
def replacing_final(store: LocalStore, run_id: str) -> Iterator[Path]:
    """Gives the folder to export to."""
    final = store.root / FINAL
    # An adapter that is no longer where it was may only have moved, and still need its base.
    notes = [ADAPTERS] * (store.root / ADAPTERS).exists()
    if notes or (final.is_dir() and run_id_in(store.read(f"{FINAL}/{SUMMARY}")) not in (None, run_id)):
        set_aside(store.root, [*_earlier_export(store.root), *notes])
    with replacing_folder(final, model_files(final), last=(MODEL_CONFIG, SUMMARY)) as partial:
        yield partial


def write_probe(store: LocalStore, content: bytes) -> None:
    if _is_users_probe(store.root / PROBE):
        set_aside(store.root, [PROBE])
    with_seal = json.dumps(json.loads(content) | {"seal": BLANK_SEAL}, indent=2) + "\n"
    write_atomically(followed(store.root / PROBE), sealed(with_seal.encode()))


def run_id_in(summary: bytes | None) -> object:
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(summary or b"")["run_id"]
    return None


def _run_files(store: LocalStore) -> tuple[str, ...]:
    return (SEGMENTS, CHECKPOINTS, POINTER) if store.catalogue().holds_a_run else ()


def _earlier_export(root: Path) -> list[str]:
    """Behind a link, only the model is the run's."""
    if not _has_content(root / FINAL):
        return []
    own = {FINAL, *(f"{FINAL}/{name.partition('/')[0]}" for name in (Receipt.FILE, *model_files(root / FINAL)))}
    return [name for name in movable(root, FINAL) if name in own]


def _is_users_probe(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        if list(json.loads(path.read_bytes())) == _UNSEALED_PROBE.split():
            return False
    return is_users(path)


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def _lies_in(path: Path, place: Path) -> bool:
    """By its name or by where it leads: either would be gone."""
    by_name = followed(path.absolute().parent) / path.name
    return any(each.is_relative_to(followed(place)) for each in (by_name, followed(path)))
