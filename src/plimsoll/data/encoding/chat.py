"""From chats to samples. A reply's context is the tokens of its generation prompt, and its targets are what follows.

Replies share a sample where each one's context and targets are the start of it, in text and in tokens. Otherwise, as
where a template strips the reasoning of earlier rounds, a reply has a sample of its own.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from transformers import PreTrainedTokenizerBase

from plimsoll.data.encoding.replies import ReplyWriter
from plimsoll.data.encoding.template import ChatTemplates
from plimsoll.data.encoding.tracers import ChatShape
from plimsoll.data.reading.rows import IGNORE, Chat, Message, RowError, TrainOn
from plimsoll.data.shards.corpus import Ids, Numbers, Sample

Span = tuple[int, int]
Joiner = Callable[[str, str], tuple[list[int], list[int]]]
"""The tokens of a prompt, and those that spell a reply after them."""

_HEADERS_REMEMBERED = 64


@dataclass
class _Draft:
    """The text of a sample."""

    text: str
    replies: list[Span] = field(default_factory=list)
    unwanted: list[Span] | None = None
    """If prompts are targets too, the turns that still are not."""


class ChatEncoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, templates: ChatTemplates, train_on: TrainOn, join: Joiner
    ) -> None:
        self._tokenizer, self._templates, self._train_on, self._join = tokenizer, templates, train_on, join
        added = list(tokenizer.get_added_vocab().values())
        self._is_added = np.zeros(max([*added, *tokenizer.get_vocab().values()]) + 1, bool)
        self._is_added[added] = True
        self._tokenize = lru_cache(_HEADERS_REMEMBERED)(self._tokenize_alone)

    def encode(self, chats: Sequence[Chat]) -> list[list[Sample] | RowError]:
        """For each chat its samples, of which there may be none, or the reason why it is refused."""
        drafted = [self._drafted(chat) for chat in chats]
        texts = [draft.text for each in drafted if not isinstance(each, RowError) for draft in each]
        # The template alone decides on a BOS, as it does when the model is used.
        encoded = self._tokenizer(
            texts or [""],
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        pending = zip(encoded.input_ids, encoded.offset_mapping, strict=True)
        return [
            each if isinstance(each, RowError) else self._samples(each, [next(pending) for _ in each])
            for each in drafted
        ]

    def _drafted(self, chat: Chat) -> list[_Draft] | RowError:
        replies = [index for index, message in enumerate(chat.messages) if index and _is_reply(message)]
        unwanted = [index for index in replies if chat.messages[index].get("weight") == 0]
        targets = [index for index in replies if index >= chat.context and index not in unwanted]
        if not (targets := targets[-1:] if self._train_on == "last" else targets):
            return []
        writer = self._templates.writer(chat)
        try:
            if fault := writer.fault(ChatShape.of(chat), tuple(targets)):
                raise RowError(fault)
            drafts = _drafts(writer, chat, targets)
            if self._train_on == "all":
                earlier = [index for index in unwanted if index < targets[-1]]
                drafts[-1].unwanted = [_span_in(drafts[-1].text, writer, chat, index) for index in earlier]
        except RowError as error:
            return error
        return drafts

    def _samples(self, drafts: list[_Draft], encoded: list[tuple[list[int], list[Span]]]) -> list[Sample] | RowError:
        samples = []
        try:
            for draft, (ids, offsets) in zip(drafts, encoded, strict=True):
                starts = np.fromiter((start for start, _ in offsets), np.int64, len(offsets))
                samples += self._labelled(draft, np.array(ids, np.int32), starts)
        except RowError as error:
            return error
        # A row that was once formatted for this model may bring a BOS of its own.
        twice = [self._tokenizer.bos_token_id] * 2
        return [each.part(1, len(each)) if each.tokens[:2].tolist() == twice else each for each in samples]

    def _labelled(self, draft: _Draft, tokens: Ids, starts: Numbers) -> list[Sample]:
        labels, anchors = np.full_like(tokens, IGNORE), np.flatnonzero(self._is_added[tokens])
        samples: list[Sample] = []
        shared = None
        for start, stop in draft.replies:
            first, last = (self._count(draft.text, cut, tokens, anchors, starts) for cut in (start, stop))
            if first is None or last is None:
                prompt, reply = self._join(draft.text[:start], draft.text[start:stop])
                samples.append(
                    Sample(np.array(prompt + reply, np.int32), np.array([IGNORE] * len(prompt) + reply, np.int32))
                )
                continue
            labels[first:last] = tokens[first:last]
            samples = [each for each in samples if each is not shared]
            end = len(tokens) if stop == draft.replies[-1][1] else last
            samples.append(shared := Sample(tokens[:end], labels[:end]))
        if draft.unwanted is not None:
            _label_prompts(samples[-1], [(starts.searchsorted(span)).tolist() for span in draft.unwanted])
        return samples

    def _count(self, text: str, cut: int, tokens: Ids, anchors: Numbers, starts: Numbers) -> int | None:
        """How many of the tokens are those of `text[:cut]`, or `None` if that is tokenized otherwise.

        A text is split at its added tokens before anything else, so only what follows the last is tokenized again.
        """
        before = anchors[: starts[anchors].searchsorted(cut)]
        anchor, start = (int(before[-1]), int(starts[before[-1]])) if len(before) else (0, 0)
        tail = self._tokenize(text[start:cut])
        return anchor + len(tail) if tokens[anchor : anchor + len(tail)].tolist() == tail else None

    def _tokenize_alone(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids


def _is_reply(message: Message) -> bool:
    has_substance = message["content"].strip() or "tool_calls" in message or "reasoning_content" in message
    return message["role"] == "assistant" and bool(has_substance)


def _drafts(writer: ReplyWriter, chat: Chat, targets: list[int]) -> list[_Draft]:
    drafts: list[_Draft] = []
    for index in reversed(targets):
        prompt, written, trailer = writer.reply(chat, index)
        _require_words(chat.messages[index], index, written)
        if not (drafts and drafts[-1].text.startswith(prompt + written)):
            drafts.append(_Draft(prompt + written + trailer))
        drafts[-1].replies.insert(0, (len(prompt), len(prompt + written)))
    return drafts[::-1]


def _require_words(reply: Message, index: int, written: str) -> None:
    """Tracers cannot show what a template cuts out of a text for its words, such as reasoning between its own tags."""
    for text in (reply.get("reasoning_content", ""), reply["content"]):
        words = () if text.strip() in written else re.findall(r"\w+", re.sub(r"<[^<>\s]*>|\[/?[A-Z_]+\]", " ", text))
        if lost := next(
            (each for each in words if each not in written and json.dumps(each)[1:-1] not in written), None
        ):
            raise RowError(f"the chat template cuts {lost[:40]!r} out of message {index + 1}")


def _span_in(text: str, writer: ReplyWriter, chat: Chat, index: int) -> Span:
    prompt, written, _ = writer.reply(chat, index)
    if not text.startswith(prompt + written):
        raise RowError(f"the chat template rewrites message {index + 1}, so --train-on all cannot leave it out")
    return len(prompt), len(prompt + written)


def _label_prompts(sample: Sample, but: list[list[int]]) -> None:
    stop = np.flatnonzero(sample.labels != IGNORE)[-1]
    sample.labels[:stop] = sample.tokens[:stop]
    for first, last in but:
        sample.labels[first:last] = IGNORE
