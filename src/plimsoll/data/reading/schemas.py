"""Telling from the names of a file's fields what its rows mean."""

import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from plimsoll.data.reading.media import MEDIA, media_in, require_text_only
from plimsoll.data.reading.messages import (
    BESIDE_MESSAGES,
    REASONING_FIELDS,
    chat_of,
    has_messages,
    paragraphs,
    passage,
    read_chat,
    read_chat_exchange,
    reply_of,
)
from plimsoll.data.reading.preferences import (
    LABEL_FIELDS,
    PROMPT_FIELDS,
    SIDE_FIELDS,
    is_blank,
    read_labelled,
    read_preference,
    read_reply,
    read_to_imitate,
)
from plimsoll.data.reading.rows import (
    IGNORE,
    PROMPT_TEMPLATES,
    Chat,
    Dialogue,
    EveryField,
    Example,
    Exchange,
    FieldNames,
    HeldOutRowError,
    IgnoringMedia,
    MindingSplits,
    PlainText,
    Preference,
    RawRow,
    RowError,
    Style,
    TokenIds,
    checked,
    integers,
    is_null,
    judged,
    key,
    string,
    structure,
    value_of,
)
from plimsoll.data.reading.selection import is_held_out_split
from plimsoll.errors import InputError

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_BESIDE_A_PAIR = (*BESIDE_MESSAGES, *REASONING_FIELDS, "input")
_TARGET_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask")
_PAIRS: tuple[tuple[str, str, Style], ...] = (
    ("prompt", "completion", "completion"),
    ("prompt", "response", "completion"),
    ("question", "answer", "question"),
    ("question", "response", "question"),
    ("input", "output", "question"),
)
_READING_ORDER = ("instruction", "prompt", "question", "input", "completion", "response", "output", "answer")
_SPLIT_FIELDS = ("split", "set", "subset", "partition")
ROWS_TO_RECOGNISE = 100
NAME_THE_FIELDS = "Name the text with --text-field, or a pair with --prompt-field and --response-field."


@dataclass(frozen=True)
class RowSchema:
    needs: tuple[str, ...]
    """With none, it reads whatever fields there are."""
    reader: Callable[[RawRow], Example]
    may_use: tuple[str, ...] = ()

    def uses(self, name: str) -> bool:
        return not self.needs or key(name) in self.needs + self.may_use

    def read(self, row: RawRow) -> Example | RowError:
        try:
            return self.reader(row)
        except RowError as error:
            return error


def recognise(names: Collection[str], chosen: FieldNames) -> RowSchema | None:
    """By the names alone."""
    return next(_fitting(names, chosen), None)


def schema_of(names: Collection[str], rows: Iterable[RawRow], chosen: FieldNames) -> RowSchema | None:
    """Where several fit the names, the first rows are read, to pass over those whose fields hold nothing."""
    if isinstance(chosen, EveryField):
        return WHOLE_ROW
    fitting = list(_fitting(names, chosen))
    filled: set[str] = set()
    for row in itertools.islice(rows, ROWS_TO_RECOGNISE if len(fitting) > 1 else 0):
        filled |= {key(name) for name, value in row.items() if not is_null(value) and value not in ("", [])}
        if filled.issuperset(fitting[0].needs):
            break
    return next(itertools.chain((each for each in fitting if filled.issuperset(each.needs)), fitting), None)


def deciding(names: Collection[str], chosen: FieldNames) -> list[str]:
    """Those of `names` that `schema_of` looks at."""
    needed = {name for schema in _fitting(names, chosen) for name in schema.needs}
    return [name for name in names if key(name) in needed]


def _fitting(names: Collection[str], chosen: FieldNames) -> Iterator[RowSchema]:
    keys = {key(name) for name in names}
    # A lone message has a `content` too, and is no document.
    keys -= {"content"} if "role" in keys and not chosen.are_given else set()
    fitting = (schema for schema in _candidates(chosen) if keys.issuperset(schema.needs))
    if isinstance(chosen, IgnoringMedia):
        return fitting
    fitting = (_refusing_media(each, chosen) for each in fitting)
    return map(_minding_splits, fitting) if isinstance(chosen, MindingSplits) else fitting


def _minding_splits(schema: RowSchema) -> RowSchema:
    def read(row: RawRow) -> Example:
        for name in _SPLIT_FIELDS:
            if name not in schema.needs and isinstance(split := row.get(name), str) and is_held_out_split(split):
                raise HeldOutRowError(f"this row's `{name}` is {split[:40]!r}")
        return schema.reader(row)

    return replace(schema, reader=read, may_use=(*schema.may_use, *_SPLIT_FIELDS))


def _refusing_media(schema: RowSchema, chosen: FieldNames) -> RowSchema:
    return replace(schema, reader=partial(_read_without_media, schema, chosen), may_use=(*schema.may_use, *MEDIA))


def _read_without_media(schema: RowSchema, chosen: FieldNames, row: RawRow) -> Example:
    """Without its image, a reply would teach the model to make things up. A text that is named stands on its own."""
    example = schema.reader(row)
    is_text = isinstance(example, PlainText)
    if not (is_text and chosen.text) and (name := media_in(row, apart_from=schema.needs)):
        way_out = f" (for its text alone, give --text-field {schema.needs[0]})" * is_text
        raise RowError(f"this row has `{name}`, and only text can be trained on{way_out}")
    sides = example.sides if isinstance(example, Preference) else [example]
    if any(isinstance(side, Chat) for side in sides):
        is_judged = isinstance(example, Preference) or judged(example) == "chosen"
        for name in schema.needs + PROMPT_FIELDS * is_judged:
            require_text_only(structure(row.get(name)))
    return example


def unrecognised(where: object, names: Collection[str], chosen: FieldNames) -> InputError:
    return InputError(f"{where}: {missing_fields(names, chosen)}.", NAME_THE_FIELDS)


def missing_fields(names: Collection[str], chosen: FieldNames) -> str:
    found = ", ".join(name[:40] for name in list(names)[:30] if name.strip())
    wanted = [f"`{name}`" for name in chosen.names.values() if name and key(name) not in map(key, names)]
    problem = f"there is no {' or '.join(wanted)}" if wanted else "cannot tell what to train on"
    return f"{problem} among the fields {found}"


def _candidates(chosen: FieldNames) -> Iterator[RowSchema]:
    """Two sides come first: what else a row has beside them is their prompt, or one of them again."""
    if chosen.feedback == "unread":
        yield from _unjudged(chosen)
        return
    if not chosen.are_given:
        for sides, prompt in itertools.product(SIDE_FIELDS, (*PROMPT_FIELDS, None)):
            yield _two_sides(sides, PROMPT_FIELDS, prompt, chosen)
    elif chosen.are_preferences and chosen.prompt and chosen.response:
        for _, rejected in SIDE_FIELDS:
            yield _two_sides((key(chosen.response), rejected), (key(chosen.prompt),), key(chosen.prompt), chosen)
    for schema in _unjudged(chosen):
        if chosen.feedback == "labels":
            reader: Callable[[RawRow], Example] = partial(read_labelled, read=partial(_read_any_side, schema))
        else:
            reader = partial(read_to_imitate, read=schema.reader)
        yield RowSchema(schema.needs, reader, (*schema.may_use, *LABEL_FIELDS))


def _two_sides(sides: tuple[str, str], prompts: tuple[str, ...], expected: str | None, chosen: FieldNames) -> RowSchema:
    def read(row: RawRow) -> Example:
        if chosen.are_preferences:
            return read_preference(row, sides, prompts, expected, _read_side)
        # To be imitated, a reply needs no rival.
        rival = sides[0] if is_blank(row.get(sides[1])) else sides[1]
        return replace(read_preference(row, (sides[0], rival), prompts, expected, _read_side).sides[0], judged="chosen")

    return RowSchema((*sides, expected) if expected else sides, read, (*prompts, *_BESIDE_A_PAIR))


def _read_side(row: RawRow, prompt: str, reply: str) -> Dialogue:
    if prompt == "instruction":
        return _read_alpaca(row, reply)
    return _read_pair(row, prompt, reply, "question" if prompt in ("question", "query", "input") else "completion")


def _read_any_side(schema: RowSchema, row: RawRow) -> Example:
    """A prompt and its reply may each be text or messages, and those may be stored as text."""
    if len(schema.needs) != 2 or not any(has_messages(row, name) for name in schema.needs):
        return schema.reader(row)
    prompt, reply = schema.needs
    return read_reply(row, prompt, reply)


def _unjudged(chosen: FieldNames) -> Iterator[RowSchema]:
    """In order of precedence: a `text` beside other known fields is usually those, formatted for another model."""
    if chosen.text is not None:
        yield _text(key(chosen.text))
    elif chosen.prompt is not None and chosen.response is not None:
        yield _pair(key(chosen.prompt), key(chosen.response), "completion")
    else:
        yield RowSchema(("input_ids",), _read_token_ids, ("labels", "attention_mask", *_TARGET_MASKS))
        yield from (RowSchema((name,), partial(read_chat, name=name), BESIDE_MESSAGES) for name in _CHAT_FIELDS)
        for reply in ("output", "response"):
            yield RowSchema(("instruction", reply), partial(_read_alpaca, reply=reply), _BESIDE_A_PAIR)
        yield from (_pair(*pair) for pair in _PAIRS)
        yield from map(_text, ("text", "content"))


def _text(name: str) -> RowSchema:
    return RowSchema((name,), partial(_read_text, name=name), BESIDE_MESSAGES)


def _pair(prompt: str, reply: str, style: Style) -> RowSchema:
    reader = partial(_read_pair, prompt=prompt, reply=reply, style=style)
    return RowSchema((prompt, reply), reader, _BESIDE_A_PAIR)


def _read_text(row: RawRow, name: str) -> Example:
    return read_chat(row, name) if _holds_messages(value_of(row, name)) else PlainText(string(row, name))


def _read_pair(row: RawRow, prompt: str, reply: str, style: Style) -> Dialogue:
    if _holds_messages(value_of(row, prompt)):
        return read_chat_exchange(row, prompt, reply)
    asked, answer = string(row, prompt), string(row, reply)
    # A completion of nothing is a known way to store plain text, and an answer to nothing is a mistake.
    if is_null(row[prompt]) or (style == "question" and not asked.strip()):
        return Exchange("", "", style)
    beside = {name: value for name, value in row.items() if name not in (prompt, reply)}
    asked = paragraphs(passage(beside, "context", asked), asked, passage(beside, "input", asked))
    return _exchange(beside, asked, asked, answer, style)


def _read_alpaca(row: RawRow, reply: str) -> Exchange:
    instruction = string(row, "instruction")
    given = paragraphs(*dict.fromkeys(passage(row, name) for name in ("context", "input")))
    if not (prompt := instruction + (f"\n\n### Input:\n{given}" if given else "")):
        return Exchange("", "", "alpaca")
    return _exchange(row, prompt, paragraphs(instruction, given), string(row, reply), "alpaca")


def _exchange(beside: RawRow, prompt: str, message: str, reply: str, style: Style) -> Exchange:
    """`message` is the prompt as a user's turn. The reply to a null would teach nonsense, so such a row is empty."""
    turns = [{"role": "user", "content": message}, reply_of(beside, reply)]
    chat = chat_of({name: value for name, value in beside.items() if name != "context"}, turns, context=1)
    extras = (name for name in _BESIDE_A_PAIR if name in beside and (name, style) != ("input", "alpaca"))
    has_extras = any(beside[name] not in (None, "") for name in extras)
    if not (chat.messages and reply.strip()):
        return Exchange(PROMPT_TEMPLATES[style].format(prompt=prompt), "", style, None, has_extras)
    if thought := turns[1].get("reasoning_content"):
        reply = f"<think>\n{thought}\n</think>\n\n{reply}"
    prompt = _preface(chat, style) + PROMPT_TEMPLATES[style].format(prompt=prompt)
    return Exchange(prompt, reply, style, chat if prompt.strip() else None, has_extras)


def _preface(chat: Chat, style: Style) -> str:
    """Where there is no chat template: the tools, the system message and the earlier rounds, as paragraphs."""
    tools = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in chat.tools or ())
    earlier = (
        PROMPT_TEMPLATES[style].format(prompt=each["content"])
        if each["role"] == "user"
        else Chat([each]).plain_text + "\n\n"
        for each in chat.messages[:-2]
    )
    return (tools and f"<tools>\n{tools}</tools>\n\n") + "".join(earlier)


def _holds_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _read_token_ids(row: RawRow) -> Example:
    input_ids = integers(row, "input_ids")
    given = [name for name in ("labels", "attention_mask", *_TARGET_MASKS) if row.get(name) not in (None, "")]
    masks = {name: _mask(row, name) for name in given}
    labels = input_ids
    # Labels that are all 0 or 1 say which ids are targets, unless they are the ids.
    if "labels" in masks and masks["labels"] in (None, input_ids):
        labels = integers(row, "labels", also=IGNORE)
        del masks["labels"]
    for name, mask in [("labels", labels), *masks.items()]:
        if mask is None:
            raise RowError(f"`{name}` should be a list of 0s and 1s")
        if len(mask) != len(input_ids):
            raise RowError(f"`{name}` must be as long as `input_ids`, which has {len(input_ids)}")
    attended = masks.pop("attention_mask", None) or itertools.repeat(1)
    for mask in filter(None, masks.values()):
        labels = [label if is_target else IGNORE for label, is_target in zip(labels, mask, strict=True)]
    input_ids, labels = (list(itertools.compress(each, attended)) for each in (input_ids, labels))
    return TokenIds(input_ids, labels, has_extras=bool(masks))


def _mask(row: RawRow, name: str) -> list[int] | None:
    values = structure(row[name])
    return values if isinstance(values, list) and all(value in (0, 1) for value in values) else None


def _read_whole_row(row: RawRow) -> Example:
    """A question is followed by its answer, as in a text that quotes them, whatever order the file has them in."""
    ordered = {name: row[name] for name in _READING_ORDER if name in row} | dict(row)
    return PlainText(checked("\n".join(_strings(ordered)), "this row"))


def _strings(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            # The speaker of a message is no part of what is said.
            speaker = "role" if "content" in value else "from" if "value" in value else None
            pending += reversed([each for name, each in value.items() if name != speaker])
        elif isinstance(value, list | tuple):
            pending += reversed(value)
        elif isinstance(value, str):
            yield value
        elif isinstance(value, bytes):
            with suppress(UnicodeDecodeError):  # A picture or a sound.
                yield value.decode()


WHOLE_ROW = RowSchema((), _read_whole_row)
