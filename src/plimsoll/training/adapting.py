"""What a run trains of a model: by its settings, by the weights that it starts from, or by its checkpoint."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerBase

from plimsoll.config.settings import Settings, flag
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.engine.ranks import Ranks
from plimsoll.engine.specs import first_engine
from plimsoll.errors import DoesNotFitError, InputError
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.configs import load_config
from plimsoll.model.lora.adapters import Lora
from plimsoll.model.quantization.four_bit import is_stored_quantized
from plimsoll.model.tables import Tables, is_tied, never_trained
from plimsoll.training.warmstart import continuing_earlier_adapter, working_as_earlier_model

log = logging.getLogger(__name__)


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Collection[str]) -> None:
    """As ordinary words, which a decoded text shows. One that it has already is left as it is."""
    known = tokenizer.get_vocab() if tokens else {}
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])


def require_same_tokens(
    settings: Settings, name: str, tokenizer: PreTrainedTokenizerBase, source: str | None = None
) -> None:
    """The model that this setting names is given the run's token ids, so each must mean the same to it."""
    place, own = getattr(settings, name), tokenizer.get_vocab()
    if source is None:
        load_config(place, settings.trust_remote_code)
    other = load_tokenizer(source or place, settings.trust_remote_code).get_vocab()
    if differing := sorted(own.items() ^ other.items(), key=lambda each: each[::-1]):
        raise InputError(
            f"{flag(name)} {place} has another tokenizer than this run: {len(other):,} tokens against {len(own):,}, "
            f"and the first to differ is {differing[0][0]!r}.",
            "Give a model with the same tokenizer, such as another size of the same release.",
        )


@contextmanager
def naming(setting: str) -> Iterator[None]:
    """Around work on the model that this setting names. What loads or probes a model takes it for --model."""
    try:
        yield
    except (InputError, DoesNotFitError) as error:
        name = flag(setting)
        error.cause = error.cause if error.cause.startswith(name) else f"{name}: {error.cause}"
        error.fix = error.fix.replace("--model", name)
        raise


def pretrained_blueprint(settings: Settings, vocabulary: int) -> Blueprint:
    """From the config alone."""
    base = Blueprint.of_base(str(settings.model), vocabulary, settings.trust_remote_code)
    _require_trainable(settings, base)
    return replace(base, lora=Lora.of(settings, base.skeleton)) if settings.lora_rank else base


def resumed_blueprint(
    base: Blueprint, settings: Settings, adapter_config: Mapping[str, Any] | None, tensors: Collection[str]
) -> Blueprint:
    """With the checkpoint's own adapter, which a warm start or the base's weights may have shaped."""
    _require_trainable(settings, base)
    if adapter_config is None:
        return base.holding(tensors)
    base = base.adapted_by(tensors)
    return replace(base, lora=Lora.of_adapter(adapter_config, Tables.of(base.skeleton)).under(settings, base.config))


def _require_trainable(settings: Settings, base: Blueprint) -> None:
    if not is_stored_quantized(base.config):
        return
    if settings.lora_rank is None:
        raise InputError(
            f"{settings.model} is stored quantized, and such weights cannot be trained.",
            "Add --lora-rank 16, or give the model that it was made from.",
        )
    first_engine(settings).check(settings, is_quantized=True)


def fitted_to_weights(
    blueprint: Blueprint, settings: Settings, tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat, ranks: Ranks
) -> Blueprint:
    """Untied if the files are. Under LoRA, with an earlier adapter's configuration, and the rows that must train."""
    if blueprint.pretrained is None:
        if settings.warmstart_from is None:
            return blueprint
        return replace(blueprint, config=ranks.on_lead(lambda: working_as_earlier_model(blueprint.config, settings)))
    declared = replace(blueprint, lora=None) if blueprint.lora else blueprint
    is_mistied = ranks.on_lead(lambda: declared.as_stored() is not declared)
    base = declared.untied() if is_mistied else declared
    if (lora := blueprint.lora) is None:
        return base
    if is_mistied and base.embedding_rows > base.config.get_text_config().vocab_size:
        raise InputError(
            f"{base.pretrained} has two different matrices that its config calls tied. Whoever loaded the adapter "
            "would lose the head as soon as the embeddings grew for the new tokens.",
            'Set "tie_word_embeddings": false in its config.json.',
        )

    def fit() -> Lora:
        fitted = continuing_earlier_adapter(lora, settings, base)
        fitted = fitted.training_tokens(_tokens_to_train(base, settings, tokenizer, prompts), base.skeleton)
        return fitted.with_distinct_rows(Tables.of(base.skeleton)) if is_mistied else fitted

    return replace(base, lora=ranks.on_lead(fit))


def _tokens_to_train(
    base: Blueprint, settings: Settings, tokenizer: PreTrainedTokenizerBase, prompts: PromptFormat
) -> set[int]:
    """The new ones, and those that the model must read or write but never has."""
    encoder, tables = Encoder(tokenizer), Tables.of(base.skeleton)
    markers = set(encoder.template_token_ids()) if prompts.kind == "chat" else set()
    tokens = {*range(base.config.get_text_config().vocab_size, base.embedding_rows)}
    tokens |= {*tokenizer.convert_tokens_to_ids(list(settings.add_tokens))}
    tokens |= _never_trained(base, tables.head, markers.union(encoder.stop_ids(prompts)))
    return tokens if is_tied(base.skeleton) else tokens | _never_trained(base, tables.embeddings, markers)


def _never_trained(base: Blueprint, module: str, ids: Collection[int]) -> set[int]:
    if not ids:
        return set()
    if (table := base.stored_tables.get(module)) is None:
        log.info("%s is no plain matrix in the files of %s, so its rows count as trained.", module, base.pretrained)
        return set()
    return never_trained(table, sorted(ids), getattr(base.config.get_text_config(), "initializer_range", None))
