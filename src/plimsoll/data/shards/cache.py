"""Tokenizing a source once: shards are cached under a key that covers the content, the tokenizer and the settings."""

import hashlib
import json
import logging
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.fitting import Findings, Fitter
from plimsoll.data.encoding.tokenizer import tokenizer_sha
from plimsoll.data.reading.rows import Text
from plimsoll.data.reading.source import Listing
from plimsoll.data.shards.corpus import INT32, SHARD_MANIFEST, Census, Ids, Sample, Shard, ShardManifest
from plimsoll.errors import InputError
from plimsoll.storage.files import DamageError, FileEntry, aside, move_into_place, sweep

log = logging.getLogger(__name__)
_SHARD_TOKENS = 1 << 26

FINDINGS = "findings.json"
# Raise this with any change to what a file is turned into, or old shards will go on being used.
_CACHE_VERSION = 3


class ShardWriter:
    def __init__(self, folder: Path, labelled: bool) -> None:
        self._folder = folder
        self._labelled = labelled
        self._shards: list[Shard] = []
        self._open_files = ExitStack()
        self._files: dict[str, BinaryIO] = {}
        self._rows = self._tokens = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    def add(self, sample: Sample) -> None:
        self._append("index", np.array([self._tokens, len(sample), len(sample.targets)], dtype=np.int32))
        self._append("tokens", sample.tokens)
        if self._labelled:
            self._append("labels", sample.labels)
        self._rows += 1
        self._tokens += len(sample)
        if self._tokens >= _SHARD_TOKENS:
            self._close_shard()

    def finish(self, census: Census) -> None:
        self._close_shard()
        files = {path.name: FileEntry.of(path) for path in sorted(self._folder.iterdir())}
        manifest = ShardManifest(labelled=self._labelled, shards=self._shards, files=files, census=census)
        (self._folder / SHARD_MANIFEST).write_bytes(manifest.to_bytes())

    @property
    def _name(self) -> str:
        return f"shard-{len(self._shards):05d}"

    def _append(self, kind: str, values: Ids) -> None:
        if kind not in self._files:
            self._files[kind] = self._open_files.enter_context((self._folder / f"{self._name}.{kind}").open("wb"))
        self._files[kind].write(values.astype(INT32).tobytes())

    def _close_shard(self) -> None:
        self._open_files.close()
        if self._rows:
            self._shards.append(Shard(name=self._name, rows=self._rows, tokens=self._tokens))
        self._files, self._rows, self._tokens = {}, 0, 0


def cache_folder(chosen: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plimsoll"
    return Path(chosen or os.environ.get("PLIMSOLL_CACHE") or default).expanduser().absolute()


def tokenized(listing: Listing, tokenizer: PreTrainedTokenizerBase, seq_len: int, packed: bool, cache: Path) -> Path:
    """The folder of a source's shards and `FINDINGS`, which are built unless intact ones exist."""
    try:
        home = cache / _key(listing, tokenizer, seq_len, packed)
        home.mkdir(parents=True, exist_ok=True)
        folder = home / "shards"
        with FileLock(home / "lock"):
            if not _intact(folder):
                sweep(home)
                log.info("Tokenizing %s", listing.source.name)
                with aside(home) as partial:
                    # Text needs no labels, which halves its size. Only a later row can show that it is not all text.
                    for labelled in (False, True):
                        if _build(listing, Encoder(tokenizer), seq_len, packed, labelled, partial):
                            break
                    move_into_place(partial, folder)
    except OSError as error:
        raise InputError(
            f"Cannot tokenize {listing.source.name} into {cache}: {error}.",
            "Check the permissions and the free space, or give another --cache-dir.",
        ) from None
    return folder


def _key(listing: Listing, tokenizer: PreTrainedTokenizerBase, seq_len: int, packed: bool) -> str:
    # The whole serialisation, not just its effect: a needless rebuild is cheap, and a stale cache is not.
    backend = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None
    # Packed rows are stored whole, so they serve every --seq-len.
    settings = [listing.source.skip_broken, None if packed else seq_len]
    parts = [_CACHE_VERSION, listing.fingerprint(), tokenizer_sha(tokenizer), backend, settings]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _intact(folder: Path) -> bool:
    if not folder.exists():
        return False
    try:
        Findings.read(folder / FINDINGS)
        for name, entry in ShardManifest.read(folder / SHARD_MANIFEST).files.items():
            entry.check(folder / name)
    except DamageError as error:
        log.warning("The tokenized data in %s is damaged (%s), so it is built again.", folder, error)
        return False
    return True


def _build(listing: Listing, encoder: Encoder, seq_len: int, packed: bool, labelled: bool, folder: Path) -> bool:
    """False if it meets a row that needs labels, and was to store none."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    fitter = Fitter(seq_len, packed, listing.source.skip_broken)
    with ShardWriter(folder, labelled) as writer:
        for origin, example, whole in encoder.encode(listing.examples(fitter.broken), fitter.broken):
            if not (labelled or isinstance(example, Text)):
                return False
            if sample := fitter.fit(origin, example, whole):
                writer.add(sample)
        findings = fitter.findings()
        if not findings.longest:
            raise findings.nothing_to_learn(listing.source.name, seq_len)
        writer.finish(Census(packed=packed, **findings.model_dump()))
    (folder / FINDINGS).write_bytes(findings.to_bytes())
    return True
