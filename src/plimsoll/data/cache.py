"""Tokenizing a file once: shards are cached under a key that covers the content, the tokenizer and the settings."""

import hashlib
import itertools
import json
import logging
import os
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from plimsoll.data.encode import Encoder
from plimsoll.data.readers import check_readable, read_examples
from plimsoll.data.rows import FieldNames, Text
from plimsoll.data.sample import Sample
from plimsoll.data.shards import SHARD_MANIFEST, Census, ShardManifest, ShardWriter
from plimsoll.data.tokenizer import tokenizer_sha
from plimsoll.errors import InputError
from plimsoll.store.files import aside, move_into_place, sha256_of, sweep
from plimsoll.store.records import DamageError

log = logging.getLogger(__name__)

# Raise this with any change to what a file is turned into, or old shards will go on being used.
_ENCODING_VERSION = 1


@dataclass(frozen=True)
class Recipe:
    """The settings that decide what is stored."""

    seq_len: int
    pack: bool | None = None
    fields: FieldNames = FieldNames()  # noqa: RUF009 (it is immutable)


def cache_folder(chosen: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plimsoll"
    return Path(chosen or os.environ.get("PLIMSOLL_CACHE") or default).expanduser().absolute()


def tokenized(path: Path, tokenizer: PreTrainedTokenizerBase, recipe: Recipe, cache: Path) -> Path:
    """The folder of the shards of `path`, which are built unless intact ones exist."""
    check_readable(path)
    try:
        home = cache / _key(path, tokenizer, recipe)
        home.mkdir(parents=True, exist_ok=True)
        folder = home / "shards"
        with FileLock(home / "lock"):
            if not _intact(folder):
                sweep(home)
                log.info("Tokenizing %s", path)
                with aside(home) as partial:
                    partial.mkdir()
                    _build(path, tokenizer, recipe, partial)
                    move_into_place(partial, folder)
    except OSError as error:
        raise InputError(
            f"Cannot tokenize {path} into {cache}: {error}.",
            "Check the permissions and the free space, or give another --cache-dir.",
        ) from None
    return folder


def _key(path: Path, tokenizer: PreTrainedTokenizerBase, recipe: Recipe) -> str:
    # The whole serialisation, not just its effect: a needless rebuild is cheap, and a stale cache is not.
    backend = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None
    parts = [_ENCODING_VERSION, sha256_of(path), path.suffix.lower(), tokenizer_sha(tokenizer), backend, asdict(recipe)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _intact(folder: Path) -> bool:
    if not folder.exists():
        return False
    try:
        for name, entry in ShardManifest.read(folder / SHARD_MANIFEST).files.items():
            entry.check(folder / name)
    except DamageError as error:
        log.warning("The tokenized data in %s is damaged (%s), so it is built again.", folder, error)
        return False
    return True


def _build(path: Path, tokenizer: PreTrainedTokenizerBase, recipe: Recipe, folder: Path) -> None:
    rows = Encoder(tokenizer).encode(read_examples(path, recipe.fields, by_line=recipe.pack is False))
    first = next(rows, None)
    if first is None:
        raise InputError(f"{path} has no rows.", "Check that it is the right file.")
    is_text = isinstance(first[1], Text)
    packed = is_text if recipe.pack is None else recipe.pack
    counts: Counter[str] = Counter()
    longest, longest_line, highest_id = 0, 0, 0
    with ShardWriter(folder, labelled=not is_text) as writer:
        for line, _, whole in itertools.chain([first], rows):
            sample = whole if packed else Sample(whole.tokens[: recipe.seq_len], whole.labels[: recipe.seq_len])
            counts["read"] += 1
            # In a packed stream, even a text's only token has something before it to be predicted from.
            if not len(sample.tokens if packed and is_text else sample.targets):
                counts["without_targets"] += 1
                continue
            writer.add(sample)
            counts["truncated"] += len(sample) < len(whole)
            highest_id = max(highest_id, int(sample.tokens.max()), int(sample.labels.max()))
            if len(sample) > longest:
                longest, longest_line = len(sample), line
        if not longest:
            raise _nothing_to_learn(path, counts["read"], recipe)
        census = Census(
            packed=packed,
            rows_read=counts["read"],
            rows_without_targets=counts["without_targets"],
            rows_truncated=counts["truncated"],
            longest=longest,
            longest_line=longest_line,
            highest_id=highest_id,
        )
        writer.finish(census)


def _nothing_to_learn(path: Path, rows: int, recipe: Recipe) -> InputError:
    return InputError(
        f"None of the {rows:,} rows of {path} has a target token within --seq-len {recipe.seq_len}.",
        "Raise --seq-len if the prompts fill it. Otherwise check that the replies are not empty or wholly masked.",
    )
