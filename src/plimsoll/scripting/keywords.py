"""A function's keywords, from its command's schema: checked in a call, and listed for `help` and for editors."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator
from pydantic.fields import FieldInfo

from plimsoll.config.given_rows import TAKING_ROWS
from plimsoll.config.parsing import ALIASES
from plimsoll.config.settings import FLAGS, Settings
from plimsoll.errors import InputError
from plimsoll.release.options import M, validated

F = TypeVar("F", bound=Callable[..., Any])

_OF_A_PATH = re.compile("PATH|DIR|FILE|RUN|YAML")
_PLAIN = {NoneType: "None", bool: "bool", int: "int", float: "float", str: "str"}
_WIDTH = 116


class _Source(str):
    """An annotation that a signature shows as it is written."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Keyword:
    name: str
    annotation: str
    meaning: str
    default: object = None


def keywords_of_training() -> list[Keyword]:
    """Their defaults depend on the job, and `None` leaves each to that."""
    fields = Settings.model_fields
    own = {
        name: Keyword(name, _annotation(name, fields[name], about.metavar, "None"), about.help)
        for name, about in FLAGS.items()
    }
    others = [
        Keyword(other, "bool | None", f"The same as {name}={value!r}.")
        if value
        else Keyword(other, own[name].annotation, f"The same as {name}.")
        for other, (name, value) in ALIASES["train"].items()
    ]
    return [*own.values(), *others]


def keywords_of(schema: type[BaseModel]) -> list[Keyword]:
    return [
        Keyword(name, _annotation(name, field, field.title or ""), field.description or "", field.default)
        for name, field in schema.model_fields.items()
    ]


def taking(keywords: Sequence[Keyword]) -> Callable[[F], F]:
    """Spell out a function's `**`. docs/generate_settings.py writes the result into a stub, for editors."""

    def describe(function: F) -> F:
        signature, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        own = [
            each.replace(annotation=_Source(each.annotation))
            for each in signature.parameters.values()
            if each.kind != each.VAR_KEYWORD
        ]
        more = [inspect.Parameter(k.name, kind, default=k.default, annotation=_Source(k.annotation)) for k in keywords]
        returned = _Source(signature.return_annotation)
        vars(function)["__signature__"] = inspect.Signature([*own, *more], return_annotation=returned)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", *map(_entry, keywords)])
        return function

    return describe


def options_from(keywords: Mapping[str, object], schema: type[M], command: str) -> M:
    """`None` means that one was left out."""
    _refuse_unknown(keywords, schema.model_fields, command)
    return validated(schema, {name: value for name, value in keywords.items() if value is not None})


def _refuse_unknown(given: Iterable[str], known: Mapping[str, object], command: str) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            fix = f"Did you mean `{close[0]}`?" if close else f"`help(plimsoll.{command})` lists the keywords."
            raise InputError(f"`{command}` has no keyword called {name!r}.", fix)


def _entry(keyword: Keyword) -> str:
    text = f"{keyword.name}: {keyword.meaning}"
    return textwrap.fill(text, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)


def _annotation(name: str, field: FieldInfo, metavar: str, *also: str) -> str:
    forms = ["str", "Iterable[Any]"] if name in TAKING_ROWS else _forms(field.annotation, field.metadata)
    forms += ["PathLike[str]", *also] if _OF_A_PATH.search(metavar) else also
    return " | ".join(sorted(dict.fromkeys(forms), key=lambda form: form == "None"))


def _forms(annotation: Any, metadata: Sequence[object] = ()) -> list[str]:
    """What may be given for a field, which is more than it holds: a validator takes 1e9 or `2GiB` for an int."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _forms(arguments[0], [*arguments[1:], *metadata])
    if origin in (Union, UnionType):
        return [form for each in arguments for form in _forms(each, metadata)]
    if origin is Literal:
        return [f"Literal[{', '.join(map(repr, arguments))}]"]
    if origin is tuple:
        return [f"Sequence[{' | '.join(dict.fromkeys(_forms(arguments[0])))}]", "str"]
    if annotation in (int, float) and any(isinstance(each, BeforeValidator) for each in metadata):
        return ["int", "float", "str"]
    return ["Mapping[str, Any]", "str"] if origin is dict else [_PLAIN.get(annotation, "Any")]
