"""How a run writes its prompts, and whether that is how its model or its teacher was trained to read them."""

import logging
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from plimsoll.checkpoint.saved import open_model
from plimsoll.config.settings import PREFERENCES, Settings
from plimsoll.data.encoding.choice import choose_template, follow_mix, template_for_base
from plimsoll.data.encoding.tokenizer import bare_template, default_template, load_tokenizer
from plimsoll.data.reading.rows import NO_TEMPLATE, PromptFormat
from plimsoll.data.shards.mix import Mix
from plimsoll.training.sources import FoundData

log = logging.getLogger(__name__)


def with_the_datas_template(settings: Settings, tokenizer: PreTrainedTokenizerBase, data: FoundData) -> Settings:
    """Gives `tokenizer` the template that a mix was written in, or that a model with none needs for its data."""
    if isinstance(data.content, Mix) and data.content.manifest.prompts.kind == "chat":
        follow_mix(tokenizer, data.content.tokenizer, settings.trust_remote_code)
    if tokenizer.chat_template:
        return settings
    choose_template(tokenizer, name := template_for_base(data.has_chats))
    # Stored, so that a resume writes pairs alike, even if chats in a late file have given the model a template since.
    return settings.model_copy(update={"chat_template": name})


def keeps_pairs_raw(earlier: PromptFormat | None, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether a run that goes on from this one leaves pairs out of the template, which is in `tokenizer`.

    A base with no template has raw pairs without anyone's asking, and is a chat model once it has seen chats.
    """
    if earlier is None or not earlier.options.raw_pairs or not tokenizer.chat_template:
        return False
    return earlier.kind != "chat" or bare_template(tokenizer) != default_template(tokenizer)


def warn_of_another_format(
    settings: Settings, prompts: PromptFormat, tokenizer: PreTrainedTokenizerBase, known: PromptFormat | None = None
) -> None:
    """`known` is that of the checkpoint which the run continues from. A fine-tune may teach any form that it likes."""
    if settings.teacher is not None:
        _warn_of_the_teachers(settings, prompts, tokenizer)
    elif settings.objective in PREFERENCES:
        _warn_of_the_models(settings, prompts, tokenizer, known or _recorded(settings))


def _warn_of_the_models(
    settings: Settings, prompts: PromptFormat, tokenizer: PreTrainedTokenizerBase, known: PromptFormat | None
) -> None:
    """Preferences rank replies that the model can write already, which it can only to prompts of a form it knows."""
    if known is None or known.kind in ("text", "ids"):
        if not tokenizer.chat_template or settings.chat_template == NO_TEMPLATE:
            return
        known = PromptFormat(kind="chat")
    if _in_words(known) != _in_words(prompts):
        log.warning(
            "%s takes its prompts %s, and this run writes them %s, so what it learns may not carry over. Give rows of "
            "the kind that it was fine-tuned on. `plimsoll preview` shows how they are written.",
            settings.continue_from or settings.warmstart_from or settings.model,
            _in_words(known),
            _in_words(prompts),
        )


def _warn_of_the_teachers(settings: Settings, prompts: PromptFormat, tokenizer: PreTrainedTokenizerBase) -> None:
    """The teacher reads the student's tokens, and is at its best only in its own template."""
    if prompts.kind in ("text", "ids"):
        return
    own = load_tokenizer(str(settings.teacher), settings.trust_remote_code)
    if own.chat_template and (prompts.kind != "chat" or bare_template(own) != bare_template(tokenizer)):
        log.warning(
            "The teacher's chat template is not what these rows are written in, so it may predict their replies "
            "badly. --chat-template %s gives the student that template.",
            settings.teacher,
        )


def _recorded(settings: Settings) -> PromptFormat | None:
    if settings.warmstart_from is not None:
        return PromptFormat.in_folder(open_model(settings.warmstart_from, settings.trust_remote_code).folder)
    return PromptFormat.in_folder(Path(settings.model).expanduser()) if settings.model else None


def _in_words(prompts: PromptFormat) -> str:
    if prompts.kind == "chat":
        return "in a chat template"
    return "as bare text" if prompts.template == "{prompt}" else f"as {prompts.template!r}"
