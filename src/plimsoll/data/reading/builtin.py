"""The demo's text: docstrings of Python's standard library, which every machine has."""

import ast
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from plimsoll.errors import InputError
from plimsoll.storage.files import write_atomically

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SHORTEST = 60


def builtin_text(cache: Path) -> Path:
    """A JSONL file of the docstrings, written on first use."""
    path = cache / f"python-{sysconfig.get_python_version()}-docstrings.jsonl"
    if not path.exists():
        rows = "".join(json.dumps({"text": text}) + "\n" for text in _docstrings())
        if not rows:
            raise InputError("This Python has no source files to take the demo's text from.", "Give --data FILE.")
        write_atomically(path, rows.encode())
    return path


def _docstrings() -> Iterator[str]:
    """Parsed, not imported: some modules do things when they are imported."""
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(source.read_bytes())):
            text = ast.get_docstring(node) if isinstance(node, _DOCUMENTED) else None
            if text and len(text) >= _SHORTEST and text.isascii():
                yield " ".join(text.split())
