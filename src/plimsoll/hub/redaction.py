"""Keeping credentials out of whatever is printed, logged or sent as a heartbeat."""

import logging
import re

import huggingface_hub

_MASK = "(the token)"
# A token that is no legal header value is quoted in the library's complaint about it.
_TOKENS = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bBearer .*")
_URL = re.compile(r"(?P<scheme>https?://)(?:[^/\s]*@)?(?P<place>[^\s?'\")]*)(?:\?[^\s'\")]*)?")


def redacted(text: str) -> str:
    """Without tokens, and without any URL's login and query, which is where a storage URL has its signature."""
    if token := huggingface_hub.get_token():
        text = text.replace(token, _MASK)
    return _URL.sub(r"\g<scheme>\g<place>", _TOKENS.sub(_MASK, text))


def redact_record(record: logging.LogRecord) -> bool:
    """A filter for a logger."""
    record.msg, record.args = redacted(record.getMessage()), None
    return True
