"""Training on a mix: finding it, in a folder or on the Hub, and reading it with its masks honoured.

A mask holds (row, start in the stream, length) for each excluded row, in order, as little-endian int64.
"""

import bisect
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import numpy.typing as npt

from plimsoll.data.reading.source import is_hub_name
from plimsoll.data.shards.corpus import (
    INT32,
    Corpus,
    Entry,
    Ids,
    Numbers,
    Sample,
    SourceEnd,
    StoredRow,
    TokenFiles,
    Windows,
    content_of,
    fingerprint_of,
)
from plimsoll.data.shards.excerpt import Excerpt, edges_around
from plimsoll.data.shards.mix_manifest import BUILD_FOLDER, PARTS, TOKENIZER_FOLDER, MixManifest, MixShard, SplitName
from plimsoll.errors import CheckpointError, InputError
from plimsoll.storage.contents import ProgressCallback, damage_in, described, silently
from plimsoll.storage.files import DamageError, FileEntry, write_atomically
from plimsoll.storage.locks import locked

log = logging.getLogger(__name__)

Mask = npt.NDArray[np.int64]

# A piece of a text has about 16,000 characters, which no tokenizer turns into fewer tokens than this.
_SHORTEST_PIECE = 256


def find_mix(name: str, cache: Path, revision: str | None = None, patience: float = 60) -> Path | None:
    """The folder of the mix called `name`, every byte of it just verified, or `None` if that is not a mix.

    A mix on the Hub is downloaded into `cache`. One process of a machine does this, and all may then open a `Mix`.
    """
    if not is_hub_name(name):
        path = Path(name).expanduser()
        return _verified(path.parent if path.name == MixManifest.FILE else path)
    try:
        return _from_hub(name, cache / "mixes" / name.replace("/", "--"), revision or "main", patience)
    except DamageError as error:
        raise CheckpointError(f"The mix {name} is damaged: {error}.", "Its owner has to publish it again.") from None
    except OSError as error:
        raise InputError(
            f"Cannot download {name} into {cache}: {error}.",
            "Check the permissions and the free space, or give another --cache-dir.",
        ) from None


def is_mix(folder: Path) -> bool:
    """Finished or not."""
    return any((folder / sign).exists() for sign in (MixManifest.FILE, BUILD_FOLDER))


def read_manifest(folder: Path) -> MixManifest:
    if not (folder / MixManifest.FILE).exists():
        if (folder / BUILD_FOLDER).is_dir():
            raise InputError(f"The mix in {folder} is not finished.", "Run its `plimsoll mix` command again.")
        raise InputError(f"{folder} is not a mix: it has no {MixManifest.FILE}.", "Give the --out of `plimsoll mix`.")
    try:
        return MixManifest.read(folder / MixManifest.FILE)
    except DamageError as error:
        raise _damaged(folder, str(error)) from None


def require_intact(folder: Path, files: Mapping[str, FileEntry], progress: ProgressCallback = silently) -> None:
    if damage := damage_in(folder, files, progress):
        raise _damaged(folder, *damage.values())


def _damaged(folder: Path, *problems: str) -> CheckpointError:
    return CheckpointError(
        f"The mix in {folder} is damaged: {'; '.join(problems)}.", "Copy it again, or delete it and build it again."
    )


def training_files(manifest: MixManifest) -> dict[str, FileEntry]:
    tokenizer = {name: entry for name, entry in manifest.files.items() if name.startswith(f"{TOKENIZER_FOLDER}/")}
    return tokenizer | {name: entry for part in PARTS for name, entry in manifest.files_of(part).items()}


def as_mask(lines: npt.ArrayLike = ()) -> Mask:
    """In order, and with each row once."""
    return np.unique(np.asarray(lines, dtype="<i8").reshape(-1, 3), axis=0)


def read_mask(path: Path) -> Mask:
    return np.fromfile(path, dtype="<i8").reshape(-1, 3)


class _TextWithoutKinds(TokenFiles):
    """A mix of format 1 does not say which rows are pieces. But only the last piece of a text ends in an EOS."""

    def __init__(self, folder: Path, shards: Sequence[MixShard]) -> None:
        super().__init__(folder, shards)
        self._sources = [shard.source for shard in shards]

    def _are_pieces(self, lines: Numbers) -> npt.NDArray[np.bool_]:
        rows = lines[:, 0].tolist()
        lengths_before = [self.locate(rows[0] - 1)[1].length if rows[0] else 0, *lines[:-1, 2].tolist()]
        pairs = zip(rows, lengths_before, strict=True)
        return np.array([length >= _SHORTEST_PIECE and self._goes_on(row - 1) for row, length in pairs])

    def _goes_on(self, row: int) -> bool:
        start, entry = self.locate(row)
        own, next_ = (self._sources[bisect.bisect_right(self._first_row, each) - 1] for each in (row, row + 1))
        is_plain, end = entry.targets == entry.length - 1, start + entry.length
        return own == next_ and is_plain and int(self.read(end - 1, end).tokens[0]) != self._eos

    @cached_property
    def _eos(self) -> int:
        # Imported late, so that verifying or publishing a mix needs no torch.
        from plimsoll.data.encoding.tokenizer import load_tokenizer

        return int(load_tokenizer(str(self._folder / TOKENIZER_FOLDER)).eos_token_id)


class MaskedStream(Excerpt):
    """The tokens of the kept rows, end to end."""

    def __init__(self, files: TokenFiles, mask: Mask, content: dict[str, str]) -> None:
        super().__init__(files, edges_around(mask[:, 1], mask[:, 2], files.tokens), content)
        self.files, self.mask = files, mask


class MaskedRows(Corpus):
    """The kept rows, truncated at `seq_len`. A row that truncation leaves without a target is left out too."""

    packed = False

    def __init__(self, stream: MaskedStream, seq_len: int) -> None:
        files, mask = stream.files, stream.mask
        self._files, self._seq_len = files, seq_len
        self.longest = self.truncated = self._tokens = 0
        excluded = [mask[:, 0]]
        for slab in files.index():
            first, stop = mask[:, 0].searchsorted([slab[0, 0], slab[-1, 0] + 1])
            excluded.append(self._survey(np.delete(slab, mask[first:stop, 0] - slab[0, 0], axis=0)))
        self._gaps = gaps = np.sort(np.concatenate(excluded))
        self._kept_before_gap = gaps - np.arange(len(gaps))
        self.size = files.rows - len(gaps)
        self.without_targets = len(gaps) - len(mask)
        self.fingerprint = fingerprint_of(stream.content, "rows", self.longest, self.size)

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        kept = np.asarray(positions, dtype=np.int64)
        return [self._entry(row) for row in (kept + self._kept_before_gap.searchsorted(kept, side="right")).tolist()]

    def read(self, entry: Entry) -> Sample:
        start, _ = self._files.locate(entry.number)
        return self._files.read(start, start + entry.length)

    @property
    def tokens(self) -> int:
        return self._tokens

    def lengths(self) -> Ids:
        stored = np.concatenate([slab[:, 2].astype(INT32) for slab in self._files.index()])
        return np.delete(stored, self._gaps).clip(max=self.longest)

    def scan(self) -> Iterator[StoredRow]:
        gaps = map(int, self._gaps)
        gap = next(gaps, None)
        for row in self._files.scan():
            if row.number == gap:
                gap = next(gaps, None)
            else:
                yield row._replace(tokens=row.tokens[: self._seq_len])

    def _entry(self, row: int) -> Entry:
        start, entry = self._files.locate(row)
        return entry if entry.length <= self._seq_len else Entry(row, self._seq_len, self._targets_within(start))

    def _targets_within(self, start: int) -> int:
        return self._files.count_labels(start + 1, start + self._seq_len)

    def _survey(self, slab: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        """Add a slab of the index to the totals, and give its rows that have no target."""
        rows, starts, lengths, targets, _ = slab.T
        useful = targets > 0
        # Only a row with enough positions that are not targets to fill the length needs its labels read.
        for doubtful in np.flatnonzero(useful & (lengths - targets >= self._seq_len)):
            useful[doubtful] = self._targets_within(int(starts[doubtful])) > 0
        kept = np.minimum(lengths[useful], self._seq_len)
        self._tokens += int(kept.sum())
        self.longest = max(self.longest, int(kept.max(initial=0)))
        self.truncated += int(np.count_nonzero(lengths[useful] > self._seq_len))
        targetless: npt.NDArray[np.int64] = rows[~useful]
        return targetless


class Mix:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.manifest = read_manifest(folder)
        self.tokenizer = str(folder / TOKENIZER_FOLDER)
        """What to load its tokenizer from."""

    def require_tokenizer(self, shas: set[str], name: str) -> None:
        """Refuse to be read as the ids of another tokenizer than its own."""
        if self.manifest.tokenizer_sha not in shas:
            raise InputError(
                f"The mix was tokenized with {self.manifest.tokenizer}, and the tokenizer of {name} differs from that.",
                "Build the mix with the model's --tokenizer, or use a model that has the mix's.",
            )

    def stream(self, part: SplitName) -> MaskedStream:
        manifest, folder = self.manifest, self._folder
        mask, shards = manifest.parts[part].mask, manifest.parts[part].shards
        # Only text comes in pieces, and a mix that has any is packed by default.
        has_unmarked_pieces = manifest.pack and not all(shard.has_kinds for shard in shards)
        return MaskedStream(
            _TextWithoutKinds(folder, shards) if has_unmarked_pieces else manifest.open(folder, part),
            as_mask() if mask is None else read_mask(folder / mask),
            content_of(manifest.files_of(part)),
        )

    def source_ends(self, part: SplitName) -> list[SourceEnd]:
        ends, rows, tokens = dict[str, SourceEnd](), 0, 0
        for shard in self.manifest.parts[part].shards:
            rows, tokens = rows + shard.rows, tokens + shard.tokens
            ends[shard.source] = SourceEnd(shard.source, rows, tokens)
        return list(ends.values())

    def training(self, seq_len: int, pack: bool | None = None) -> Corpus:
        """Unless told otherwise, packed if any source is plain text."""
        corpus = self._corpus("train", seq_len, pack)
        if corpus is None:
            raise InputError(
                f"No row of the mix in {self._folder} has a target token within --seq-len {seq_len}.",
                "Raise --seq-len, or use --pack.",
            )
        return corpus

    def validation(self, seq_len: int, pack: bool | None = None) -> Corpus | None:
        """`None` if nothing was held out."""
        return self._corpus("val", seq_len, pack)

    def _corpus(self, part: SplitName, seq_len: int, pack: bool | None) -> Corpus | None:
        stream = self.stream(part)
        if stream.tokens < 2:
            return None
        if self.manifest.pack if pack is None else pack:
            return Windows(stream, seq_len)
        rows = MaskedRows(stream, seq_len)
        if rows.without_targets:
            why = f"no target lies within --seq-len {seq_len}"
            log.warning("%d of the mix's %s/ rows are left out, because %s.", rows.without_targets, part, why)
        if rows.truncated:
            log.warning("%d of the mix's %s/ rows are truncated at --seq-len %d.", rows.truncated, part, seq_len)
        return rows if rows.size else None


def _verified(folder: Path) -> Path | None:
    if not is_mix(folder):
        return None
    require_intact(folder, training_files(read_manifest(folder)))
    return folder


def _from_hub(name: str, home: Path, revision: str, patience: float) -> Path | None:
    # Imported here, since a mix in a folder has no need of the Hub's client.
    from plimsoll.hub.folders import download, read_contents
    from plimsoll.hub.repo import Repo
    from plimsoll.hub.retries import MovedError, RepoMissingError

    repo = Repo(name, "dataset", revision, patience=patience)
    try:
        head = repo.head()
    except RepoMissingError:
        return None
    except MovedError:
        raise InputError(f"{name} has no revision called {revision}.", "Check --data-revision.") from None
    manifest = read_contents(repo, MixManifest, head)
    if manifest is None:
        return None
    # Other shards get another folder, so that none changes under a run. Masks are named by their content.
    masks = {part.mask for part in manifest.parts.values()}
    hashes = {file: entry.sha256 for file, entry in training_files(manifest).items() if file not in masks}
    folder = home / fingerprint_of(hashes)[:32]
    folder.mkdir(parents=True, exist_ok=True)
    with locked(home / "lock"):
        log.info("Fetching the mix %s, %s, into %s", name, described(manifest.files), folder)
        download(repo, head, manifest.files, folder)
        write_atomically(folder / MixManifest.FILE, manifest.to_bytes())
    return folder
