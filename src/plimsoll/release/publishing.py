"""`plimsoll publish` for a model: export it, record its logits, upload it verified, and have the clean room try it."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from plimsoll.checkpoint.piecewise import running_on
from plimsoll.checkpoint.run_summary import RunSummary
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.config.units import format_size
from plimsoll.data.reading.source import is_hub_name
from plimsoll.data.sampling.steps import Cursor
from plimsoll.errors import InputError
from plimsoll.hub.folders import FolderUpload, open_for_writing
from plimsoll.hub.repo import Repo
from plimsoll.hub.retries import RepoMissingError
from plimsoll.model.alibi import ALIBI
from plimsoll.model.lora import ADAPTER_CONFIG
from plimsoll.release.card import ModelCard
from plimsoll.release.clean_room import verify_published
from plimsoll.release.evaluation.results import EvalResult, ResultStore
from plimsoll.release.export import writing
from plimsoll.release.identity import ModelIdentity, Position, Release
from plimsoll.release.loading import last_position, prompts_of, require_finite, tokenizer_of, using
from plimsoll.release.options import EVALS
from plimsoll.storage.contents import ProgressCallback, described, silently
from plimsoll.storage.files import FileEntry, files_under
from plimsoll.store.layout import CURSOR, SUMMARY

log = logging.getLogger(__name__)

_CARD = "README.md"
_TRIAL_TEXT = "A ship may carry 1,876 tons: that's café cargo.\nNo more!"
_CANDIDATES = 5
_PATIENCE_SECONDS = 30.0
_WEIGHTS = (".safetensors", ".bin")


@dataclass(frozen=True, kw_only=True)
class PublishOptions:
    repo: str
    private: bool = False
    merge: bool = False
    evals: str | None = None
    """A folder or a repo of results. Default: `evals/` here, and the model's own repo if it is given as one."""
    dry_run: bool = False
    trust_remote_code: bool = False


def publish_model(where: str, options: PublishOptions, progress: ProgressCallback = silently) -> None:
    with using(where, options.trust_remote_code) as saved, tempfile.TemporaryDirectory(prefix="plimsoll-") as scratch:
        folder = Path(scratch, "model")
        _require_publishable(saved, where, options.merge)
        repo = Repo(options.repo)
        if not options.dry_run:
            open_for_writing(repo, options.private)
        with writing(folder):
            saved.export(folder, options.merge)
        release, card = _describe(saved, folder, options, _results(where, saved, options.evals, Path(scratch)))
        if options.dry_run:
            return _show(release, card, options.repo)
        upload = FolderUpload.plan(repo, folder, release)
        _refuse_to_replace_another_model(upload)
        upload.run("Publish a model", {_CARD: card}, progress)
        log.info("%s holds %s, verified.", options.repo, described(release.files))
        # The ALiBi model's code is Plimsoll's own, and its hash is checked before it runs.
        is_trusted = options.trust_remote_code or saved.blueprint.config.model_type == ALIBI
    return verify_published(options.repo, is_trusted, release.manifest_sha256)


def origin_of(where: str, trust_remote_code: bool) -> str:
    with using(where, trust_remote_code) as saved:
        return ModelIdentity.of(saved).origin


def _require_publishable(saved: SavedModel, where: str, merge: bool) -> None:
    if not saved.settings:
        raise InputError(
            f"{where} has no {SUMMARY}, so it is not from a run of Plimsoll, and there is nothing to make a card of.",
            "Give a run, a checkpoint or an export. `plimsoll sync push` copies any other folder.",
        )
    if saved.is_adapter and not merge and Path(base := str(saved.blueprint.pretrained)).is_dir():
        raise InputError(
            f"This is an adapter for the model in {base}, which nobody else can load.",
            "Give --merge, to publish the two as one model.",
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


def _describe(
    saved: SavedModel, folder: Path, options: PublishOptions, results: list[EvalResult]
) -> tuple[Release, bytes]:
    """A README.md that lies with the model is its card."""
    summary, tokenizer = RunSummary.read(folder / SUMMARY), tokenizer_of(saved)
    # transformers puts a published adapter on its base as that is stored.
    model = running_on(saved.pieces(rounds_base=options.merge), saved.empty())
    names = {path.relative_to(folder).as_posix() for path in files_under(folder)} - {_CARD, Release.FILE}
    release = Release(
        files={name: FileEntry.of(folder / name) for name in sorted(names) if "/." not in f"/{name}"},
        manifest_sha256=summary.manifest_sha256,
        text=_TRIAL_TEXT,
        positions=_record_logits(model, tokenizer),
    )
    if (saved.folder / _CARD).is_file():
        return release, (saved.folder / _CARD).read_bytes()
    card = ModelCard(
        repo=options.repo,
        summary=summary,
        cursor=Cursor.read(folder / CURSOR),
        config=model.config,
        parameters=saved.blueprint.n_params,
        prompts=prompts_of(saved, tokenizer),
        results=results,
        on_hub=list(_named_repos(summary)),
        is_adapter=ADAPTER_CONFIG in names,
        has_code=bool(getattr(model.config, "auto_map", None)) or model.config.model_type == ALIBI,
    )
    return release, str(card).encode()


def _named_repos(summary: RunSummary) -> Iterator[str]:
    """`runs/base` looks like a repo's name from any other folder than the run's, so the Hub is asked."""
    for setting in ("model", "data"):
        if is_hub_name(name := summary.settings.get(setting) or ""):
            with suppress(RepoMissingError):
                Repo(name, "model" if setting == "model" else "dataset", patience=_PATIENCE_SECONDS).head()
                yield setting


@torch.no_grad()
def _record_logits(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[Position]:
    tokens = tokenizer(_TRIAL_TEXT).input_ids[: last_position(model.config)]
    logits, candidates = model(torch.tensor([tokens])).logits[0].topk(_CANDIDATES)
    require_finite(logits)
    rows = zip(tokens, candidates.tolist(), logits.tolist(), strict=True)
    return [Position(token=token, candidates=likeliest, logits=values) for token, likeliest, values in rows]


def _show(release: Release, card: bytes, repo: str) -> None:
    log.info("%s", card.decode(errors="replace"))
    log.info("\n".join(f"{format_size(entry.size):>12}  {name}" for name, entry in release.files.items()))
    log.info("%s would get that card, %s and %s. Nothing was sent.", repo, Release.FILE, described(release.files))
