"""A user's text on a card, where it must stay text."""

import html
import re

from plimsoll.console import printable

# Inside a word, an underscore means nothing.
_MARKUP = re.compile(r"[\\`*\[\]|~$\n\t]|(?<![^\W_])_|_(?![^\W_])")
_PLAIN_CODE = re.compile(r"[\w ./*+=:@,-]+")


def as_text(text: object) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", html.escape(printable(text), quote=False))


def as_code(text: str) -> str:
    """No escape works between backticks."""
    return f"`{text}`" if _PLAIN_CODE.fullmatch(text) else f"<code>{as_text(text)}</code>"
