"""Which model --teacher is, whether it suits the run, and whether it is still the one that the run began with."""

from importlib.util import find_spec

from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.state import Records
from plimsoll.config.resolve import another_run
from plimsoll.config.settings import Settings
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError, missing_extra
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.configs import load_config
from plimsoll.model.lora.adapters import base_revision
from plimsoll.model.quantization.four_bit import FourBit
from plimsoll.model.teacher import TeacherBlueprint
from plimsoll.training.adapting import naming, require_same_tokens


def describe_teacher(settings: Settings, vocabulary: int, revision: str | None = None) -> TeacherBlueprint | None:
    """From its config alone."""
    if settings.teacher is None:
        return None
    with naming("teacher"):
        model = Blueprint.of_base(settings.teacher, vocabulary, settings.trust_remote_code, revision)
    return TeacherBlueprint(model, FourBit.TEXT if settings.teacher_in_4bit else None)


def resolve_teacher(
    settings: Settings, tokenizer: PreTrainedTokenizerBase, stored: Records | None, ranks: Ranks
) -> TeacherBlueprint | None:
    """A checkpoint does not hold it, so every launch and every node must load the very same."""
    if (name := settings.teacher) is None:
        return None
    if stored is None:
        with naming("teacher"):
            ranks.on_lead(lambda: require_same_tokens(settings, "teacher", tokenizer))
    earlier = stored.progress.teacher_revision if stored else None
    revision = ranks.on_lead(lambda: _revision(settings, name, earlier))
    ranks.once_per_node(lambda: None if ranks.is_lead else _require_the_leads(name, revision))
    teacher = ranks.each(lambda: describe_teacher(settings, len(tokenizer), revision))
    if teacher and teacher.n_in_4bit and find_spec("bitsandbytes") is None:
        raise missing_extra("A 4-bit teacher", "bitsandbytes", "qlora")
    return teacher


def _revision(settings: Settings, name: str, earlier: str | None) -> str:
    try:
        return base_revision(name, earlier)
    except InputError:
        with naming("teacher"):
            load_config(name, settings.trust_remote_code)
        raise another_run(f"The teacher, {name}, has other weights or another config than it had.") from None


def _require_the_leads(name: str, revision: str) -> None:
    try:
        base_revision(name, revision)
    except InputError:
        raise InputError(f"The nodes have different teachers at {name}.", "Give every node the same files.") from None
