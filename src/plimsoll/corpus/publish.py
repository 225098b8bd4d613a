"""`plimsoll publish` for a mix: to a data set repo, with a card."""

import logging
from pathlib import Path

from plimsoll.config.units import format_size
from plimsoll.corpus.summary import card
from plimsoll.data.shards.mix import damaged, read_manifest
from plimsoll.hub.repo import Repo
from plimsoll.hub.sync import Upload, open_for_writing
from plimsoll.storage.contents import Progress, damage_in, described, silently

log = logging.getLogger(__name__)

CARD = "README.md"


def publish_mix(
    folder: Path, name: str, private: bool = False, dry_run: bool = False, progress: Progress = silently
) -> None:
    manifest = read_manifest(folder)
    if damage := damage_in(folder, manifest.files, progress):
        raise damaged(folder, *damage.values())
    text = (folder / CARD).read_bytes() if (folder / CARD).is_file() else card(manifest, name).encode()
    size = described(manifest.files)
    if dry_run:
        log.info("%s", text.decode(errors="replace"))
        for file, entry in manifest.files.items():
            log.info("%12s  %s", format_size(entry.size), file)
        log.info("%s would get that card, the manifest and %s. Nothing was sent.", name, size)
        return
    repo = Repo(name, "dataset")
    is_private = open_for_writing(repo, private)
    Upload.plan(repo, folder, manifest).run("Publish a mix", {CARD: text}, progress)
    log.info("%s (%s) holds %s, verified.", name, "private" if is_private else "public", size)
    log.info("To train on exactly this: plimsoll train --data %s --data-revision %s", name, repo.head())
