"""A saved model made ready to use: its tokenizer, the way it is prompted, its device and its precision."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from json import JSONDecodeError
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging

from plimsoll.checkpoint.choice import require_current_final
from plimsoll.checkpoint.saved import SavedModel, open_model
from plimsoll.checkpoint.trial import TrialInput
from plimsoll.config.units import format_size
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.engine.precision import DTYPES, choose_precision, use_fp8
from plimsoll.errors import CheckpointError, DivergedError, DoesNotFitError, first_line
from plimsoll.memory import host
from plimsoll.memory.meter import is_oom
from plimsoll.model.ops.fp8 import convert_to_fp8
from plimsoll.model.quantization.four_bit import is_stored_in_4bit
from plimsoll.model.quantization.packed import is_packed
from plimsoll.plan.arithmetic import NF4_BYTES
from plimsoll.release.identity import Release
from plimsoll.release.overflow import widen_where_needed
from plimsoll.storage.files import DamageError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype
    fp8: bool

    @classmethod
    def choose(cls, precision: str, fp8_fallback: bool) -> "Compute":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        fp8 = use_fp8(precision, fp8_fallback, device)
        return cls(device, DTYPES[choose_precision(precision, device)], fp8)

    def load(self, saved: SavedModel, prompt: Sequence[int] = ()) -> PreTrainedModel:
        self._require_room(saved)
        if saved.is_quantized:
            model = saved.load_on_4bit_base(self.dtype, self.device)
        else:
            model = saved.load(self.dtype).to(self.device)
        if self.fp8:
            convert_to_fp8(model, emulate=False)
        if self.dtype == torch.float16:
            widen_where_needed(model, [trial_tokens(saved), prompt])
        model.register_forward_hook(lambda _model, _inputs, output: require_finite(output.logits))
        return model

    def _require_room(self, saved: SavedModel) -> None:
        """Before the download and the loading. On the host, Linux would kill the process, with no word of why."""
        blueprint, on_gpu = saved.blueprint, self.device.type == "cuda"
        in_4bit = saved.has_4bit_base or is_stored_in_4bit(blueprint.config)
        rounded = blueprint.n_in_4bit(saved.rounds_base)
        needed = (blueprint.n_params - rounded) * self.dtype.itemsize + rounded * NF4_BYTES
        rooms = {"the GPU": torch.cuda.mem_get_info(self.device)[0]} if on_gpu else {}
        stays_mapped = saved.manifest is None and not saved.is_adapter and blueprint.config.dtype == self.dtype
        if not ((stays_mapped and not is_packed(blueprint.config)) or (on_gpu and in_4bit)):
            rooms["the host"] = host.available_bytes()
        for place, room in rooms.items():
            if needed > room:
                cause = (
                    f"The model's weights take {format_size(needed)} in {self}, and {place} has {format_size(room)}."
                )
                raise DoesNotFitError(cause, f"Use {', or '.join(self._remedies(saved))}.")

    def _remedies(self, saved: SavedModel) -> Iterator[str]:
        if self.dtype == torch.float32:
            yield "--precision auto" if self.device.type == "cuda" else "--precision bf16"
        if saved.settings.get("load_in_4bit") and not saved.is_adapter:
            yield "the run or the adapter that this was merged from, which loads in 4 bits"
        yield "a machine with more memory"

    def __str__(self) -> str:
        return "fp8" if self.fp8 else next(name for name, dtype in DTYPES.items() if dtype == self.dtype)


def require_finite(values: torch.Tensor) -> None:
    """An overflow would otherwise pass for token 0 over and over, or for a benchmark's chance level."""
    if not values.amax().isfinite():
        raise DivergedError(
            "The model's logits are not finite.",
            "Use --precision fp32. If that does not help, the weights have diverged: use an earlier checkpoint.",
        )


def tokenizer_of(saved: SavedModel) -> PreTrainedTokenizerBase:
    fix = "Put the model's tokenizer files in its folder."
    return load_tokenizer(str(saved.folder), saved.trust_remote_code, fix_if_missing=fix)


def trial_tokens(saved: SavedModel) -> list[int]:
    return TrialInput.of(tokenizer_of(saved), saved.blueprint.config).tokens


def prompts_of(saved: SavedModel, tokenizer: PreTrainedTokenizerBase) -> PromptFormat:
    """A model from elsewhere has no record, and is taken for a chat model if it has a chat template."""
    return PromptFormat.in_folder(saved.folder) or PromptFormat(kind="chat" if tokenizer.chat_template else "text")


def stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat) -> list[int]:
    """The tokenizer's EOS comes first."""
    own = model.generation_config.eos_token_id
    return list(dict.fromkeys([*Encoder(tokenizer).stop_ids(prompts), *([own] if isinstance(own, int) else own or [])]))


@contextmanager
def using(where: str, trust_remote_code: bool, step: int | None = None) -> Iterator[SavedModel]:
    """Opens a model and says which step it is. Keeps progress bars away, and explains what any use can run into."""
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        require_current_final(Path(where).expanduser(), step)
        saved = open_model(where, trust_remote_code, step)
        if saved.step is not None:
            log.info("Using step %s of %s%s.", f"{saved.step:,}", where, saved.role and f": {saved.role}")
        _check_published_weights(saved.folder)
        yield saved
    except (DamageError, SafetensorError, JSONDecodeError) as error:
        fix = "Export or download it again. `hf cache rm` drops a copy that came from the Hub."
        raise CheckpointError(f"{where} is damaged: {first_line(error)}.", fix) from None
    except (RuntimeError, MemoryError) as error:
        if not is_oom(error):
            raise
        fix = "Use a machine with more memory, or a smaller --precision where there is that flag."
        raise DoesNotFitError(f"{where} does not fit in memory: {first_line(error)}", fix) from None
    finally:
        if had_bars:
            transformers_logging.enable_progress_bar()


@contextmanager
def muting(module: str) -> Iterator[None]:
    """For a library's warning that does not apply."""
    logger = logging.getLogger(module)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _check_published_weights(folder: Path) -> None:
    """The Hub's client checks only sizes. The small files are left out, since an owner may edit those on the Hub."""
    if (folder / Release.FILE).exists():
        for name, entry in Release.read(folder / Release.FILE).files.items():
            if name.endswith(".safetensors") and (folder / name).exists():
                entry.check(folder / name)
