"""llama.cpp's own programs, where they are on the PATH: one makes the 4-bit types, and one runs a file."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plimsoll.errors import InputError

QUANTIZER, SCORER = "llama-quantize", "llama-perplexity"
_BLOCK = 32


class LlamaCppError(Exception):
    """A program failed. The message is its own."""


@dataclass(frozen=True)
class Scores:
    tokens: list[int]
    first: int
    """The position of the first row."""
    log_probabilities: np.ndarray
    floors: np.ndarray
    """Each row is cut off at 16 below its largest value."""


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def require_quantizer(kind: str) -> None:
    if not is_installed(QUANTIZER):
        raise InputError(
            f"{kind} is made by llama.cpp's {QUANTIZER}, which is not on the PATH.",
            "Install llama.cpp, as with `conda install -c conda-forge llama.cpp`, or use --gguf-type q8_0.",
        )


def require_whole_blocks(row_lengths: Iterable[int], kind: str) -> None:
    if misfit := next((length for length in row_lengths if length % _BLOCK), None):
        raise InputError(
            f"{kind} stores weights in blocks of {_BLOCK}, and this model has rows of {misfit}.",
            "Use --gguf-type q8_0.",
        )


def quantize(source: Path, to: Path, kind: str) -> None:
    try:
        _run(QUANTIZER, source, to, kind.upper())
    except LlamaCppError as error:
        raise InputError(f"Cannot make {kind}: {error}.", "Check the free space, or use --gguf-type q8_0.") from None


def score(model: Path, text: str, length: int, adds_bos: bool, adds_space: bool) -> Scores:
    """Of the second half of the text's first `length` tokens, which is all that the program scores.

    The file may be set to begin a chat, so what goes before a plain text is given here.
    """
    with tempfile.TemporaryDirectory(prefix="plimsoll-") as scratch:
        prompt, result = Path(scratch, "text"), Path(scratch, "logits")
        # It wants twice the tokens that it reads.
        prompt.write_bytes(" ".join([text] * 3).encode())
        before = {"add_bos_token": adds_bos, "add_space_prefix": adds_space}
        start = ",".join(f"tokenizer.ggml.{key}=bool:{str(value).lower()}" for key, value in before.items())
        sizes = ("-c", length, "-b", length, "--chunks", 1)
        exactly = ("--device", "none", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape")
        _run(SCORER, "-m", model, "-f", prompt, "--save-all-logits", result, "--override-kv", start, *sizes, *exactly)
        return _parse(result.read_bytes())


def _parse(content: bytes) -> Scores:
    """After `_logits_`: three sizes, the tokens, and in each row a scale, a floor and 16 bits for each token."""
    try:
        length, vocabulary, _ = map(int, np.frombuffer(content, np.int32, count=3, offset=8))
        tokens = np.frombuffer(content, np.int32, count=length, offset=20)
        row = np.dtype([("scale", "f4"), ("floor", "f4"), ("values", "u2", vocabulary + vocabulary % 2)])
        rows = np.frombuffer(content, row, count=length - 1 - length // 2, offset=20 + tokens.nbytes)
    except ValueError:
        raise LlamaCppError(f"{SCORER} saved no logits") from None
    floors = rows["floor"][:, None]
    return Scores(
        tokens.tolist(), length // 2, rows["values"][:, :vocabulary] * rows["scale"][:, None] + floors, floors
    )


def _run(*words: object) -> None:
    ended = subprocess.run(list(map(str, words)), stdin=subprocess.DEVNULL, capture_output=True)
    if ended.returncode:
        lines = ended.stderr.decode(errors="replace").splitlines()
        errors = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
        said = "".join(errors[:1] or lines[-1:]).strip()
        raise LlamaCppError(f"{words[0]} ended with status {ended.returncode}: {said}")
