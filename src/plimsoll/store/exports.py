"""What may leave this machine of a model's folder: which files, and those without local paths."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from plimsoll.config.resolve import model_name
from plimsoll.config.settings import REPEATABLE, repo_name
from plimsoll.storage.files import DamageError
from plimsoll.storage.ownership import Receipt
from plimsoll.store.catalogue import Manifest
from plimsoll.store.layout import (
    CURSOR,
    GENERATION_CONFIG,
    MANIFEST,
    MODEL_CONFIG,
    PROCESSOR_CONFIGS,
    PROGRESS,
    SUMMARY,
    TRIAL,
)

IsRepo = Callable[[str], bool]

TOKENIZER_CONFIG = "tokenizer_config.json"
_CONFIGS = (MODEL_CONFIG, GENERATION_CONFIG, "adapter_config.json", TOKENIZER_CONFIG, *PROCESSOR_CONFIGS)
_RECORDS = (SUMMARY, CURSOR, TRIAL, "prompt_format.json", "versions.json")
_WEIGHTS = ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin")
_TOKENIZER = (
    "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json",
    "additional_chat_templates/*.jinja", "vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "tekken.json",
    "tokenizer*.model", "spiece.model", "spm.model", "sentencepiece*.model", "tiktoken.model", "*.tiktoken",
)  # fmt: skip
MODEL_SETTINGS = ("model", "tokenizer", "warmstart_from", "continue_from", "ref_model", "teacher")
_MAY_BE_PATHS = (*MODEL_SETTINGS, *REPEATABLE, "chat_template")


def model_files(folder: Path) -> list[str]:
    """What Plimsoll wrote there, and what transformers would load. Anything else is somebody's own."""
    if (folder / PROGRESS).exists():
        with suppress(DamageError):
            return [MANIFEST, *Manifest.read(folder / MANIFEST).files]
    indexes = [f"{name}.index.json" for name in _WEIGHTS]
    shards = [shard for index in indexes for shard in _json(folder / index).get("weight_map", {}).values()]
    names = {*Receipt.files_in(folder), *_RECORDS, *_WEIGHTS, *indexes, *shards, *_CONFIGS, *tokenizer_files(folder)}
    return sorted(names & set(_listing(folder)))


def tokenizer_files(folder: Path) -> list[str]:
    patterns = (MODEL_CONFIG, TOKENIZER_CONFIG, "prompt_format.json", *_TOKENIZER)
    named = {name for name in _listing(folder) if any(_matches(name, pattern) for pattern in patterns)}
    return sorted(named | _code(folder))


def left_out(folder: Path) -> list[str]:
    """The top of the folder, but for the model's own."""
    own = {Receipt.FILE, *(name.partition("/")[0] for name in model_files(folder))}
    return sorted({path.name for path in folder.iterdir()} - own)


def looks_like_a_repo(name: str) -> bool:
    with suppress(ValueError):
        return bool(repo_name(name)) and not Path(name).parent.exists()
    return False


def without_paths(path: Path, is_repo: IsRepo = looks_like_a_repo) -> bytes | None:
    """The file with each local path cut down to its last part, and with no training text. `None` if it is so."""
    if path.name not in (SUMMARY, CURSOR, *_CONFIGS):
        return None
    values = _json(path)
    clean = _config_without_paths(values, is_repo)
    if path.name == SUMMARY and "settings" in values:
        clean["settings"] = settings_without_paths(values["settings"], is_repo)
    if path.name == CURSOR and values.get("state"):
        # A stream's place holds the tokens left over from a window, and the name of a broken row's file.
        clean["state"] = None
    return None if clean == values else json.dumps(clean, indent=2).encode() + b"\n"


def settings_without_paths(settings: Mapping[str, Any], is_repo: IsRepo = looks_like_a_repo) -> dict[str, Any]:
    def cut(value: Any) -> Any:
        return [cut(each) for each in value] if isinstance(value, list) else _without_path(value, is_repo)

    # What its owner asked it is no part of how a model was made, and may be private.
    told = {name: value for name, value in settings.items() if name != "sample_prompt"}
    return {name: cut(value) if name in _MAY_BE_PATHS else value for name, value in told.items()}


def _config_without_paths(config: Mapping[str, Any], is_repo: IsRepo) -> dict[str, Any]:
    clean = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            clean[key] = _config_without_paths(value, is_repo)
        elif key == "base_model_name_or_path":
            # An adapter is useless without it, and a folder is always named from the root.
            clean[key] = _without_path(value, lambda name: not name.startswith("/"))
        elif key.endswith("name_or_path"):
            clean[key] = _without_path(value, is_repo)
        elif key.endswith(("_file", "_dir", "_path")) and isinstance(value, str) and value.startswith("/"):
            # transformers finds these in the model's folder.
            del clean[key]
    return clean


def _without_path(value: Any, is_repo: IsRepo) -> Any:
    """The dots keep the name from passing for a folder or a repo."""
    is_path = isinstance(value, str) and "/" in value and not value.startswith(".../") and not is_repo(value)
    return f".../{model_name(value)}" if is_path else value


def _code(folder: Path) -> set[str]:
    """The modules that its configs name, with those that they import."""
    maps = json.dumps([_json(folder / name).get("auto_map") for name in (MODEL_CONFIG, TOKENIZER_CONFIG)])
    waiting, found = re.findall(r'"(\w+)\.\w+"', maps), set()
    while waiting:
        if (name := f"{waiting.pop()}.py") not in found and (folder / name).is_file():
            found.add(name)
            source = (folder / name).read_text(errors="replace")
            waiting += re.findall(r"^\s*from \.(?: import )?(\w+)", source, re.MULTILINE)
    return found


def _listing(folder: Path) -> Iterator[str]:
    paths = (*folder.glob("*"), *folder.glob("additional_chat_templates/*"))
    return (path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and not name.startswith(".")


def _json(path: Path) -> dict[str, Any]:
    """Whoever loads a file that is damaged says so."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
