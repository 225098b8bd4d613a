"""Training on a mix: finding it, in a folder or on the Hub, and reading it with its masks honoured."""

import logging
from pathlib import Path

from filelock import FileLock

from plimsoll.data.reading.source import is_hub_name
from plimsoll.data.shards.corpus import Corpus, Windows, fingerprint_of
from plimsoll.data.shards.masks import MaskedRows, MaskedStream, as_mask, read_mask
from plimsoll.data.shards.mix_manifest import BUILD_FOLDER, PARTS, TOKENIZER_FOLDER, MixManifest, PartName
from plimsoll.errors import CheckpointError, InputError
from plimsoll.storage.contents import damage_in, described
from plimsoll.storage.files import DamageError, FileEntry, write_atomically

log = logging.getLogger(__name__)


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
        raise damaged(folder, str(error)) from None


def damaged(folder: Path, *problems: str) -> CheckpointError:
    return CheckpointError(
        f"The mix in {folder} is damaged: {'; '.join(problems)}.", "Copy it again, or delete it and build it again."
    )


def training_files(manifest: MixManifest) -> dict[str, FileEntry]:
    tokenizer = {name: entry for name, entry in manifest.files.items() if name.startswith(f"{TOKENIZER_FOLDER}/")}
    return tokenizer | {name: entry for part in PARTS for name, entry in manifest.files_of(part).items()}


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

    def stream(self, part: PartName) -> MaskedStream:
        mask = self.manifest.parts[part].mask
        return MaskedStream(
            self.manifest.open(self._folder, part),
            as_mask() if mask is None else read_mask(self._folder / mask),
            {name: entry.sha256 for name, entry in self.manifest.files_of(part).items()},
        )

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

    def _corpus(self, part: PartName, seq_len: int, pack: bool | None) -> Corpus | None:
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
    if damage := damage_in(folder, training_files(read_manifest(folder))):
        raise damaged(folder, *damage.values())
    return folder


def _from_hub(name: str, home: Path, revision: str, patience: float) -> Path | None:
    # Imported here, since a mix in a folder has no need of the Hub's client.
    from plimsoll.hub import sync
    from plimsoll.hub.repo import Repo
    from plimsoll.hub.retries import MovedError, RepoMissingError

    repo = Repo(name, "dataset", revision, patience=patience)
    try:
        head = repo.head()
    except RepoMissingError:
        return None
    except MovedError:
        raise InputError(f"{name} has no revision called {revision}.", "Check --data-revision.") from None
    manifest = sync.read_contents(repo, MixManifest, head)
    if manifest is None:
        return None
    # Other shards get another folder, so that none changes under a run. Masks are named by their content.
    masks = {part.mask for part in manifest.parts.values()}
    hashes = {file: entry.sha256 for file, entry in training_files(manifest).items() if file not in masks}
    folder = home / fingerprint_of(hashes)[:32]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        log.info("Fetching the mix %s, %s, into %s", name, described(manifest.files), folder)
        sync.download(repo, head, manifest.files, folder)
        write_atomically(folder / MixManifest.FILE, manifest.to_bytes())
    return folder
