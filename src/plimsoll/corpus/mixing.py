"""`plimsoll mix`: from a recipe to a folder of shards. The same recipe and sources give the same bytes."""

import logging
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from plimsoll.corpus.journal import BuildState, Journal, MinHasher, SourceProgress
from plimsoll.corpus.mix_folder import LOCK, changing, save
from plimsoll.corpus.overlap import BenchmarkIndex
from plimsoll.corpus.prepare import PreparedRow, Preparer, RowBatch, batches
from plimsoll.corpus.recipe import CHAT_KEYS, MixRecipe, WeightedSource, distinct_names
from plimsoll.corpus.workers import Workers
from plimsoll.data.encoding.choice import choose_template, template_for_base
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import load_tokenizer, tokenizer_sha
from plimsoll.data.reading import leaks
from plimsoll.data.reading.rows import BrokenRows, Example, PlainText, PromptFormat, RowError
from plimsoll.data.reading.source import Listing, pinned
from plimsoll.data.shards.corpus import RowKind, fingerprint_of
from plimsoll.data.shards.mix import is_mix, read_manifest, require_intact
from plimsoll.data.shards.mix_manifest import (
    BUILD_FOLDER,
    PARTS,
    TOKENIZER_FOLDER,
    Amount,
    MixManifest,
    MixSplit,
    SourceCounts,
    SplitName,
)
from plimsoll.data.shards.writer import ShardWriter
from plimsoll.errors import InputError
from plimsoll.storage.contents import ProgressCallback, silently
from plimsoll.storage.files import DamageError, FileEntry, aside, discard, files_under, move_into_place
from plimsoll.store.exports import TOKENIZER_CONFIG, without_paths
from plimsoll.version import __version__

log = logging.getLogger(__name__)

SECONDS_BETWEEN_COMMITS = 10.0
_FATES = (*PARTS, "duplicates", "near_duplicates", "contaminated")

RowOutcome = PreparedRow | RowError | None


def build_mix(
    recipe: MixRecipe, folder: Path, workers: int | None = None, progress: ProgressCallback = silently
) -> MixManifest:
    """Build the mix, continue its build, or find it built."""
    _check(recipe, folder)
    build = _Build(recipe, folder)
    with changing(folder):
        if (folder / MixManifest.FILE).exists():
            manifest = build.already_built(progress)
        else:
            if not (folder / BUILD_FOLDER).exists():
                build.require_no_held_out_rows()
            (folder / BUILD_FOLDER).mkdir(exist_ok=True)
            manifest = build.finish(build.fill(workers, progress))
        if (folder / BUILD_FOLDER).exists():
            discard(folder / BUILD_FOLDER)
    return manifest


def _check(recipe: MixRecipe, folder: Path) -> None:
    if recipe.budget_tokens is None and len({source.weight for source in recipe.sources}) > 1 and not is_mix(folder):
        raise InputError(
            "The sources have different weights, and there is no budget for them to divide.",
            "Give --budget-tokens, or drop the weights to take every source whole.",
        )
    for source in recipe.sources:
        if folder.resolve().is_relative_to(Path(source.data).expanduser().resolve()):
            raise InputError(f"{folder} lies inside the source {source.data}.", "Give an --out outside it.")
        if is_mix(Path(source.data).expanduser()):
            raise InputError(f"The source {source.data} is a mix already.", "Name the sources that it was built from.")
    names = {path.name for path in folder.iterdir()} - {LOCK} if folder.is_dir() else set()
    if names and not is_mix(folder):
        raise InputError(f"{folder} has files in it, and is not a mix.", "Give --out a new or an empty folder.")


class ListedSource(NamedTuple):
    """A source of the recipe, with its files found."""

    spec: WeightedSource
    name: str
    quota: int | None
    listing: Listing


class ShardFiller:
    """What becomes of each row is decided here, one row after another, so no number of cores changes it."""

    def __init__(
        self,
        workers: Workers[RowBatch, list[RowOutcome]],
        writers: dict[SplitName, ShardWriter],
        journal: Journal,
        state: BuildState,
        minhasher: MinHasher | None,
        progress: ProgressCallback,
    ) -> None:
        self._workers, self._writers, self._journal, self._state = workers, writers, journal, state
        self._minhasher, self._progress = minhasher, progress
        self._committed_at = time.monotonic()

    def add_source(self, listed: ListedSource) -> None:
        """Read on from where the build had got to, until the source has given its quota or has ended."""
        so_far, spec = self._state.current, listed.spec
        unreadable = self._read(listed)
        if not so_far.read:
            raise InputError(f"The source {listed.name} has no rows.", "Check that it is the right data.")
        counts = SourceCounts(
            name=listed.name,
            origin=spec.origin,
            revision=listed.listing.source.revision,
            license=spec.license,
            weight=spec.weight,
            quota=listed.quota,
            empty_rows=so_far.rows["empty"],
            broken_rows=unreadable + so_far.rows["broken"],
            **{fate: Amount(rows=so_far.rows[fate], tokens=so_far.tokens[fate]) for fate in _FATES},
        )
        self._state.finished.append(counts)
        self._state.current = SourceProgress()

    def sync(self) -> None:
        self._state.shards = {part: writer.sync() for part, writer in self._writers.items()}

    def _read(self, listed: ListedSource) -> int:
        """Gives the number of rows that the reader has skipped."""
        so_far, unreadable = self._state.current, 0
        # The reader runs ahead, so its count is taken from the batches, and is kept apart from the encoder's.
        by_reader, by_encoder = (BrokenRows(listed.spec.skip_broken_rows) for _ in range(2))
        with closing(self._workers.map(batches(listed.listing, by_reader, skip=so_far.read))) as results:
            for batch, outcomes in results:
                is_full = self._place_all(listed, batch, outcomes, by_encoder)
                unreadable = batch.broken_so_far
                self._progress(f"Tokens from {listed.name}", so_far.tokens["train"], listed.quota)
                if is_full:
                    break
                self._commit_if_due()
        if first := (unreadable and by_reader.first) or by_encoder.first:
            log.warning("%s: broken rows are skipped, such as %s.", listed.name, first)
        return unreadable

    def _place_all(self, listed: ListedSource, batch: RowBatch, outcomes: list[RowOutcome], broken: BrokenRows) -> bool:
        """Tells whether the quota is met."""
        so_far = self._state.current
        for origin, example, outcome in zip(batch.origins, batch.examples, outcomes, strict=True):
            so_far.read += 1
            if outcome is None:
                so_far.rows["empty"] += 1
            elif isinstance(outcome, RowError):
                broken.add(origin, outcome)
                so_far.rows["broken"] += 1
            else:
                fate = self._place(listed.name, example, outcome)
                so_far.last_fate = fate
                so_far.rows[fate] += len(outcome.samples)
                so_far.tokens[fate] += outcome.length
                if listed.quota is not None and so_far.tokens["train"] >= listed.quota:
                    return True
        return False

    def _place(self, name: str, example: Example, prepared: PreparedRow) -> str:
        journal, state = self._journal, self._state
        if not journal.is_new(prepared.key):
            return "duplicates"
        if self._minhasher and prepared.signature and not journal.is_unlike_all(prepared.signature, self._minhasher):
            return "near_duplicates"
        if prepared.matches:
            state.findings.add(name, prepared.matches)
            return "contaminated"
        part: SplitName = "val" if prepared.held_out else "train"
        wide = prepared.highest_id >= 1 << 16
        is_sequel = isinstance(example, PlainText) and not example.opens and state.current.last_fate == part
        for number, sample in enumerate(prepared.samples):
            kind = RowKind.of(example, follows=is_sequel or number > 0)
            self._writers[part].add(sample.tokens, sample.labels, sample.targets, kind, name, wide)
        if prepared.highest_id > state.highest_id:
            state.highest_id = prepared.highest_id
        if prepared.prompts not in state.formats:
            state.formats.append(prepared.prompts)
        return part

    def _commit_if_due(self) -> None:
        if time.monotonic() - self._committed_at >= SECONDS_BETWEEN_COMMITS:
            self.sync()
            self._journal.commit(self._state)
            self._committed_at = time.monotonic()


class _Build:
    def __init__(self, recipe: MixRecipe, folder: Path) -> None:
        self._recipe, self._folder = recipe, folder
        listings = [Listing.of(pinned(each.source)) for each in recipe.sources]
        names = distinct_names(recipe.sources)
        self._sources = list(map(ListedSource, recipe.sources, names, recipe.quotas(), listings))
        self._index = BenchmarkIndex(recipe.benchmarks, "left out")
        self._minhasher = MinHasher(recipe.near_duplicates) if recipe.near_duplicates else None
        self._tokenizer = load_tokenizer(recipe.tokenizer)
        choose_template(self._tokenizer, recipe.chat_template)
        self._tokenizer_sha = tokenizer_sha(self._tokenizer)
        if not (recipe.chat_template or self._tokenizer.chat_template):
            choose_template(self._tokenizer, template_for_base(any(each.has_chats for each in listings)))
        # It leaves out `skip_broken_rows`, so that a build which a broken row has stopped can go on with that.
        self._sha = fingerprint_of(
            recipe.model_dump(exclude={"tokenizer", "sources", "benchmarks", *CHAT_KEYS})
            | recipe.chat_options.model_dump(exclude_defaults=True),
            [(each.origin, each.weight, each.license) for each in recipe.sources],
            [(each.name, each.listing.fingerprint()) for each in self._sources],
            [(each.name, each.sha256) for each in self._index.benchmarks],
            self._tokenizer_sha,
        )

    def require_no_held_out_rows(self) -> None:
        fix = 'Remove such copies. To train on them, give the source `split = "train"`.'
        for each in self._sources:
            leaks.require_no_held_out_rows(each.listing, each.quota is not None, fix)

    def already_built(self, progress: ProgressCallback) -> MixManifest:
        manifest = read_manifest(self._folder)
        if manifest.recipe_sha != self._sha:
            raise self._taken_by("a mix of another recipe, or of sources that have changed since")
        require_intact(self._folder, manifest.files, progress)
        log.info("The mix in %s is built already, and intact.", self._folder)
        return manifest

    def fill(self, worker_count: int | None, progress: ProgressCallback) -> BuildState:
        preparer = Preparer(
            self._tokenizer, self._recipe.chat_options, self._recipe.val_frac, self._minhasher, self._index
        )
        with Workers(preparer, worker_count) as workers, ExitStack() as stack:
            try:
                journal, state = self._open_journal(stack)
                writers = {
                    part: stack.enter_context(ShardWriter(self._folder, part, state.shards.get(part, [])))
                    for part in PARTS
                }
            except DamageError as error:
                raise self._taken_by(f"an unfinished build that cannot be continued ({error})") from None
            filler = ShardFiller(workers, writers, journal, state, self._minhasher, progress)
            for listed in self._sources[len(state.finished) :]:
                filler.add_source(listed)
            filler.sync()
        return state

    def finish(self, state: BuildState) -> MixManifest:
        recipe, folder = self._recipe, self._folder
        if not state.shards["train"]:
            raise InputError(
                "No row is left to train on: all are empty, held out, or overlap with a benchmark.",
                "Check the sources, `val_frac` and the benchmarks.",
            )
        prompts = Encoder(self._tokenizer, recipe.chat_options).record(PromptFormat.leading(state.formats))
        with aside(folder) as partial:
            self._tokenizer.save_pretrained(partial)
            if clean := without_paths(partial / TOKENIZER_CONFIG):
                (partial / TOKENIZER_CONFIG).write_bytes(clean)
            move_into_place(partial, folder / TOKENIZER_FOLDER)
        shard_files = [folder / name for part in PARTS for shard in state.shards[part] for name in shard.files]
        paths = shard_files + files_under(folder / TOKENIZER_FOLDER)
        local_tokenizer = Path(recipe.tokenizer)
        manifest = MixManifest(
            files={path.relative_to(folder).as_posix(): FileEntry.of(path) for path in paths},
            recipe_sha=self._sha,
            tokenizer=local_tokenizer.resolve().name if local_tokenizer.exists() else recipe.tokenizer,
            tokenizer_sha=self._tokenizer_sha,
            highest_id=state.highest_id,
            pack=any(each.kind == "text" for each in state.formats),
            prompts=prompts,
            budget_tokens=recipe.budget_tokens,
            val_frac=recipe.val_frac,
            near_duplicates=recipe.near_duplicates,
            license=recipe.license,
            sources=state.finished,
            benchmarks=self._index.counts(state.findings),
            parts={part: MixSplit(shards=state.shards[part]) for part in PARTS},
        )
        return save(folder, manifest)

    def _open_journal(self, stack: ExitStack) -> tuple[Journal, BuildState]:
        key = fingerprint_of(self._sha, __version__, self._minhasher and self._minhasher.version)
        journal = stack.enter_context(Journal(self._folder / BUILD_FOLDER / "journal.sqlite", key))
        state = journal.state()
        if state is None:
            raise self._taken_by("an unfinished build of another recipe, of other sources, or by another release")
        if state.current.read:
            name = self._sources[len(state.finished)].name
            log.info("Continuing the build after row %s of %s.", f"{state.current.read:,}", name)
        return journal, state

    def _taken_by(self, occupant: str) -> InputError:
        return InputError(f"{self._folder} holds {occupant}.", "Give another --out, or delete that folder.")
