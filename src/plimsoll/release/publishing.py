"""`plimsoll publish` for a model: export it, check it, upload it verified, and have the clean room try it."""

import logging
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plimsoll.checkpoint.checking import check_export, export_with_trial, refusing_a_mismatch
from plimsoll.checkpoint.run_summary import RunSummary
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.trial import TextTrial
from plimsoll.config.settings import REPEATABLE
from plimsoll.config.units import format_size
from plimsoll.data.reading.source import is_hub_name
from plimsoll.data.sampling.steps import Cursor
from plimsoll.errors import InputError
from plimsoll.hub.folders import FolderUpload
from plimsoll.hub.ownership import CARD, own_card, sealed_card
from plimsoll.hub.repo import DEFAULT_PATIENCE_SECONDS, Repo
from plimsoll.hub.retries import RepoMissingError
from plimsoll.model.alibi import ALIBI
from plimsoll.model.lora.adapters import ADAPTER_CONFIG
from plimsoll.release.card import ModelCard, names_in
from plimsoll.release.clean_room import verify_published
from plimsoll.release.evaluation.results import EvalResult, ResultStore
from plimsoll.release.export import dtype_for, trial_of, writing
from plimsoll.release.identity import ModelIdentity, Release
from plimsoll.release.loading import prompts_of, stop_ids, tokenizer_of, using
from plimsoll.release.options import EVALS, Dtype
from plimsoll.storage.contents import Files, ProgressCallback, described, entry_of, silently
from plimsoll.storage.ownership import Receipt
from plimsoll.store.exports import MODEL_SETTINGS, left_out, without_paths
from plimsoll.store.layout import CURSOR, SUMMARY
from plimsoll.store.remote import HubStore

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30.0
_WEIGHTS = (".safetensors", ".bin")


@dataclass(frozen=True, kw_only=True)
class PublishOptions:
    repo: str
    public: bool = False
    step: int | None = None
    merge: bool = False
    dtype: Dtype = "auto"
    evals: str | None = None
    """A folder or a repo of results. Default: `evals/` here, and the model's own repo if it is given as one."""
    dry_run: bool = False
    trust_remote_code: bool = False


def publish_model(where: str, options: PublishOptions, progress: ProgressCallback = silently) -> None:
    opened = using(where, options.trust_remote_code, options.step)
    with opened as saved, tempfile.TemporaryDirectory(prefix="plimsoll-") as scratch:
        folder = Path(scratch, "model")
        _require_publishable(saved, where, options)
        repo = Repo(options.repo, public=options.public)
        is_private = options.dry_run or repo.ensure_writable()
        if not options.dry_run:
            _refuse_another_runs_repo(saved, options.repo)
        on_hub = set(_named_repos(saved))
        results = _results(where, saved, options.evals, Path(scratch))
        release = _release(saved, folder, options, on_hub)
        card = own_card(saved.folder) or _card(saved, folder, options.repo, results, on_hub, release.trial)
        if options.dry_run:
            return _show(release, card, options.repo)
        upload = FolderUpload.plan(repo, folder, release)
        _refuse_to_replace_another_model(upload)
        upload.publish("Publish a model", card, progress)
        visibility = "private" if is_private else "public"
        log.info("%s (%s) holds %s, verified.", options.repo, visibility, described(release.files))
        # The ALiBi model's code is Plimsoll's own, and its hash is checked before it runs.
        is_trusted = options.trust_remote_code or saved.blueprint.config.model_type == ALIBI
    return verify_published(options.repo, is_trusted, release.manifest_sha256)


def origin_of(where: str, trust_remote_code: bool, step: int | None) -> str:
    with using(where, trust_remote_code, step) as saved:
        return ModelIdentity.of(saved).origin


def _require_publishable(saved: SavedModel, where: str, options: PublishOptions) -> None:
    if not saved.settings:
        raise InputError(
            f"{where} has no {SUMMARY}, so it is not from a run of Plimsoll, and there is nothing to make a card of.",
            "Give a run, a checkpoint or an export. `plimsoll sync push` copies any other folder.",
        )
    if not saved.is_adapter or options.merge:
        return
    if Path(base := str(saved.blueprint.pretrained)).is_dir():
        raise InputError(
            f"This is an adapter for the model in {base}, which nobody else can load.",
            "Give --merge, to publish the two as one model.",
        )
    if base.lower() == options.repo.lower():
        raise InputError(f"{base} is this adapter's base, which it would replace.", "Name another --repo.")


def _release(saved: SavedModel, folder: Path, options: PublishOptions, on_hub: Collection[str]) -> Release:
    """Fills `folder`, and checks it before anything is sent."""
    dtype = dtype_for(saved, options.dtype, options.merge)
    with writing(folder), refusing_a_mismatch(saved, options.repo):
        trial = export_with_trial(saved, folder, trial_of(saved), options.merge, dtype)
        assert trial is not None
        files = _without_paths(saved, folder, on_hub)
        log.info("Checked in plain transformers: its %s.", check_export(saved, folder, trial))
    return Release(files=dict(files), manifest_sha256=RunSummary.read(folder / SUMMARY).manifest_sha256, trial=trial)


def _without_paths(saved: SavedModel, folder: Path, on_hub: Collection[str]) -> Files:
    files = {name: entry for name, entry in Receipt.files_in(folder).items() if name != CARD}
    for name in files:
        if content := without_paths(folder / name, on_hub.__contains__):
            (folder / name).write_bytes(content)
            files[name] = entry_of(content)
    if strays := [name for name in left_out(saved.folder) if name not in (CARD, Release.FILE)]:
        log.info("Left out, as not part of the model: %s.", ", ".join(strays))
    return files


def _refuse_another_runs_repo(saved: SavedModel, repo: str) -> None:
    run_id = (saved.manifest or RunSummary.read(saved.folder / SUMMARY)).run_id
    if HubStore(repo, DEFAULT_PATIENCE_SECONDS).catalogue().run_id() not in (None, run_id):
        raise InputError(
            f"{repo} is the --hub-repo of another run. With this model in it, one name would mean both.",
            "Name another --repo.",
        )


def _refuse_to_replace_another_model(upload: FolderUpload) -> None:
    """Weights that equal ours, with no table, are what an interrupted publication leaves."""
    others = upload.listed.keys() - (upload.contents.files.keys() - upload.to_send.keys())
    if Release.FILE not in others and any("/" not in name and name.endswith(_WEIGHTS) for name in others):
        raise InputError(f"{upload.repo.name} holds a model that Plimsoll did not publish.", "Name another --repo.")


def _results(where: str, saved: SavedModel, evals: str | None, scratch: Path) -> list[EvalResult]:
    origin = ModelIdentity.of(saved).origin
    results = []
    for source in [evals] if evals else [EVALS, *[where] * (not Path(where).expanduser().exists())]:
        if is_hub_name(source):
            store = ResultStore(scratch / EVALS, origin)
            store.pull(Repo(source, patience=_PATIENCE_SECONDS))
        else:
            store = ResultStore(Path(source).expanduser(), origin)
        results += store.results()
    if evals and not results:
        raise InputError(f"{evals} has no results of this model.", "Give the --out or --hub-repo of `plimsoll eval`.")
    return results


def _card(
    saved: SavedModel, folder: Path, repo: str, results: list[EvalResult], on_hub: Collection[str], trial: TextTrial
) -> bytes:
    config, tokenizer = saved.blueprint.skeleton.config, tokenizer_of(saved)
    prompts, is_adapter = prompts_of(saved, tokenizer), (folder / ADAPTER_CONFIG).exists()
    card = ModelCard(
        repo=repo,
        summary=RunSummary.read(folder / SUMMARY),
        cursor=Cursor.read(folder / CURSOR),
        config=config,
        parameters=saved.blueprint.n_params,
        prompts=prompts,
        results=results,
        on_hub=on_hub,
        is_adapter=is_adapter,
        outgrows_base=is_adapter and len(tokenizer) > saved.blueprint.config.get_text_config().vocab_size,
        stops=stop_ids(saved.empty(), tokenizer, prompts),
        quantization=trial.quantization,
        has_code=bool(getattr(config, "auto_map", None)) or config.model_type == ALIBI,
    )
    return sealed_card(str(card))


def _named_repos(saved: SavedModel) -> Iterator[str]:
    """`runs/base` looks like a repo's name from any other folder than the run's, so the Hub is asked."""
    models = {saved.settings.get(name) for name in MODEL_SETTINGS}
    data = {name for setting in REPEATABLE for name in names_in(saved.settings.get(setting))}
    for name in models | data:
        if name and is_hub_name(name):
            with suppress(RepoMissingError):
                Repo(name, "model" if name in models else "dataset", patience=_PATIENCE_SECONDS).head()
                yield name


def _show(release: Release, card: bytes, repo: str) -> None:
    log.info("%s", card.decode(errors="replace"))
    log.info("\n".join(f"{format_size(entry.size):>12}  {name}" for name, entry in release.files.items()))
    log.info("%s would get that card, %s and %s. Nothing was sent.", repo, Release.FILE, described(release.files))
