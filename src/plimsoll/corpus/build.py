"""`plimsoll mix`: from a recipe to a folder of shards. The same recipe and sources give the same bytes."""

import logging
from contextlib import ExitStack
from pathlib import Path

from plimsoll.corpus.filling import Filler, Supply
from plimsoll.corpus.folder import LOCK, changing, save
from plimsoll.corpus.journal import Bookmark, Journal
from plimsoll.corpus.minhash import MinHasher
from plimsoll.corpus.prepare import Preparer
from plimsoll.corpus.recipe import Recipe, distinct_names
from plimsoll.corpus.screen import Screen
from plimsoll.corpus.workers import Workers
from plimsoll.corpus.writer import PartWriter
from plimsoll.data.encoding.prompts import PromptFormat
from plimsoll.data.encoding.tokenizer import load_tokenizer, tokenizer_sha
from plimsoll.data.reading.source import Listing, pinned
from plimsoll.data.shards.corpus import fingerprint_of
from plimsoll.data.shards.mix import damaged, is_mix, read_manifest
from plimsoll.data.shards.mix_manifest import BUILD_FOLDER, PARTS, TOKENIZER_FOLDER, MixManifest, Part
from plimsoll.errors import InputError
from plimsoll.storage.contents import Progress, damage_in, silently
from plimsoll.storage.files import DamageError, FileEntry, aside, discard, files_under, move_into_place
from plimsoll.version import __version__

log = logging.getLogger(__name__)


def build_mix(recipe: Recipe, folder: Path, workers: int | None = None, progress: Progress = silently) -> MixManifest:
    """Build the mix, continue its build, or find it built."""
    _check(recipe, folder)
    build = _Build(recipe, folder)
    with changing(folder):
        if (folder / MixManifest.FILE).exists():
            manifest = build.already_built(progress)
        else:
            (folder / BUILD_FOLDER).mkdir(exist_ok=True)
            manifest = build.finish(build.fill(workers, progress))
        if (folder / BUILD_FOLDER).exists():
            discard(folder / BUILD_FOLDER)
    return manifest


def _check(recipe: Recipe, folder: Path) -> None:
    if recipe.budget_tokens is None and len({source.weight for source in recipe.sources}) > 1:
        log.warning("Weights divide a budget, and there is no --budget-tokens, so every source is taken whole.")
    for source in recipe.sources:
        if folder.resolve().is_relative_to(Path(source.data).expanduser().resolve()):
            raise InputError(f"{folder} lies inside the source {source.data}.", "Give an --out outside it.")
        if is_mix(Path(source.data).expanduser()):
            raise InputError(f"The source {source.data} is a mix already.", "Name the sources that it was built from.")
    names = {path.name for path in folder.iterdir()} - {LOCK} if folder.is_dir() else set()
    if names and not is_mix(folder):
        raise InputError(f"{folder} has files in it, and is not a mix.", "Give --out a new or an empty folder.")


class _Build:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._recipe, self._folder = recipe, folder
        listings = [Listing.of(pinned(each.source)) for each in recipe.sources]
        self._supplies = list(map(Supply, recipe.sources, distinct_names(recipe.sources), recipe.quotas(), listings))
        self._screen = Screen(recipe.benchmarks, "left out")
        self._minhasher = MinHasher(recipe.near_duplicates) if recipe.near_duplicates else None
        self._tokenizer = load_tokenizer(recipe.tokenizer)
        self._tokenizer_sha = tokenizer_sha(self._tokenizer)
        # It leaves out `skip_broken_rows`, so that a build which a broken row has stopped can go on with that.
        self._sha = fingerprint_of(
            recipe.model_dump(exclude={"tokenizer", "sources", "benchmarks"}),
            [(each.origin, each.weight, each.license) for each in recipe.sources],
            [(each.name, each.listing.fingerprint()) for each in self._supplies],
            [(each.name, each.sha256) for each in self._screen.benchmarks],
            self._tokenizer_sha,
        )

    def already_built(self, progress: Progress) -> MixManifest:
        manifest = read_manifest(self._folder)
        if manifest.recipe_sha != self._sha:
            raise self._taken_by("a mix of another recipe, or of sources that have changed since")
        if damage := damage_in(self._folder, manifest.files, progress):
            raise damaged(self._folder, *damage.values())
        log.info("The mix in %s is built already, and intact.", self._folder)
        return manifest

    def fill(self, worker_count: int | None, progress: Progress) -> Bookmark:
        preparer = Preparer(self._tokenizer, self._recipe.val_frac, self._minhasher, self._screen)
        with Workers(preparer, worker_count) as workers, ExitStack() as stack:
            try:
                journal, bookmark = self._open_journal(stack)
                writers = {
                    part: stack.enter_context(PartWriter(self._folder, part, bookmark.shards.get(part, [])))
                    for part in PARTS
                }
            except DamageError as error:
                raise self._taken_by(f"an unfinished build that cannot be continued ({error})") from None
            filler = Filler(workers, writers, journal, bookmark, self._minhasher, progress)
            for supply in self._supplies[len(bookmark.finished) :]:
                filler.add_source(supply)
            filler.sync()
        return bookmark

    def finish(self, bookmark: Bookmark) -> MixManifest:
        recipe, folder = self._recipe, self._folder
        if not bookmark.shards["train"]:
            raise InputError(
                "No row is left to train on: all are empty, held out, or overlap with a benchmark.",
                "Check the sources, `val_frac` and the benchmarks.",
            )
        with aside(folder) as partial:
            self._tokenizer.save_pretrained(partial)
            move_into_place(partial, folder / TOKENIZER_FOLDER)
        shard_files = [folder / name for part in PARTS for shard in bookmark.shards[part] for name in shard.files]
        paths = shard_files + files_under(folder / TOKENIZER_FOLDER)
        local_tokenizer = Path(recipe.tokenizer)
        manifest = MixManifest(
            files={path.relative_to(folder).as_posix(): FileEntry.of(path) for path in paths},
            recipe_sha=self._sha,
            tokenizer=local_tokenizer.resolve().name if local_tokenizer.exists() else recipe.tokenizer,
            tokenizer_sha=self._tokenizer_sha,
            highest_id=bookmark.highest_id,
            pack=any(each.kind == "text" for each in bookmark.formats),
            prompts=PromptFormat.leading(bookmark.formats),
            budget_tokens=recipe.budget_tokens,
            val_frac=recipe.val_frac,
            near_duplicates=recipe.near_duplicates,
            license=recipe.license,
            sources=bookmark.finished,
            benchmarks=self._screen.counts(bookmark.findings),
            parts={part: Part(shards=bookmark.shards[part]) for part in PARTS},
        )
        return save(folder, manifest)

    def _open_journal(self, stack: ExitStack) -> tuple[Journal, Bookmark]:
        key = fingerprint_of(self._sha, __version__, self._minhasher and self._minhasher.version)
        journal = stack.enter_context(Journal(self._folder / BUILD_FOLDER / "journal.sqlite", key))
        bookmark = journal.bookmark()
        if bookmark is None:
            raise self._taken_by("an unfinished build of another recipe, of other sources, or by another release")
        if bookmark.tally.read:
            name = self._supplies[len(bookmark.finished)].name
            log.info("Continuing the build after row %s of %s.", f"{bookmark.tally.read:,}", name)
        return journal, bookmark

    def _taken_by(self, occupant: str) -> InputError:
        return InputError(f"{self._folder} holds {occupant}.", "Give another --out, or delete that folder.")
