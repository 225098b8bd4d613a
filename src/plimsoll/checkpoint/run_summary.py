"""`run_summary.json`: what an export says of the run that made it."""

from pathlib import Path
from typing import Any

from pydantic import Field

from plimsoll.checkpoint.state import Records
from plimsoll.storage.files import DamageError, Record, sha256_of
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Manifest
from plimsoll.store.exports import settings_without_paths
from plimsoll.store.layout import FINAL, MANIFEST, SUMMARY


class RunSummary(Record):
    run_id: str
    manifest_sha256: str
    """Of the checkpoint that the weights come from."""
    parameters: int
    steps: int
    samples: int
    tokens: int
    seconds: float
    loss: float | None
    val_loss: float | None
    val_reward_accuracy: float | None = Field(default=None, exclude_if=lambda share: share is None)
    best_val_loss: float | None
    best_step: int | None
    skipped_steps: int
    oom_retries: int
    settings: dict[str, Any]


def summarise(checkpoint: Path, n_params: int) -> RunSummary:
    records = Records.read(checkpoint)
    return RunSummary(
        run_id=Manifest.read(checkpoint / MANIFEST).run_id,
        manifest_sha256=sha256_of(checkpoint / MANIFEST),
        parameters=n_params,
        steps=records.cursor.step,
        samples=records.cursor.samples_consumed - sum(skip.stop - skip.start for skip in records.cursor.skips),
        tokens=records.cursor.tokens_consumed,
        settings=settings_without_paths(records.settings.settings),
        **records.progress.model_dump(include=RunSummary.model_fields.keys() - {"format"}),
    )


def final_summary(store: Store[Any]) -> RunSummary | None:
    try:
        return RunSummary.parse(store.read(f"{FINAL}/{SUMMARY}") or b"", SUMMARY)
    except DamageError:
        return None


def exported_from(store: Store[Any]) -> str | None:
    """The hash of the manifest of the checkpoint that the run's `final/` was made from, if it has one."""
    summary = final_summary(store)
    return summary.manifest_sha256 if summary else None
