"""What --ref-model names: a model, an adapter on its base, or the one that a run stands for."""

from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.choice import RunSteps, require_current_final
from plimsoll.checkpoint.saved import SavedModel, open_model
from plimsoll.config.settings import Settings
from plimsoll.data.shards.corpus import fingerprint_of
from plimsoll.errors import InputError
from plimsoll.model.lora.adapters import require_peft, weights_sha
from plimsoll.store.layout import FINAL
from plimsoll.store.local import LocalStore
from plimsoll.training.adapting import require_same_tokens
from plimsoll.training.warmstart import shaped_by_earlier_model

# A frozen model with an adapter that adds nothing can be sharded and probed like any other, and has no optimizer to
# speak of.
_ONLY_TO_RUN = {
    "lora_rank": 1,
    "lora_alpha": None,
    "lora_targets": (),
    "lora_also": (),
    "warmstart_from": None,
    "x2": False,
    "continue_from": None,
    "freeze": (),
    "optim": "adamw",
}
_OF_AN_ADAPTER = {"model", "tokenizer", "warmstart_from", "lora_rank", "lora_alpha"}


class ReferenceModel(NamedTuple):
    settings: Settings
    """Of a run that would begin with it."""
    revision: str | None = None
    """That of an adapter's base."""


def find_reference(settings: Settings) -> ReferenceModel:
    name = str(settings.ref_model)
    require_peft("--ref-model")
    require_current_final(folder := Path(name).expanduser(), None, takes_step=False)
    if folder.is_dir() and RunSteps(LocalStore(folder)).final_for(None):
        name = str(folder / FINAL)
    try:
        saved = open_model(name, settings.trust_remote_code)
    except InputError as error:
        raise InputError(f"--ref-model: {error.cause}", error.fix.replace("a checkpoint, ", "")) from None
    if saved.is_adapter:
        values = _ONLY_TO_RUN | _of_adapter(saved, name, settings)
        return ReferenceModel(settings.model_copy(update=values), saved.adapter.declared.revision)
    if saved.manifest is not None:
        raise InputError(
            f"--ref-model {name} stands for a checkpoint, of step {saved.step:,}, and not for a model.",
            f"Give what `plimsoll export {name} --out DIR` makes.",
        )
    return ReferenceModel(settings.model_copy(update=_ONLY_TO_RUN | {"model": name, "tokenizer": name}))


def reference_sha(settings: Settings) -> str:
    """A model that has since been tuned a little, as by this very run, would pass any comparison of outputs."""
    first = [settings.continue_from] if settings.continue_from else [settings.model, settings.warmstart_from]
    folders = [Path(name).expanduser() for name in ([settings.ref_model] if settings.ref_model else first) if name]
    return fingerprint_of([weights_sha(each) for folder in folders for each in (folder, folder / FINAL)])


def require_usable_reference(settings: Settings, tokenizer: PreTrainedTokenizerBase) -> None:
    require_same_tokens(settings, "ref_model", tokenizer, find_reference(settings).settings.tokenizer)


def _of_adapter(saved: SavedModel, name: str, settings: Settings) -> dict[str, Any]:
    """It is loaded as a warm start. Its base is in 4 bits if it was trained so, or if this run's is."""
    start = {"model": saved.adapter.declared.pretrained, "warmstart_from": name, "lora_rank": saved.adapter.config["r"]}
    try:
        own = shaped_by_earlier_model(Settings.model_validate(start | {"trust_remote_code": saved.trust_remote_code}))
    except InputError as error:
        fix = f"Give --ref-model what `plimsoll export {name} --merge --out DIR` makes."
        raise InputError(error.cause, fix) from None
    rounding = {"load_in_4bit", "rounds_experts"} if own.load_in_4bit else set()
    return own.model_dump(include=_OF_AN_ADAPTER | rounding)
