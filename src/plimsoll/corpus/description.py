"""A mix in words and tables, for the terminal and for its card on the Hub."""

import logging
from collections.abc import Callable, Sequence

import yaml

from plimsoll.config.units import counted
from plimsoll.corpus.overlap import NGRAM
from plimsoll.corpus.recipe import MixRecipe, distinct_names
from plimsoll.data.shards.mix_manifest import PARTS, MixManifest, SourceCounts
from plimsoll.hub.markdown import as_code, as_text

log = logging.getLogger(__name__)

_FILES = f"""\
`{MixManifest.FILE}` has each file's SHA-256 and each shard's `token_type`. A `.tokens` file is rows end to end.
Its `.index` has three int32 for each row: start, length and targets. Its `.labels`, if any, has an int32 for each
token, which is -100 where that is no target. Its `.kinds`, if any, has a byte for each row: 0 begins a text, 1 goes on
with it, 2 has a prompt, and 3 is a further round of that chat. A `.mask` has three int64 for each excluded row: its
number, start and length, counted over all the shards of its part. All are little-endian."""


def log_overview(manifest: MixManifest) -> None:
    tables = [_source_table(manifest), *([_benchmark_table(manifest)] if manifest.benchmarks else [])]
    log.info("%s", "\n\n".join([*tables, f"The mix has {_headline(manifest)}."]))
    for line in _shortfalls(manifest):
        log.warning("%s", line)


def outline(recipe: MixRecipe) -> str:
    """What a build would aim for."""
    shares = zip(distinct_names(recipe.sources), recipe.sources, recipe.quotas(), strict=True)
    rows = [[name, f"{source.weight:g}", quota or "all"] for name, source, quota in shares]
    near = f", and near ones from a similarity of {recipe.near_duplicates}" if recipe.near_duplicates else ""
    lines = [
        f"Tokenizer: {recipe.tokenizer}",
        f"Left out: exact duplicates{near}",
        f"Benchmarks to keep out: {', '.join(distinct_names(recipe.benchmarks)) or 'none'}",
        f"Held out: {100 * recipe.val_frac:g}% of the rows",
    ]
    return "\n".join([_table(["Source", "Weight", "Tokens"], rows), "", *lines])


def _shortfalls(manifest: MixManifest) -> list[str]:
    lines = []
    for source in manifest.sources:
        if short := manifest.shortfall(source):
            ran_out = source.train.tokens < (source.quota or 0)
            why = "it has no more" if ran_out else "of the masks. With the benchmarks in the recipe, a build reads on"
            lines.append(f"{source.name} is {counted(short, 'token')} short of its {source.quota:,}, because {why}.")
    return lines


def card(manifest: MixManifest, repo: str) -> str:
    # The Hub's viewer would take the manifest and the tokenizer for the data.
    header = {"task_categories": ["text-generation"], "tags": ["plimsoll", "tokenized"], "viewer": False}
    near = f", and so are rows with a MinHash similarity of {manifest.near_duplicates} or more to an earlier one"
    origins = [[s.name, s.origin, s.revision or "", s.license or "not stated"] for s in manifest.sources]
    audit = [
        f"Rows that share a run of {NGRAM} words with an item of these are not trained on.",
        _benchmark_table(manifest, as_text),
    ]
    paragraphs = [
        f"---\n{yaml.safe_dump(header | ({'license': manifest.license} if manifest.license else {}))}---",
        f"# {repo.partition('/')[2]}",
        f"A corpus tokenized with {as_code(manifest.tokenizer)}, for the Plimsoll trainer: {_headline(manifest)}.",
        f"```bash\nplimsoll verify {repo}\nplimsoll train --data {repo}\n```",
        "## Sources",
        _source_table(manifest, as_text),
        f"Exact duplicates are removed{near if manifest.near_duplicates else ''}. "
        f"{100 * manifest.val_frac:g}% of the rows are held out, by a hash of their text.",
        *map(as_text, _shortfalls(manifest)),
        _table(["Source", "From", "Commit", "Licence"], origins, as_text),
        "## Contamination",
        *(audit if manifest.benchmarks else ["The corpus has not been compared with any benchmark."]),
        "## Files",
        _FILES,
    ]
    return "\n\n".join(paragraphs) + "\n"


def _headline(manifest: MixManifest) -> str:
    train, val = (manifest.total_kept(part) for part in PARTS)
    return f"{counted(train.tokens, 'token')} in {counted(train.rows, 'row')} to train on, and {val.tokens:,} held out"


def _source_table(manifest: MixManifest, escape: Callable[[object], str] = str) -> str:
    """Of the reasons to leave a row out, only those that have applied get a column."""
    losses = [_rows_lost(manifest, source) for source in manifest.sources]
    reasons = [reason for reason in losses[0] if any(each[reason] for each in losses)]
    rows = []
    for source, lost in zip(manifest.sources, losses, strict=True):
        train, val = (manifest.kept(part, source) for part in PARTS)
        share = f"{train.tokens / max(1, manifest.total_kept('train').tokens):.1%}"
        rows.append([source.name, train.tokens, share, train.rows, val.rows, *(lost[reason] for reason in reasons)])
    return _table(["Source", "Tokens", "Share", "Rows", "Held out", *reasons], rows, escape)


def _benchmark_table(manifest: MixManifest, escape: Callable[[object], str] = str) -> str:
    rows = [
        [b.name, b.items, b.items_too_short, b.items_found, f"{sum(b.rows_by_source.values()):,} {b.treatment}"]
        for b in manifest.benchmarks
    ]
    return _table(["Benchmark", "Items", f"Under {NGRAM} words", "Found", "Rows"], rows, escape)


def _rows_lost(manifest: MixManifest, source: SourceCounts) -> dict[str, int]:
    return {
        "Duplicates": source.duplicates.rows,
        "Near duplicates": source.near_duplicates.rows,
        "Contaminated": source.contaminated.rows,
        "Masked": (source.train + source.val).rows - sum(manifest.kept(part, source).rows for part in PARTS),
        "Empty": source.empty_rows,
        "Broken": source.broken_rows,
    }


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], escape: Callable[[object], str] = str) -> str:
    """Markdown that also reads well as it is."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else escape(cell) for cell in row] for row in (header, *rows)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [[name.ljust(first), *map(str.rjust, values, others)] for name, *values in cells]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
