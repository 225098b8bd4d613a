"""A trained model, in a run, a checkpoint, an export or a Hub repo: finding its files, loading it, and exporting it."""

import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import HFValidationError, StrictDataclassError
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import ADAPTER_WEIGHTS_NAME

from plimsoll.checkpoint.adapter import StoredAdapter
from plimsoll.checkpoint.carried import CARRIED, Carried
from plimsoll.checkpoint.choice import RunSteps
from plimsoll.checkpoint.model_files import processor_files
from plimsoll.checkpoint.naming import restore_fp32_tensors
from plimsoll.checkpoint.piecewise import LazyTensors, filled, narrowed, on_demand, pieces_of, save_pieces
from plimsoll.checkpoint.run_summary import RunSummary, summarise
from plimsoll.checkpoint.state import RECORD_FILES, StoredSettings
from plimsoll.checkpoint.tensors import StoredWeights, optimizer_files, weight_names
from plimsoll.config.units import format_size
from plimsoll.data.shards.cache import cache_folder
from plimsoll.errors import CheckpointError, DoesNotFitError, InputError, first_line
from plimsoll.memory import host
from plimsoll.model import alibi
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.configs import load_config, stored_config
from plimsoll.model.lora.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    as_peft_stores_them,
    as_the_model_names_them,
    require_peft,
)
from plimsoll.model.quantization.four_bit import FourBit, asked_of, dequantized, is_stored_in_4bit, is_stored_quantized
from plimsoll.model.quantization.packed import is_packed
from plimsoll.model.tables import Tables, is_tied, read_tensors, untie
from plimsoll.storage.files import DamageError, FileEntry, aside, files_under, move_into_place, write_atomically
from plimsoll.storage.ownership import Receipt
from plimsoll.store.base import Store
from plimsoll.store.catalogue import Candidate, Manifest, Reference, Stored, first_intact
from plimsoll.store.exports import model_files, without_paths
from plimsoll.store.layout import (
    CURSOR,
    FINAL,
    GENERATION_CONFIG,
    MANIFEST,
    MODEL_CONFIG,
    POINTER,
    PROGRESS,
    SETTINGS,
    SUMMARY,
)
from plimsoll.store.local import LocalStore
from plimsoll.store.runs import open_store

_FOR_RESUMING = {MANIFEST, *RECORD_FILES} - {CURSOR}
_WEIGHTS = (".safetensors", ".bin", ".index.json")

_FIX = "Give a run's folder, a checkpoint, a folder that transformers loads, or a Hub repo as OWNER/NAME."
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]
# Mistral publishes its weights twice.
_NOT_LOADED = ["*/*", "consolidated*"]


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    manifest: Manifest | None
    """`None` unless it is a checkpoint, whose weights have then been checked against this."""
    trust_remote_code: bool = False
    role: str = ""
    """What it is to the run that it was chosen from."""

    @property
    def step(self) -> int | None:
        if self.manifest is not None:
            return self.manifest.step
        with suppress(DamageError):
            return RunSummary.read(self.folder / SUMMARY).steps
        return None

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).exists()

    @property
    def settings(self) -> dict[str, Any]:
        """Of the run that made it, if that was Plimsoll's."""
        if self.manifest is not None:
            return StoredSettings.read(self.folder / SETTINGS).settings
        return RunSummary.read(self.folder / SUMMARY).settings if (self.folder / SUMMARY).exists() else {}

    @property
    def has_4bit_base(self) -> bool:
        """Its adapter was trained on a base in 4 bits, so that base is part of the model."""
        return self.is_adapter and (bool(self.rounds_base) or is_stored_in_4bit(self.adapter.declared.config))

    @property
    def is_quantized(self) -> bool:
        return self.has_4bit_base or is_stored_quantized(self._base.config)

    @property
    def outgrows_base(self) -> bool:
        """It is an adapter with more tokens than its base. peft's AutoPeftModel loads that, and transformers cannot."""
        return self.is_adapter and self.adapter.vocabulary > self.adapter.declared.embedding_rows

    @property
    def base_dtype(self) -> torch.dtype:
        """What the run's base model was stored in. fp32 for a new model, or where that is unknown."""
        return self._base.base_dtype

    def load(self, dtype: torch.dtype) -> PreTrainedModel:
        """On the host, in plain weights, and ready to be used. An adapter is merged into its base."""
        if self.manifest is None and not (self.is_adapter or self.is_quantized):
            return self._ready(self.blueprint.build_pretrained(dtype, attention=None, seed=0))
        if self.is_adapter and not self.adapter.is_own:
            return self._ready(self._merged_by_peft(dtype))
        return self._ready(filled(self.blueprint.build_empty(dtype, attention=None), self.pieces()))

    def load_on_4bit_base(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        """As it was trained. An adapter stays beside the base: merged into 4 bits, most of it would round away."""
        model = self._base.build_frozen(dtype, None, device, self.rounds_base)
        if self.is_adapter:
            self.adapter.attach(model, dtype)
        return self._ready(model)

    def empty(self) -> PreTrainedModel:
        """In fp32, with all but its weights. They are never written, so they take no memory."""
        return self._ready(self.blueprint.build_empty(torch.float32, attention=None))

    def pieces(self) -> LazyTensors:
        """Its tensors in fp32, with an adapter merged."""
        if self.manifest is not None and not self.is_adapter:
            return on_demand(self.weights())
        if self.is_adapter and not self.adapter.is_own:
            return pieces_of(self._merged_by_peft(torch.float32))
        model = self._stored_base(self.rounds_base)
        if is_tied(model) and not is_tied(self.blueprint.skeleton):
            untie(model)
        return pieces_of(model, partial(self.adapter.attach, dtype=torch.float32) if self.is_adapter else None)

    def export(self, to: Path, merge: bool = False, dtype: torch.dtype | None = None) -> None:
        """Fill a new folder that plain transformers loads. With no `dtype`, nothing is narrowed."""
        to.mkdir(parents=True, exist_ok=True)
        stays_adapter = self.is_adapter and not merge
        if self.manifest is None and dtype is None and not (self.is_adapter and merge):
            self._copy(model_files(self.folder), to)
        elif stays_adapter:
            weights = {
                name: narrowed(name, each, dtype or each.dtype) for name, each in self.adapter.for_peft().items()
            }
            save_file(as_peft_stores_them(weights), to / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        else:
            self._export_whole(to, dtype or torch.float32)
        # Beside an adapter, a config would tell transformers that the base's weights are here too.
        skip = {MODEL_CONFIG, *_FOR_RESUMING, *([] if stays_adapter else [ADAPTER_CONFIG])}
        self._copy([name for name in model_files(self.folder) if not (name in skip or name.endswith(_WEIGHTS))], to)
        if cursor := without_paths(to / CURSOR):
            (to / CURSOR).write_bytes(cursor)
        if self.manifest is not None:
            counted = self.adapter.declared if stays_adapter else self.blueprint
            (to / SUMMARY).write_bytes(summarise(self.folder, counted.n_params).to_bytes())
        if not stays_adapter and self.blueprint.config.model_type == alibi.ALIBI:
            alibi.add_code(to)
        names = [path.relative_to(to).as_posix() for path in files_under(to)]
        (to / Receipt.FILE).write_bytes(Receipt.of(to, names).to_bytes())

    @cached_property
    def blueprint(self) -> Blueprint:
        """Of the model. For an adapter that is its base, with the rows and the head that merging gives it."""
        if self.is_adapter:
            return self.adapter.merged
        trusted, config = self.trust_remote_code, self._json(MODEL_CONFIG)
        # A checkpoint holds no code, so that comes from where the run took it.
        origin = self.settings["model"] if self.manifest is not None and "auto_map" in config else None
        if origin is not None:
            blueprint = Blueprint(stored_config(self.folder, origin, trusted), 0, origin, trusted)
        else:
            blueprint = Blueprint(load_config(self.folder, trusted), 0, str(self.folder), trusted)
        return blueprint.as_stored() if self.manifest is None else blueprint.holding(self.manifest.tensors)

    @cached_property
    def adapter(self) -> StoredAdapter:
        return StoredAdapter(self.folder, dict(self.weights()), bool(self.settings), self.trust_remote_code)

    @cached_property
    def carried(self) -> Carried:
        if self.manifest is None or self.is_adapter:
            return Carried.of(self._base)
        return Carried.read(self.folder / CARRIED) if CARRIED in self.manifest.files else Carried()

    @property
    def _base(self) -> Blueprint:
        return self.adapter.base if self.is_adapter else self.blueprint

    @property
    def rounds_base(self) -> FourBit | None:
        return asked_of(self.settings) if self.is_adapter else None

    def _export_whole(self, to: Path, dtype: torch.dtype) -> None:
        needed, free = self.blueprint.n_params * dtype.itemsize + self.blueprint.tower_bytes, shutil.disk_usage(to).free
        if needed > free:
            raise InputError(
                f"The model takes {format_size(needed)}, and the disk of {to} has {format_size(free)} free.",
                "Free some space, or use a larger disk: for `export` by --out, and for `publish` by $TMPDIR.",
            )
        skeleton = self._ready(self.blueprint.whole_skeleton(dtype))
        if stops := skeleton.generation_config.eos_token_id:
            # Some loaders read only config.json. Some kinds of config take only one id.
            with suppress(StrictDataclassError):
                skeleton.config.get_text_config().eos_token_id = stops
        # transformers refuses to save combinations that published models do have, so that file is copied instead.
        skeleton.generation_config = GenerationConfig.from_model_config(skeleton.config)
        save_pieces(skeleton, self.pieces(), self.carried.tensors, self.carried.layout, to)
        if self.is_adapter:
            # For one from elsewhere. Those in its own folder replace them.
            for name, content in processor_files(self._base, str(self._base.pretrained)).items():
                (to / name).write_bytes(content)

    def _stored_base(self, rounded: FourBit | None) -> PreTrainedModel:
        """In 4 bits, or in the precision of its files, from which it then stays mapped."""
        base, cpu = self._base, torch.device("cpu")
        if rounded or is_stored_in_4bit(base.config):
            return base.build_frozen(torch.float32, None, cpu, rounded)
        if is_stored_quantized(base.config):
            return dequantized(base.build_frozen(torch.float32, None, cpu, None), str(base.pretrained))
        if is_packed(base.config):
            _require_room(f"Decoding {base.pretrained}", base.n_params * base.base_dtype.itemsize)
        # A config may be wrong about that precision.
        table = base.stored_tables.get(Tables.of(base.skeleton).embeddings)
        model = base.build_frozen(base.base_dtype if table is None else table.dtype, None, None, None)
        restore_fp32_tensors(model, base.stored_tables.everything())
        return model

    def _merged_by_peft(self, dtype: torch.dtype) -> PreTrainedModel:
        require_peft("A LoRA adapter")
        _require_room(f"Merging {self.folder} into its base", self.blueprint.n_params * dtype.itemsize)
        base = filled(self._base.build_empty(dtype, attention=None), pieces_of(self._stored_base(rounded=None)))
        return self.adapter.merge_by_peft(base)

    def _ready(self, model: PreTrainedModel) -> PreTrainedModel:
        if (self.folder / GENERATION_CONFIG).exists():
            try:
                model.generation_config = GenerationConfig.from_pretrained(self.folder)
            except OSError as error:
                raise CheckpointError(f"{self.folder} is damaged: {error}", "Export or download it again.") from None
        return model.eval()

    def weights(self) -> Mapping[str, Tensor]:
        """Of a checkpoint or an adapter. Each is mapped from its file, or joined from its slices at each use."""
        if self.manifest is None:
            files = [self.folder / name for name in (ADAPTER_WEIGHTS, ADAPTER_WEIGHTS_NAME)]
            return as_the_model_names_them(read_tensors(next(filter(Path.exists, files), files[0])))
        return StoredWeights(self.folder, self.manifest)

    def _copy(self, names: Iterable[str], to: Path) -> None:
        for name in names:
            (to / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(self.folder / name, to / name)

    def _json(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes())


def open_model(where: str | Path, trust_remote_code: bool = False, step: int | None = None) -> SavedModel:
    """Of a run, that step, or the one that it stands for. The optimizer's state is neither read nor downloaded."""
    folder = Path(where).expanduser()
    if not folder.is_dir():
        folder = _top_level_of_repo(str(where))
    if (folder / POINTER).exists() or LocalStore(folder).catalogue().holds_a_run:
        store = open_store(where)
        # A model that was published in its run's repo outlasts its checkpoint.
        is_published = step is not None and step == SavedModel(folder, None).step
        if store.catalogue().holds_a_run and not (is_published and not RunSteps(store).has_here(step)):
            return model_of_run(RunSteps(store), trust_remote_code, step)
    saved = SavedModel(folder, _manifest_in(folder), trust_remote_code)
    if not any((folder / name).exists() for name in (MODEL_CONFIG, ADAPTER_CONFIG)):
        raise InputError(f"{where} holds no trained model.", _FIX)
    if step is not None and step != saved.step:
        raise InputError(f"{where} is one model, and not that of step {step:,}.", "Give its run, or drop --step.")
    return saved


def model_of_run(run: RunSteps, trust_remote_code: bool, step: int | None = None) -> SavedModel:
    # --prune leaves a finished run with nothing but its export.
    if isinstance(run.store, LocalStore) and not run.has_here(step) and run.final_for(step):
        return SavedModel(run.store.root / FINAL, None, trust_remote_code, f"its {FINAL}/")
    kept = {each.candidate: each for each in (run.preferred() if step is None else run.at(step))}

    def obtain(candidate: Candidate) -> SavedModel:
        folder, manifest = _obtain(kept[candidate].store, candidate.reference)
        roles = [run.role_of(kept[candidate])] if step is None else []
        roles += [f"from {candidate.where}"] * (candidate.where != run.store.name)
        return SavedModel(folder, manifest, trust_remote_code, ", ".join(roles))

    return first_intact(kept, obtain, run.store.name)


def _require_room(what: str, needed: int) -> None:
    if needed > (room := host.available_bytes()):
        raise DoesNotFitError(
            f"{what} takes {format_size(needed)} of host memory, and {format_size(room)} is available.",
            "Use a machine with more memory.",
        )


def _manifest_in(folder: Path) -> Manifest | None:
    try:
        return _checked(folder, Manifest.read(folder / MANIFEST)) if (folder / PROGRESS).exists() else None
    except DamageError as error:
        raise CheckpointError(f"The checkpoint {folder} is damaged: {error}.", "Give another.") from None


def _top_level_of_repo(name: str) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_MODEL_FILES, ignore_patterns=_NOT_LOADED))
    except HFValidationError:
        raise InputError(f"{name} is neither a folder nor the name of a Hub repo.", _FIX) from None
    except Exception as error:  # The library's errors have no common base.
        fix = f"{_FIX} For a private or gated repo, set HF_TOKEN or run `hf auth login`."
        raise InputError(f"{name} is no folder, and the Hub does not give it: {first_line(error)}", fix) from None


def _obtain(store: Store[Any], reference: Reference) -> tuple[Path, Manifest]:
    stored = store.stored(reference)
    folder = store.root / stored.path if isinstance(store, LocalStore) else _download(store, stored)
    return folder, _checked(folder, stored.manifest)


def _download(store: Store[Any], stored: Stored) -> Path:
    folder = cache_folder(None) / "models" / stored.manifest_sha256
    for name, entry in _without_optimizer(stored.manifest).items():
        if not (folder / name).exists() or FileEntry.of(folder / name) != entry:
            with aside((folder / name).parent) as incoming:
                store.copy(f"{stored.path}/{name}", entry, incoming)
                move_into_place(incoming, folder / name)
    write_atomically(folder / MANIFEST, store.read(f"{stored.path}/{MANIFEST}") or b"")
    return folder


def _checked(folder: Path, manifest: Manifest) -> Manifest:
    manifest.require_whole()
    for name, entry in _without_optimizer(manifest).items():
        entry.check(folder / name)
    manifest.check_slices(folder, weight_names(manifest))
    return manifest


def _without_optimizer(manifest: Manifest) -> dict[str, FileEntry]:
    unwanted = optimizer_files(manifest)
    return {name: entry for name, entry in manifest.files.items() if name not in unwanted}
