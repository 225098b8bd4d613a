"""Appending rows to shards, the cache's or a mix's, from exactly where an earlier build last synced them."""

import os
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from plimsoll.data.shards.corpus import Ids, RowKind
from plimsoll.data.shards.mix_manifest import MixShard
from plimsoll.storage.files import DamageError, sync

SHARD_TOKENS = 1 << 26
_INDEX_LINE = struct.Struct("<iii")


class ShardWriter:
    def __init__(self, folder: Path, subfolder: str = "", shards: Sequence[MixShard] = ()) -> None:
        """Shards are named by their paths within `folder`."""
        self._folder, self._subfolder, self._shards = folder, subfolder, list(shards)
        self._rows, self._tokens = (shards[-1].rows, shards[-1].tokens) if shards else (0, 0)
        self._open_files = ExitStack()
        self._files: list[BinaryIO] = []
        self._drop_unsynced()
        if shards:
            self._open_last()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    def add(
        self, tokens: bytes, labels: bytes | None, targets: int, kind: RowKind, source: str = "", wide: bool = True
    ) -> None:
        """Both are `int32_bytes`. With no `labels` they are the tokens. Unless `wide`, every id fits in two bytes."""
        shard, ids = self._shard_for(source, labels is not None, wide), np.frombuffer(tokens, "<i4")
        self._files[0].write(_INDEX_LINE.pack(self._tokens, len(ids), targets))
        self._files[1].write(ids.astype(shard.token_type, copy=False).data)
        if shard.labelled:
            self._files[2].write(labels or tokens)
        self._files[-1].write(bytes([kind]))
        self._rows += 1
        self._tokens += len(ids)

    def sync(self) -> list[MixShard]:
        """The shards so far, all of whose bytes will now survive a power cut."""
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
        sync(self._folder / self._subfolder)
        if self._shards:
            self._shards[-1] = self._shards[-1].model_copy(update={"rows": self._rows, "tokens": self._tokens})
        return list(self._shards)

    def _shard_for(self, source: str, labelled: bool, wide: bool) -> MixShard:
        """A source's shards are as compact as its rows so far allow: no labels, and two bytes for a token."""
        if self._shards and (last := self._shards[-1]).source == source and last.has_kinds:
            layout = (last.labelled, last.token_type == "<i4")
            labelled, wide = labelled or layout[0], wide or layout[1]
            if (labelled, wide) == layout and self._tokens < SHARD_TOKENS:
                return last
        self.sync()
        name = Path(self._subfolder, f"shard-{len(self._shards):05d}").as_posix()
        empty = MixShard(name=name, rows=0, tokens=0, source=source, labelled=labelled, has_kinds=True)
        self._shards.append(empty if wide else empty.model_copy(update={"token_type": "<u2"}))
        self._rows = self._tokens = 0
        self._open_last()
        return self._shards[-1]

    def _open_last(self) -> None:
        self._open_files.close()
        paths = (self._folder / name for name in self._shards[-1].files)
        self._files = [self._open_files.enter_context(path.open("ab")) for path in paths]

    def _drop_unsynced(self) -> None:
        sizes = {self._folder / name: size for shard in self._shards for name, size in _sizes(shard).items()}
        (self._folder / self._subfolder).mkdir(exist_ok=True)
        for path in set((self._folder / self._subfolder).glob("shard-*")) - sizes.keys():
            path.unlink()
        for path, size in sizes.items():
            if not path.exists() or path.stat().st_size < size:
                raise DamageError(f"{path} is missing or cut short")
            os.truncate(path, size)


def _sizes(shard: MixShard) -> dict[str, int]:
    of_rows = {".index": _INDEX_LINE.size * shard.rows, ".kinds": shard.rows}
    sizes = of_rows | {".tokens": np.dtype(shard.token_type).itemsize * shard.tokens, ".labels": 4 * shard.tokens}
    return {name: sizes[Path(name).suffix] for name in shard.files}


def int32_bytes(ids: Ids) -> bytes:
    return ids.astype("<i4", copy=False).tobytes()
