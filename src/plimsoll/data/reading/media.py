"""Finding the images, sounds and videos that a row has beside its text."""

from collections.abc import Collection
from typing import TypeGuard

from plimsoll.data.reading.rows import RawRow, RowError, is_null, key, structure

_KINDS = ("image", "audio", "video")
_ENDINGS = ("", "s", "_url", "_urls", "_path", "_paths", "_file")
MEDIA = (*(kind + ending for kind in _KINDS for ending in _ENDINGS), "pixel_values")
"""The names of fields that hold them."""
_NOTHING: tuple[object, ...] = ("", "[]", [], {})


def media_in(fields: RawRow, apart_from: Collection[str] = ()) -> str | None:
    """The first field that has any. In a data set where only some rows do, the others leave it empty."""
    named = (name for name in fields if name in MEDIA and name not in apart_from)
    return next((name for name in named if not is_null(fields[name]) and fields[name] not in _NOTHING), None)


def require_text_only(messages: object) -> None:
    for message in filter(_is_object, map(structure, messages) if isinstance(messages, list) else ()):
        fields = {key(name): value for name, value in message.items()}
        content = fields.get("content") or fields.get("value")
        parts = filter(_is_object, content if isinstance(content, list) else [content])
        # What a tool returns is data, whatever its keys are called.
        kinds = () if fields.get("role") == "tool" else map(_kind_of, parts)
        if name := media_in(fields) or next(filter(None, kinds), None):
            raise RowError(f"a message has `{name}`, and only text can be trained on")


def _kind_of(part: RawRow) -> str | None:
    """A part says what it is by its `type`, or in Qwen's form by its only key."""
    name = str(part.get("type")).removeprefix("input_")
    return name if name in MEDIA else media_in(part) if len(part) == 1 else None


def _is_object(value: object) -> TypeGuard[RawRow]:
    return isinstance(value, dict)
