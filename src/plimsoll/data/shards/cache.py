"""Tokenizing a source once: shards are cached under a key that covers the content, the tokenizer and the settings."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from plimsoll.config.given_rows import names_rows
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.fitting import Fitter, TokenizationReport
from plimsoll.data.encoding.tokenizer import tokenizer_sha
from plimsoll.data.reading.names import numbered_apart, public_name
from plimsoll.data.reading.rows import ChatOptions, PlainText, Preference, ends_a_row
from plimsoll.data.reading.source import Listing
from plimsoll.data.shards.corpus import (
    SHARD_MANIFEST,
    Corpus,
    RowKind,
    Shard,
    ShardManifest,
    Shards,
    ShardStats,
    SourceEnd,
    open_corpus,
)
from plimsoll.data.shards.preferences import LabelledRows, Pairs, stored_sides
from plimsoll.data.shards.writer import ShardWriter, int32_bytes
from plimsoll.errors import InputError
from plimsoll.storage.files import DamageError, FileEntry, aside, move_into_place, sweep
from plimsoll.storage.locks import locked

log = logging.getLogger(__name__)

FINDINGS = "findings.json"
# Raise this with any change to what a file is turned into, or old shards will go on being used.
_CACHE_VERSION = 5


class _Findings(TokenizationReport):
    files: list[str]
    """What the build called them. Runs that share the cache have the same content, under any names."""
    ends: tuple[tuple[int, int, int], ...] = ()
    """Of each source, a `SourceEnd` less its name."""

    def renamed(self, files: list[str]) -> TokenizationReport:
        names = dict(zip(self.files, files, strict=True))

        def place(text: str) -> str:
            old = max(filter(text.startswith, names), key=len, default="")
            return names.get(old, "") + text.removeprefix(old)

        first_broken = self.first_broken and place(self.first_broken)
        return self.model_copy(update={"longest_origin": place(self.longest_origin), "first_broken": first_broken})


def cache_folder(chosen: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plimsoll"
    return Path(chosen or os.environ.get("PLIMSOLL_CACHE") or default).expanduser().absolute()


def tokenized(
    listing: Listing,
    tokenizer: PreTrainedTokenizerBase,
    seq_len: int,
    packed: bool,
    cache: Path,
    chats: ChatOptions | None = None,
    placeholders: Collection[int] = (),
) -> Path:
    """The folder of a source's shards and `FINDINGS`, which are built unless intact ones exist."""
    encoder = Encoder(tokenizer, chats, placeholders)
    try:
        home = cache / _key(listing, tokenizer, encoder, seq_len, packed)
        # Tokens can be read as well as the rows that they came from.
        is_private = any(names_rows(file.name) for file in listing.files)
        home.mkdir(0o700 if is_private else 0o777, parents=True, exist_ok=True)
        folder = home / "shards"
        with locked(home / "lock"):
            if not _intact(folder):
                sweep(home)
                log.info("Tokenizing %s", listing.source.name)
                with aside(home) as partial:
                    # Text needs no labels, which halves its size. Only a later row can show that it is not all text.
                    for labelled in (False, True):
                        if _build(listing, encoder, seq_len, packed, labelled, partial):
                            break
                    move_into_place(partial, folder)
    except OSError as error:
        raise InputError(
            f"Cannot tokenize {listing.source.name} into {cache}: {error}.",
            "Check the permissions and the free space, or give another --cache-dir.",
        ) from None
    return folder


def open_tokenized(folder: Path, listing: Listing, name: str, seq_len: int) -> tuple[Corpus, TokenizationReport]:
    """What `tokenized` has built of `listing`, with its warnings given under `name`."""
    shards, report = Shards(folder), _Findings.read(folder / FINDINGS).renamed([file.name for file in listing.files])
    for warning in report.warnings(seq_len, shards.manifest.stats.packed):
        log.warning("%s: %s", name, warning)
    if shards.tokens < 2:
        raise InputError(f"{name} has only one token.", "Check that it is the right file.")
    if (fields := listing.source.fields).are_preferences:
        return (Pairs if fields.feedback == "pairs" else LabelledRows)(shards), report
    return open_corpus(shards, seq_len), report


def source_ends(folder: Path, listing: Listing) -> list[SourceEnd]:
    """Of what `tokenized` has built. The cache may have a lone source from before ends were noted."""
    findings, shards = _Findings.read(folder / FINDINGS), Shards(folder)
    ends = findings.ends or [(shards.rows, shards.tokens, findings.rows_read)]
    names = numbered_apart(public_name(each.source.name) for each in listing.by_source)
    return [SourceEnd(name, *end) for name, end in zip(names, ends, strict=True)]


def _key(listing: Listing, tokenizer: PreTrainedTokenizerBase, encoder: Encoder, seq_len: int, packed: bool) -> str:
    # The whole serialisation, not just its effect: a needless rebuild is cheap, and a stale cache is not.
    backend = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None
    # Packed rows are stored whole, so they serve every --seq-len.
    settings = [listing.source.skip_broken, None if packed else seq_len, tokenizer.chat_template]
    settings += [encoder.options.model_dump(), encoder.placeholders, listing.source.split_version]
    settings += [listing.source.fields.feedback]
    settings += map(listing.marked_rows, listing.files)
    settings += [[len(each.files) for each in listing.by_source]] if listing.joins else []
    parts = [_CACHE_VERSION, listing.fingerprint(), tokenizer_sha(tokenizer), backend, settings]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _intact(folder: Path) -> bool:
    if not folder.exists():
        return False
    try:
        _Findings.read(folder / FINDINGS)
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
    fitter, ends = Fitter(seq_len, packed, listing.source.skip_broken), []
    with ShardWriter(folder) as writer:
        for source in listing.by_source:
            if (read := _store(source, encoder, fitter, writer, labelled)) is None:
                return False
            shards = [Shard(name=each.name, rows=each.rows, tokens=each.tokens) for each in writer.sync()]
            ends.append((sum(each.rows for each in shards), sum(each.tokens for each in shards), read))
    findings = _Findings(**dict(fitter.findings()), files=[file.name for file in listing.files], ends=tuple(ends))
    if not findings.longest:
        raise findings.nothing_to_learn(listing.source.name, seq_len)
    files = {path.name: FileEntry.of(path) for path in sorted(folder.iterdir())}
    stats = ShardStats(packed=packed, **findings.model_dump())
    manifest = ShardManifest(labelled=labelled, shards=shards, files=files, stats=stats)
    (folder / SHARD_MANIFEST).write_bytes(manifest.to_bytes())
    (folder / FINDINGS).write_bytes(findings.to_bytes())
    return True


def _store(source: Listing, encoder: Encoder, fitter: Fitter, writer: ShardWriter, labelled: bool) -> int | None:
    """Gives the number of its rows, or `None` at one that needs labels if none are stored."""
    rows, last_read, last_stored = 0, None, None
    for origin, example, whole in encoder.encode(source.examples(fitter.broken), fitter.broken):
        if not (labelled or isinstance(example, PlainText)):
            return None
        rows, last_read = rows + (example is not last_read and ends_a_row(example)), example
        if sample := fitter.fit(origin, example, whole):
            follows = not example.opens if isinstance(example, PlainText) else origin is last_stored
            is_judged = isinstance(example, Preference)
            for row, kind in stored_sides(sample) if is_judged else [(sample, RowKind.of(example, follows))]:
                labels = int32_bytes(row.labels) if labelled else None
                writer.add(int32_bytes(row.tokens), labels, len(row.targets), kind)
            last_stored = origin
    return rows
