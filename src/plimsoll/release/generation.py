"""`plimsoll generate`: a prompt, formatted as in training, and its continuation as it comes."""

import logging
from collections.abc import Callable, Collection
from dataclasses import asdict

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    RepetitionPenaltyLogitsProcessor,
)

from plimsoll.config.presets import PRESETS
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.errors import InputError
from plimsoll.model.alibi import ALIBI
from plimsoll.model.configs import position_limit
from plimsoll.release.loading import Compute, last_position, muting, prompts_of, stop_ids, tokenizer_of, using
from plimsoll.release.options import COLDEST, GenerationOptions

log = logging.getLogger(__name__)

_CONFIG_NAMES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn": "intermediate_size",
}


def generate(
    where: str, prompt: str, options: GenerationOptions, write: Callable[[str], None], trust_remote_code: bool = False
) -> None:
    compute = Compute.choose(options.precision, options.fp8_fallback)
    with using(where, trust_remote_code, options.step) as saved:
        config = saved.blueprint.config
        if options.preset is not None:
            _require_preset(options.preset, config, where)
        tokenizer = tokenizer_of(saved)
        prompts = PromptFormat() if options.raw else prompts_of(saved, tokenizer)
        # With nothing to continue, a new text begins: in training, each came after the EOS of the one before.
        ids = Encoder(tokenizer).prompt_ids(prompts, prompt) or [tokenizer.eos_token_id]
        length = _room_for(options.max_new_tokens, len(ids), config)
        model = compute.load(saved, ids)
        stops = stop_ids(model, tokenizer, prompts)
        # Not an argument of `generate`, which would fill what that leaves unset from the model's own.
        model.generation_config = generation_config(options, length, stops)
        torch.manual_seed(torch.seed() if options.seed is None else options.seed)
        inputs = torch.tensor([ids], device=compute.device)
        # It would warn of the length in mid-text, and also where ALiBi makes that harmless.
        with muting(MaxLengthCriteria.__module__):
            model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                logits_processor=LogitsProcessorList([Penalties(options)]),
                streamer=Streamer(tokenizer, stops, write, shows_markers=prompts.kind == "chat"),
            )


class Streamer:
    """Unlike transformers' own, it keeps a space that opens the continuation, and holds back only half characters."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stops: Collection[int],
        write: Callable[[str], None],
        shows_markers: bool = False,
    ) -> None:
        """In a chat, special tokens are what tells reasoning and tool calls from the answer."""
        self._tokenizer, self._stops, self._write, self._shows_markers = tokenizer, stops, write, shows_markers
        self._before: list[int] = []
        """How a token is spelt depends on what precedes it, so the tokens last written are decoded again."""
        self._waiting: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        if not self._before:
            self._before = tokens.flatten().tolist()
            return
        self._waiting += [token for token in tokens.tolist() if token not in self._stops]
        text = self._new_text()
        if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            self._write(text)
            self._before, self._waiting = self._waiting, []

    def end(self) -> None:
        if text := self._new_text():
            self._write(text)

    def _new_text(self) -> str:
        return self._decode(self._before + self._waiting)[len(self._decode(self._before)) :]

    def _decode(self, ids: list[int]) -> str:
        skips = not self._shows_markers
        return str(self._tokenizer.decode(ids, skip_special_tokens=skips, clean_up_tokenization_spaces=False))


def _room_for(wanted: int, prompt_length: int, config: PreTrainedConfig) -> int:
    end, made_for = last_position(config), position_limit(config)
    if prompt_length >= end:
        raise InputError(
            f"The prompt has {prompt_length:,} tokens, and the model has {end:,} positions.", "Shorten the prompt."
        )
    if prompt_length + wanted > end:
        log.warning("The model has %d positions, which leaves room for %d new tokens.", end, end - prompt_length)
    elif made_for and prompt_length + wanted > made_for and config.model_type != ALIBI:
        log.warning("The model is made for %d tokens in all, and what it writes past those will be poor.", made_for)
    return min(wanted, end - prompt_length)


def _require_preset(name: str, config: PreTrainedConfig, where: str) -> None:
    if name not in PRESETS:
        raise InputError(f"There is no preset called {name!r}.", f"The presets are {', '.join(PRESETS)}.")
    rank = PRESETS[name].head_rank
    expected = {_CONFIG_NAMES[size]: value for size, value in asdict(PRESETS[name].geometry).items()}
    expected |= {"model_type": "llama"} if rank is None else {"model_type": ALIBI, "head_dim": rank}
    for field, value in expected.items():
        if (actual := getattr(config, field, None)) != value:
            raise InputError(
                f"{where} is not the preset {name}: its {field} is {actual}, not {value}.",
                "Check that it is the right model, or drop --preset: a saved model knows its own shape.",
            )


def generation_config(options: GenerationOptions, max_new_tokens: int, stops: list[int]) -> GenerationConfig:
    """The options alone decide, so the same flags mean the same for every model."""
    sampling = options.model_dump(include={"temperature", "top_k", "top_p", "min_p"})
    is_greedy = options.greedy or options.temperature < COLDEST
    return GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
        use_cache=True,
        no_repeat_ngram_size=options.no_repeat_ngram_size,
        **({"do_sample": False} if is_greedy else {"do_sample": True, **sampling}),
    )


class Penalties:
    """transformers runs this before the temperature and the cut-offs."""

    def __init__(self, options: GenerationOptions) -> None:
        self._options = options
        self._repetition = RepetitionPenaltyLogitsProcessor(options.repetition_penalty)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        options = self._options
        seen = input_ids[:, -options.penalty_last_n :] if options.penalty_last_n else input_ids
        counts = torch.zeros_like(scores).scatter_add_(1, seen, scores.new_ones(seen.shape))
        scores = self._repetition(seen, scores)
        return scores - options.presence_penalty * counts.sign() - options.frequency_penalty * counts
