"""`plimsoll generate`: a prompt, formatted as in training, and its continuation as it comes."""

import gc
import logging
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    RepetitionPenaltyLogitsProcessor,
)

from plimsoll.checkpoint.saved import SavedModel
from plimsoll.config.presets import PRESETS
from plimsoll.data.reading.rows import Message
from plimsoll.errors import InputError
from plimsoll.model.alibi import ALIBI
from plimsoll.model.configs import last_position, position_limit
from plimsoll.release.loading import Compute, muting, prompts_of, stop_ids, tokenizer_of, using
from plimsoll.release.options import COLDEST, GenerationOptions, ReplyOptions
from plimsoll.release.prompting import Manner, Prompter, read_tools

log = logging.getLogger(__name__)

_CONFIG_NAMES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn": "intermediate_size",
}


def generate(
    where: str,
    prompt: str | Sequence[Message],
    options: GenerationOptions,
    write: Callable[[str], None],
    trust_remote_code: bool = False,
) -> None:
    if options.raw and not isinstance(prompt, str):
        raise InputError("--raw continues a text, and the prompt is a list of messages.", "Drop it.")
    is_alone = isinstance(prompt, str) and not (options.system or options.tools)
    manner: Manner = "raw" if options.raw else "prompt" if is_alone else "dialogue"
    with replying(where, options, manner, trust_remote_code) as replier:
        if options.preset is not None:
            _require_preset(options.preset, replier.config, where)
        ids = replier.prompter.ids(prompt)
        length = replier.room_after(ids)
        replier.load(ids)
        replier.reply(ids, length, write)


@contextmanager
def replying(where: str, options: ReplyOptions, manner: Manner, trust_remote_code: bool) -> Iterator["Replier"]:
    """It leaves torch's generators and the GPU's memory as they were, since a program may go on to train."""
    compute = Compute.choose(options.precision, options.fp8_fallback)
    gpus = [torch.cuda.current_device()] if compute.device.type == "cuda" else []
    with (
        using(where, trust_remote_code, options.step) as saved,
        torch.random.fork_rng(gpus),
        closing(Replier(saved, compute, options, manner)) as replier,
    ):
        yield replier


def release_gpu_memory() -> None:
    """torch would keep it for this process, and the workers of the next run would find that much less."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


class Replier:
    """A model that is loaded once, for any number of replies."""

    _model: PreTrainedModel
    """Set by `load`, which comes after all that can be refused without it."""

    def __init__(self, saved: SavedModel, compute: Compute, options: ReplyOptions, manner: Manner) -> None:
        self._saved, self._compute, self._options = saved, compute, options
        self.config, self.tokenizer = saved.blueprint.config, tokenizer_of(saved)
        prompts, tools = prompts_of(saved, self.tokenizer), read_tools(options.tools)
        self.prompter = Prompter(self.tokenizer, prompts, manner, options.system, tools)
        self._has_warned = False

    def load(self, first_prompt: Sequence[int] = ()) -> None:
        self._model = self._compute.load(self._saved, first_prompt)
        self._stops = stop_ids(self._model, self.tokenizer, self.prompter.prompts)
        seed = secrets.randbits(63) if self._options.seed is None else self._options.seed
        torch.default_generator.manual_seed(seed)
        if self._compute.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def close(self) -> None:
        vars(self).pop("_model", None)
        release_gpu_memory()

    def room_after(self, prompt: Sequence[int]) -> int:
        """The most tokens that a reply may have."""
        wanted, length = self._options.max_new_tokens, len(prompt)
        end, made_for = last_position(self.config), position_limit(self.config)
        if length >= end:
            raise InputError(
                f"The prompt has {length:,} tokens, and the model has {end:,} positions.", "Shorten the prompt."
            )
        if length + wanted > end:
            log.warning("The model has %d positions, which leaves room for %d new tokens.", end, end - length)
        elif made_for and length + wanted > made_for and self.config.model_type != ALIBI and not self._has_warned:
            log.warning("The model is made for %d tokens in all, and what it writes past those will be poor.", made_for)
            self._has_warned = True
        return min(wanted, end - length)

    def reply(self, prompt: Sequence[int], length: int, write: Callable[[str], None]) -> None:
        # Not an argument of `generate`, which would fill what that leaves unset from the model's own.
        self._model.generation_config = generation_config(self._options, length, self._stops)
        inputs = torch.tensor([prompt], device=self._compute.device)
        # It would warn of the length in mid-text, and also where ALiBi makes that harmless.
        with muting(MaxLengthCriteria.__module__):
            self._model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                logits_processor=LogitsProcessorList([Penalties(self._options)]),
                streamer=Streamer(self.tokenizer, self._stops, write, self.prompter.prompts.kind == "chat"),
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


def generation_config(options: ReplyOptions, max_new_tokens: int, stops: list[int]) -> GenerationConfig:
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

    def __init__(self, options: ReplyOptions) -> None:
        self._options = options
        self._repetition = RepetitionPenaltyLogitsProcessor(options.repetition_penalty)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        options = self._options
        seen = input_ids[:, -options.penalty_last_n :] if options.penalty_last_n else input_ids
        counts = torch.zeros_like(scores).scatter_add_(1, seen, scores.new_ones(seen.shape))
        scores = self._repetition(seen, scores)
        return scores - options.presence_penalty * counts.sign() - options.frequency_penalty * counts
