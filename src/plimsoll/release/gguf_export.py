"""Writing a GGUF file: the model's layout, its vocabulary, and how it is prompted and stopped."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Storage
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from plimsoll.checkpoint.piecewise import rounded
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.reading.rows import PromptFormat, RowError
from plimsoll.errors import InputError
from plimsoll.model.configs import position_limit
from plimsoll.model.families import is_wrapper
from plimsoll.release.gguf_layout import GgufLayout
from plimsoll.release.gguf_tower import Metadata
from plimsoll.release.gguf_vocabulary import Vocabulary
from plimsoll.release.loading import prompts_of, stop_ids, tokenizer_of
from plimsoll.release.modelfile import modelfile
from plimsoll.release.options import GgufType

log = logging.getLogger(__name__)

_IN_16_BITS = {Storage.F16: torch.float16, Storage.BF16: torch.bfloat16}


def write_gguf(saved: SavedModel, path: Path, name: str, kind: GgufType) -> None:
    model = saved.empty()
    layout, tokenizer = GgufLayout(model), tokenizer_of(saved)
    prompts = prompts_of(saved, tokenizer)
    vocabulary = Vocabulary(tokenizer, is_for_chats=prompts.kind == "chat")
    with closing(gguf.GGUFWriter(path, layout.architecture.name, use_temp_file=True)) as writer:
        writer.add_name(vocabulary.fitting_name(name))
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_metadata(writer, layout.metadata)
        stops = _stops(model, tokenizer, prompts)
        vocabulary.add_to(writer, layout.metadata["vocab_size"], stops)
        _add_stops(writer, stops)
        _add_prompting(writer, tokenizer, prompts)
        _add_tensors(writer, layout.stored(saved.pieces()), Storage[kind.upper()])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    if is_wrapper(model.config):
        log.info("The file has only the text tower, and no vision or audio part.")
    if layout.context_length != position_limit(model.config):
        log.info("The file's context is %d tokens: beyond that, llama.cpp computes otherwise.", layout.context_length)


def row_lengths(saved: SavedModel) -> list[int]:
    """Of the matrices that its file would have."""
    return [shape[1] for shape in GgufLayout(saved.blueprint.skeleton).shapes.values() if len(shape) == 2]


def modelfile_for(saved: SavedModel, file_name: str) -> str | None:
    tokenizer = tokenizer_of(saved)
    prompts = prompts_of(saved, tokenizer)
    stops = _stops(saved.empty(), tokenizer, prompts)
    return modelfile(file_name, tokenizer, prompts, stops, _adds_bos(tokenizer, prompts))


def _add_metadata(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{writer.arch}.{key}", value, kind)


def _stops(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat) -> list[int]:
    """EOS, the end of a turn, and the rest. The file has the chat template whatever the run's data was."""
    of_a_chat, added = [], tokenizer.added_tokens_decoder
    if tokenizer.chat_template:
        with suppress(InputError, ValueError):  # There may be no default template, or one that takes no plain chat.
            of_a_chat = [token for token in Encoder(tokenizer).stop_ids(PromptFormat(kind="chat")) if token in added]
    return list(dict.fromkeys([tokenizer.eos_token_id, *of_a_chat, *stop_ids(model, tokenizer, prompts)]))


def _add_stops(writer: gguf.GGUFWriter, stops: list[int]) -> None:
    """llama.cpp stops at the tokens of these roles, and Ollama at those of the list."""
    roles = gguf.Keys.Tokenizer
    keys = (roles.EOS_ID, roles.EOT_ID, roles.EOM_ID, roles.FIM_PAD_ID, roles.FIM_REP_ID, roles.FIM_SEP_ID)
    for key, token in zip(keys, stops * 2 if len(stops) == 1 else stops, strict=False):
        writer.add_uint32(key, token)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)
    if len(stops) > len(keys):
        log.warning("llama.cpp can be given %d tokens to stop at, so it lacks %s.", len(keys), stops[len(keys) :])


def _add_prompting(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat) -> None:
    writer.add_add_bos_token(_adds_bos(tokenizer, prompts))
    writer.add_add_eos_token(False)
    if templates := tokenizer.chat_template:
        named = templates if isinstance(templates, dict) else {"default": templates}
        writer.add_chat_template([{"name": name, "template": template} for name, template in named.items()])


def _adds_bos(tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat) -> bool:
    """llama.cpp would put one before a chat too, where in training the template alone decided."""
    starts = [tokenizer("a").input_ids]
    with suppress(InputError, RowError, ValueError):
        starts.append(Encoder(tokenizer).prompt_ids(prompts, "a"))
    return all(ids[:1] == [tokenizer.bos_token_id] for ids in starts)


def _add_tensors(writer: gguf.GGUFWriter, tensors: Iterator[tuple[str, Tensor, bool]], wanted: Storage) -> None:
    block, misfits = gguf.GGML_QUANT_SIZES[wanted][0], 0
    for name, tensor, is_matrix in tensors:
        stored = Storage.F32 if not is_matrix else Storage.F16 if tensor.shape[-1] % block else wanted
        misfits += is_matrix and stored != wanted
        if stored == Storage.F16 and max(map(abs, tensor.aminmax())) > np.finfo(np.float16).max:
            raise InputError(f"{name} has values beyond the range of f16.", "Use --gguf-type bf16.")
        values = rounded(tensor, _IN_16_BITS.get(stored, torch.float32)).float()
        writer.add_tensor(name, gguf.quantize(values.numpy(), stored), raw_dtype=stored)
    if misfits:
        log.info("%d matrices are stored in f16, because their rows are no multiple of %d long.", misfits, block)
