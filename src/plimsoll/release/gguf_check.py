"""A GGUF file repeats its checkpoint's trial: with its tensors read back into transformers, and in llama.cpp."""

from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint import plain_loading
from plimsoll.checkpoint.checking import MismatchError, judge, require_rounding, require_same_tokens
from plimsoll.checkpoint.piecewise import running_on
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.trial import FP32_ROUNDING, Deviation, TextTrial, noise_in
from plimsoll.model.network import named_state
from plimsoll.release import llama_cpp
from plimsoll.release.gguf_layout import GgufLayout
from plimsoll.release.gguf_vocabulary import marks_start
from plimsoll.release.loading import tokenizer_of

_ROUNDING = {"f32": FP32_ROUNDING, "f16": 2.0**-10, "bf16": 2.0**-7, "q8_0": 2.0**-6}
_4BIT_ROUNDING = 2.0**-3
# llama.cpp saves log-probabilities in steps of this size.
_SAVED_STEP = 16 / 2**16
_FEWEST_TOKENS = 4


def check_gguf(saved: SavedModel, path: Path, kind: str, trial: TextTrial) -> tuple[str, Deviation]:
    """Gives what has run the file. Only the first way sees the special tokens, and only the second the metadata."""
    model, stored = saved.empty(), {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    layout = GgufLayout(model)

    def read(name: str) -> Tensor:
        values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
        return torch.from_numpy(np.require(values, requirements="W"))

    # Text does not pass through a wrapper's other towers, so those stay empty.
    empty = {name: tensor.detach for name, tensor in named_state(model).items()}
    model = running_on(empty | {name: partial(layout.restored, name, read) for name in layout.shapes}, model)
    rounding = max(trial.rounding, _ROUNDING.get(kind, _4BIT_ROUNDING), layout.architecture.rounding)
    findings = plain_loading.run(model, trial.model_dump(), rounding)
    deviation, length = judge(trial, findings), min(trial.text_tokens, layout.context_length)
    if not llama_cpp.is_installed(llama_cpp.SCORER) or length < _FEWEST_TOKENS:
        return "transformers", deviation
    return "llama.cpp", _in_llama_cpp(path, trial, length, tokenizer_of(saved), noise_in(findings))


def _in_llama_cpp(
    path: Path, trial: TextTrial, length: int, tokenizer: PreTrainedTokenizerBase, noise: np.ndarray
) -> Deviation:
    try:
        scores = llama_cpp.score(
            path, trial.text, length, trial.tokens[0] == tokenizer.bos_token_id, marks_start(tokenizer)
        )
    except llama_cpp.LlamaCppError as error:
        raise MismatchError(f"llama.cpp cannot run it ({error})") from None
    require_same_tokens(trial, scores.tokens)
    rows = slice(scores.first, length - 1)
    candidates = np.array([position.candidates for position in trial.positions[rows]])
    recorded = np.array([position.logits for position in trial.positions[rows]])
    actual = np.take_along_axis(scores.log_probabilities, candidates, axis=1)
    # A value at the floor stands for anything below it.
    actual = np.where(actual <= scores.floors, np.minimum(actual, recorded), actual)
    return require_rounding(trial.deviation(actual, noise + _SAVED_STEP, rows))
