"""`--sample-prompt`: the model in training answers, for the terminal and `events.jsonl`. The run is unchanged."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from signal import Signals

import numpy as np

from plimsoll.console import EVERY_RANK, announce
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.sampling.batches import collate
from plimsoll.data.shards.corpus import Sample
from plimsoll.engine.base import Engine
from plimsoll.errors import InputError, first_line
from plimsoll.memory.meter import is_oom
from plimsoll.model.configs import last_position
from plimsoll.model.greedy import GreedyReply
from plimsoll.store.logs import has_room_for_samples, read_events, record_event
from plimsoll.training.notes import notes_of_this_launch
from plimsoll.training.oom import RestartNeededError
from plimsoll.training.spec import RunSpec

log = logging.getLogger(__name__)

MOST_TOKENS = 64
# Until a reply has been timed.
_ASSUMED_SECONDS_PER_TOKEN = 0.1
_DID_NOT_FIT = "samples-did-not-fit"


class PromptSampler:
    """All ranks make the same calls. The lead generates alone, unless each forward needs the others' weights."""

    def __init__(self, spec: RunSpec, engine: Engine, folder: Path, signals: Sequence[Signals]) -> None:
        self._spec, self._engine, self._folder, self._signals = spec, engine, folder, signals
        self._is_together, self._seconds_per_token = engine.spec.shards_weights, _ASSUMED_SECONDS_PER_TOKEN
        stops = spec.model_files.generation_config.eos_token_id
        self._stops = [spec.tokenizer.eos_token_id, *([stops] if isinstance(stops, int) else stops)]
        self._positions, self._is_interrupted = last_position(spec.blueprint.config), False
        self._prompts = {prompt: self._encoded(prompt) for prompt in spec.settings.sample_prompt}
        if any(engine.ranks.together(lambda: notes_of_this_launch().shared.get(_DID_NOT_FIT))):
            log.warning("--sample-prompt is off for the rest of this launch, because it ran out of memory.")
            self._prompts = {}

    def expected_seconds(self) -> float:
        return self._seconds_per_token * MOST_TOKENS * len(self._prompts)

    def run(self, step: int) -> None:
        ranks = self._engine.ranks
        for prompt in ranks.on_lead(lambda: self._due(step)):
            ranks.together(partial(self._sample, step, prompt))

    def _due(self, step: int) -> list[str]:
        """A launch that resumes at step 0 finds the first weights, which another has asked already."""
        earlier = read_events(self._folder, "sample") if step == 0 else ()
        asked = [each.get("prompt") for each in earlier if each.get("step") == 0]
        return [prompt for prompt in self._prompts if prompt not in asked]

    def _sample(self, step: int, prompt: str) -> None:
        is_lead, started = self._engine.ranks.is_lead, time.monotonic()
        if self._is_interrupted or not (is_lead or self._is_together):
            return
        reply = self._reply(prompt)
        # The cache has grown through sizes that no step will use.
        self._engine.meter.release(thoroughly=reply is None)
        if reply is None or not is_lead or self._is_interrupted:
            return
        self._seconds_per_token = (time.monotonic() - started) / (len(reply.tokens) + reply.has_stopped)
        if reply.is_finite:
            self._tell(step, prompt, self._decoded(self._prompts[prompt], reply.tokens), not reply.has_stopped)
        else:
            log.warning("Step %d has no sample for %r: the logits are not finite.", step, prompt)

    def _reply(self, prompt: str) -> GreedyReply | None:
        engine, ids = self._engine, np.array(self._prompts[prompt], dtype=np.int32)
        reply = GreedyReply(min(MOST_TOKENS, self._positions - len(ids)), self._stops, self._ends)
        try:
            with engine.network.on_own_attention(), engine.network.computing(reply):
                engine.evaluate(collate([Sample(ids, ids)], "pad").to(engine.ranks.device))
        except Exception as error:  # A model's own code for generating may fail in any way.
            if self._is_together and is_oom(error):
                # The other ranks are waiting in a collective. The next workers must not come to the same end.
                notes_of_this_launch().shared.first(_DID_NOT_FIT, True)
                raise RestartNeededError("the reply to a --sample-prompt", flags='--sample-prompt ""') from None
            if self._is_together:
                raise
            cause = "it ran out of memory" if is_oom(error) else f"{type(error).__name__}: {first_line(error)}"
            log.warning("There is no sample for %r: %s.", prompt, cause.rstrip("."), extra=EVERY_RANK)
            return None
        return reply

    def _ends(self, is_over: bool) -> bool:
        """Unlike cards may round to other tokens, so where ranks generate together the lead's reply counts."""
        own = (is_over, bool(self._signals))
        ranks = self._engine.ranks.gather(own) if self._is_together else [own]
        self._is_interrupted = any(has_signal for _, has_signal in ranks)
        return ranks[0][0] or self._is_interrupted

    def _tell(self, step: int, prompt: str, reply: str, is_cut: bool) -> None:
        announce("Sample", f"step {step:,}: {prompt!r}")
        for line in (reply + " [...]" * is_cut or "[no text: the reply ended at once]").split("\n"):
            announce("", f"| {line}")
        if has_room_for_samples(self._folder):
            record_event(self._folder, "sample", step, prompt=prompt, reply=reply, is_cut=is_cut)
        else:
            log.warning("events.jsonl has grown large, so this sample is not kept in it.")

    def _encoded(self, prompt: str) -> list[int]:
        tokenizer = self._spec.tokenizer
        ids = Encoder(tokenizer).prompt_ids(self._spec.data.prompts, prompt) or [tokenizer.eos_token_id]
        if len(ids) >= self._positions:
            raise InputError(
                f"A --sample-prompt has {len(ids):,} tokens, and the model has {self._positions:,} positions.",
                "Shorten the prompt.",
            )
        return ids

    def _decoded(self, prompt: list[int], reply: list[int]) -> str:
        """How a token is spelt depends on what precedes it. In a chat, markers tell reasoning from the answer."""
        options = {"skip_special_tokens": self._spec.data.prompts.kind != "chat", "clean_up_tokenization_spaces": False}
        before, whole = self._spec.tokenizer.batch_decode([prompt, prompt + reply], **options)
        return str(whole[len(before) :])
