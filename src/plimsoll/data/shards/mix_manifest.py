"""A mix's table of contents. It holds no time and no path of the machine, so equal builds give equal bytes."""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.shards.corpus import LaidOutShard, TokenFiles
from plimsoll.storage.contents import Contents
from plimsoll.storage.files import FileEntry, Frozen, RelativePath, Sha256

TOKENIZER_FOLDER = "tokenizer"
BUILD_FOLDER = ".building"
"""Holds what an unfinished build needs in order to continue."""

SplitName = Literal["train", "val"]
PARTS: tuple[SplitName, ...] = ("train", "val")


class Amount(Frozen):
    rows: int = 0
    tokens: int = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(rows=self.rows + other.rows, tokens=self.tokens + other.tokens)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(rows=self.rows - other.rows, tokens=self.tokens - other.tokens)


def total(amounts: Iterable[Amount]) -> Amount:
    return sum(amounts, Amount())


class SourceCounts(Frozen):
    """What the build made of a source. Each row that it read is in exactly one of the counts from `train` on."""

    name: str
    origin: str
    """A data set's name on the Hub, or the last part of a path."""
    revision: str | None = None
    """The commit that was read, if it is on the Hub."""
    license: str | None = None
    weight: float
    quota: int | None
    """Its share of the budget, in tokens."""
    train: Amount = Amount()
    val: Amount = Amount()
    duplicates: Amount = Amount()
    near_duplicates: Amount = Amount()
    contaminated: Amount = Amount()
    empty_rows: int
    broken_rows: int


class MixShard(LaidOutShard):
    source: str


class MixSplit(Frozen):
    shards: list[MixShard]
    mask: RelativePath | None = None
    masked: dict[str, Amount] = Field(default_factory=dict)
    """What the mask excludes, by source."""


class BenchmarkCounts(Frozen):
    name: str
    sha256: Sha256
    """Of its n-grams."""
    treatment: Literal["left out", "masked"]
    """The build leaves overlapping rows out of the shards, and a later audit masks them."""
    items: int
    items_too_short: int
    items_found: int
    rows_by_source: dict[str, int]


class MixManifest(Contents):
    FILE: ClassVar[str] = "mix-manifest.json"

    format: int = Field(default=2, ge=1)
    """The shards of format 1 have no kinds."""
    recipe_sha: Sha256
    """Covers the recipe, the sources' content and the tokenizer."""
    tokenizer: str
    tokenizer_sha: Sha256
    highest_id: int
    pack: bool
    """Whether training packs it unless told otherwise."""
    prompts: PromptFormat
    budget_tokens: int | None
    val_frac: float
    near_duplicates: float | None
    license: str | None = None
    sources: list[SourceCounts] = Field(min_length=1)
    benchmarks: list[BenchmarkCounts] = Field(default_factory=list)
    parts: dict[SplitName, MixSplit] = Field(min_length=len(PARTS))

    @model_validator(mode="after")
    def _require_hashes(self) -> Self:
        if not {name for part in PARTS for name in self._names(part)} <= self.files.keys():
            raise ValueError("a shard or a mask has no hash")
        return self

    def files_of(self, part: SplitName) -> dict[str, FileEntry]:
        """The files that decide what a part trains on."""
        return {name: self.files[name] for name in self._names(part)}

    def open(self, folder: Path, part: SplitName) -> TokenFiles:
        """All of a part's rows, masked or not."""
        return TokenFiles(folder, self.parts[part].shards)

    def kept(self, part: SplitName, source: SourceCounts) -> Amount:
        """What a source has in a part, beside what is masked."""
        stored = source.train if part == "train" else source.val
        return stored - self.parts[part].masked.get(source.name, Amount())

    def total_kept(self, part: SplitName) -> Amount:
        return total(self.kept(part, source) for source in self.sources)

    def shortfall(self, source: SourceCounts) -> int:
        return max(0, (source.quota or 0) - self.kept("train", source).tokens)

    def _names(self, part: SplitName) -> list[str]:
        shards, mask = self.parts[part].shards, self.parts[part].mask
        return [*(name for shard in shards for name in shard.files), *([mask] if mask else [])]
