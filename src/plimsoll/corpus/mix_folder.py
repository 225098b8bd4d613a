"""Changing a mix's folder: one process at a time, and the manifest last."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plimsoll.corpus.overlap import NGRAM
from plimsoll.data.shards.mix import read_manifest
from plimsoll.data.shards.mix_manifest import PARTS, Amount, BenchmarkCounts, MixManifest, total
from plimsoll.errors import InputError
from plimsoll.storage.contents import Files, damage_in, entry_of
from plimsoll.storage.files import Frozen, Record, sweep
from plimsoll.storage.locks import locked
from plimsoll.storage.ownership import replace_file

AUDIT_REPORT = "audit.json"
MASK_FOLDER = "masks"
LOCK = ".lock"


class SourceOverlap(Frozen):
    left_out: Amount
    masked: Amount
    shortfall_tokens: int


class AuditReport(Record):
    """Counts only: a report that quoted a benchmark would spread it."""

    ngram: int = NGRAM
    benchmarks: list[BenchmarkCounts]
    sources: dict[str, SourceOverlap]


@contextmanager
def changing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / LOCK, timeout=0):
            sweep(folder)
            yield
    except TimeoutError:
        raise InputError(f"Another process is working on {folder}.", "Wait for it to end.") from None
    except (OSError, sqlite3.OperationalError) as error:
        raise InputError(
            f"Cannot go on with the mix in {folder}: {error}.",
            "Check the permissions and the free space. The same command then continues.",
        ) from None


def save(folder: Path, manifest: MixManifest) -> MixManifest:
    """Write the manifest with the audit's report, and then delete the masks that it no longer names."""
    written = _files_before(folder)
    files = {name: entry for name, entry in manifest.files.items() if name != AUDIT_REPORT}
    if manifest.benchmarks:
        report = _report(manifest).to_bytes()
        replace_file(folder / AUDIT_REPORT, report, written or {AUDIT_REPORT: entry_of(report)})
        files[AUDIT_REPORT] = entry_of(report)
    manifest = manifest.model_copy(update={"files": dict(sorted(files.items()))})
    replace_file(folder / MixManifest.FILE, manifest.to_bytes())
    dropped = {name: entry for name, entry in written.items() if name not in files}
    for name in dropped.keys() - damage_in(folder, dropped).keys():
        (folder / name).unlink()
    return manifest


def _files_before(folder: Path) -> Files:
    return read_manifest(folder).files if (folder / MixManifest.FILE).exists() else {}


def _report(manifest: MixManifest) -> AuditReport:
    sources = {
        source.name: SourceOverlap(
            left_out=source.contaminated,
            masked=total(manifest.parts[part].masked.get(source.name, Amount()) for part in PARTS),
            shortfall_tokens=manifest.shortfall(source),
        )
        for source in manifest.sources
    }
    return AuditReport(benchmarks=manifest.benchmarks, sources=sources)
