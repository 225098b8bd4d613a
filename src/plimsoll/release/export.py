"""`plimsoll export`: a folder or a GGUF file that appears whole or not at all, and replaces nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from safetensors import SafetensorError

from plimsoll.config.units import format_size
from plimsoll.errors import InputError, first_line, missing_extra
from plimsoll.release.loading import using
from plimsoll.release.options import GgufType
from plimsoll.storage.files import aside, move_into_place

log = logging.getLogger(__name__)


def export_folder(
    where: str, out: Path, merge: bool = False, trust_remote_code: bool = False, step: int | None = None
) -> None:
    out = _vacant(out)
    with using(where, trust_remote_code, step) as saved:
        if out.is_relative_to(saved.folder.resolve()):
            raise InputError(f"{out} lies inside the model's own folder.", "Give an --out elsewhere.")
        with _written_aside(out) as partial:
            saved.export(partial, merge)
    what = "a LoRA adapter, which loads its base" if saved.is_adapter and not merge else "a whole model"
    log.info("%s holds %s, for transformers' from_pretrained.", out, what)


def export_gguf(
    where: str, out: Path, kind: GgufType = "f16", trust_remote_code: bool = False, step: int | None = None
) -> None:
    if find_spec("gguf") is None:
        raise missing_extra("A GGUF export", "gguf", "gguf")
    from plimsoll.release.gguf_export import write_gguf

    out = _vacant(out)
    with using(where, trust_remote_code, step) as saved, _written_aside(out) as partial:
        write_gguf(saved, partial, out.stem, kind)
    log.info("%s holds the model in %s (%s), for llama.cpp.", out, kind, format_size(out.stat().st_size))


def _vacant(out: Path) -> Path:
    out = out.resolve()
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    # A shell whose folder is replaced is left in one that no longer exists.
    if (out.exists() and not is_empty_folder) or out == Path.cwd():
        raise InputError(f"{out} exists already.", "Give a new --out, or delete that first.")
    return out


@contextmanager
def _written_aside(out: Path) -> Iterator[Path]:
    with writing(out), aside(out.parent) as partial:
        yield partial
        move_into_place(partial, _vacant(out))


@contextmanager
def writing(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        fix = "Check the path, the permissions and the free space."
        raise InputError(f"Cannot write {out}: {first_line(error)}.", fix) from None
