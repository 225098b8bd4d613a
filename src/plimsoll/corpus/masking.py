"""`plimsoll audit`: masking the rows of a built mix that overlap with benchmarks. The shards stay as they are."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from plimsoll.corpus.mix_folder import MASK_FOLDER, changing, save
from plimsoll.corpus.overlap import BenchmarkIndex, Match, Overlaps
from plimsoll.corpus.recipe import SourceSpec
from plimsoll.corpus.workers import Workers
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.shards.mix import Mask, as_mask, read_manifest, read_mask, require_intact, training_files
from plimsoll.data.shards.mix_manifest import PARTS, TOKENIZER_FOLDER, Amount, MixManifest, MixSplit, SplitName
from plimsoll.errors import InputError
from plimsoll.storage.contents import ProgressCallback, entry_of, silently
from plimsoll.storage.files import write_atomically

_TASK_TOKENS = 1 << 17
_LEAD_IN_TOKENS = 256


class _Task(NamedTuple):
    part: SplitName
    lines: npt.NDArray[np.int64]
    """(row, start in the stream, length) for each row, as in a mask."""


def audit_mix(
    folder: Path,
    benchmarks: Sequence[SourceSpec],
    reset: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    progress: ProgressCallback = silently,
) -> MixManifest:
    """Add to the masks of earlier audits, or with `reset` replace them. Gives the manifest that results."""
    # Before the lock, which would make a folder of a mistyped name.
    read_manifest(folder)
    index = BenchmarkIndex(benchmarks, "masked")
    with nullcontext() if dry_run else changing(folder):
        manifest = read_manifest(folder)
        require_intact(folder, training_files(manifest), progress)
        overlaps, found = _scan(folder, manifest, index, workers, progress) if benchmarks else (Overlaps(), {})
        masks = {}
        for part in PARTS:
            earlier = None if reset else manifest.parts[part].mask
            masks[part] = as_mask([*found.get(part, ()), *(read_mask(folder / earlier) if earlier else ())])
        audited = _with_counts(_with_masks(manifest, masks), index, overlaps, reset)
        if dry_run:
            return audited
        if not audited.total_kept("train").rows:
            raise InputError(
                "Every training row overlaps with the benchmarks, so nothing is masked.",
                "Check that no benchmark is one of the mix's own sources.",
            )
        for part in PARTS:
            if name := audited.parts[part].mask:
                write_atomically(folder / name, masks[part].tobytes())
        return save(folder, audited)


class _RowMatcher:
    def __init__(self, folder: Path, manifest: MixManifest, index: BenchmarkIndex) -> None:
        self._tokenizer = load_tokenizer(str(folder / TOKENIZER_FOLDER))
        self._index = index
        self._files = {part: manifest.open(folder, part) for part in PARTS}

    def tasks(self) -> Iterator[_Task]:
        for part, files in self._files.items():
            for slab in files.index():
                cuts = np.flatnonzero(np.diff(slab[:, 1] // _TASK_TOKENS)) + 1
                yield from (_Task(part, lines) for lines in np.split(slab[:, :3], cuts))

    def __call__(self, task: _Task) -> list[list[Match]]:
        return [self._matches(task.part, start, start + length) for _, start, length in task.lines.tolist()]

    def _matches(self, part: SplitName, start: int, stop: int) -> list[Match]:
        first = max(0, start - _LEAD_IN_TOKENS)
        tokens = self._files[part].read(first, stop).tokens.tolist()
        before, own = tokens[: start - first], tokens[start - first :]
        continues = before and before[-1] != self._tokenizer.eos_token_id
        return self._index.matches(self._tokenizer.decode(own), self._tokenizer.decode(before) if continues else "")


def _scan(
    folder: Path, manifest: MixManifest, index: BenchmarkIndex, worker_count: int | None, progress: ProgressCallback
) -> tuple[Overlaps, dict[SplitName, list[list[int]]]]:
    matcher, overlaps, done = _RowMatcher(folder, manifest, index), Overlaps(), 0
    found: dict[SplitName, list[list[int]]] = {part: [] for part in PARTS}
    tokens = sum(shard.tokens for part in manifest.parts.values() for shard in part.shards)
    with Workers(matcher, worker_count) as workers:
        for task, results in workers.map(matcher.tasks()):
            lines = task.lines[[bool(matches) for matches in results]]
            found[task.part] += lines.tolist()
            for source, matches in zip(_sources(manifest.parts[task.part], lines), filter(None, results), strict=True):
                overlaps.add(source, matches)
            done += int(task.lines[:, 2].sum())
            progress("Comparing", done, tokens)
    return overlaps, found


def _sources(part: MixSplit, lines: Mask) -> list[str]:
    """The source of each row."""
    ends = list(itertools.accumulate(shard.rows for shard in part.shards))
    return [part.shards[shard].source for shard in np.searchsorted(ends, lines[:, 0], side="right")]


def _with_masks(manifest: MixManifest, masks: dict[SplitName, Mask]) -> MixManifest:
    files = {name: entry for name, entry in manifest.files.items() if not name.startswith(f"{MASK_FOLDER}/")}
    parts = {}
    for name, mask in masks.items():
        part, entry = manifest.parts[name], entry_of(mask.tobytes())
        masked: dict[str, Amount] = {}
        for source, length in zip(_sources(part, mask), mask[:, 2].tolist(), strict=True):
            masked[source] = masked.get(source, Amount()) + Amount(rows=1, tokens=length)
        # Named by content, so that the old manifest stays true until the new one has replaced it.
        path = f"{MASK_FOLDER}/{name}-{entry.sha256[:16]}.mask" if masked else None
        parts[name] = MixSplit(shards=part.shards, mask=path, masked=masked)
        files |= {path: entry} if path else {}
    return manifest.model_copy(update={"parts": parts, "files": files})


def _with_counts(manifest: MixManifest, index: BenchmarkIndex, overlaps: Overlaps, reset: bool) -> MixManifest:
    """A benchmark that is audited again keeps its one entry."""
    earlier = [each for each in manifest.benchmarks if not (reset and each.treatment == "masked")]
    counts = {(each.sha256, each.treatment): each for each in [*earlier, *index.counts(overlaps)]}
    return manifest.model_copy(update={"benchmarks": list(counts.values())})
