"""From settings to a tokenizer, a model's blueprint, and corpora that are known to suit each other."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from plimsoll.config.defaults import geometry_of
from plimsoll.config.settings import Settings
from plimsoll.config.units import counted
from plimsoll.data.builtin import builtin_text
from plimsoll.data.cache import Recipe, cache_folder, tokenized
from plimsoll.data.corpus import Corpus, hold_out, open_corpus
from plimsoll.data.readers import check_readable
from plimsoll.data.rows import FieldNames
from plimsoll.data.shards import Census, Shards
from plimsoll.data.tokenizer import load_tokenizer, tokenizer_sha
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError
from plimsoll.model.blueprint import Blueprint, load_config, new_config, position_limit
from plimsoll.model.lora import Lora

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    """With what only the model's files and the data could decide."""
    tokenizer: PreTrainedTokenizerBase
    tokenizer_sha: str
    blueprint: Blueprint
    training: Corpus
    validation: Corpus | None
    longest: int
    longest_origin: str


def describe_model(
    settings: Settings, vocabulary: int, tokenizer: PreTrainedTokenizerBase | None
) -> tuple[Settings, Blueprint]:
    """The blueprint, and the settings with a default --seq-len lowered to the model's limit."""
    if settings.model is None:
        config = new_config(geometry_of(settings), settings.head_rank, vocabulary, settings.seq_len, tokenizer)
        return settings, Blueprint(config, vocabulary)
    config = load_config(settings.model, settings.trust_remote_code)
    if "seq_len" not in settings.model_fields_set:
        settings = settings.model_copy(update={"seq_len": min(settings.seq_len, position_limit(config) or 2**31)})
    return settings, Blueprint(config, vocabulary, settings.model, settings.trust_remote_code, Lora.of(settings))


def load_inputs(settings: Settings, ranks: Ranks) -> Inputs:
    # First what is quick to check, so that a typo does not cost a download.
    for name in filter(None, (settings.data, settings.val_data)):
        ranks.together(partial(check_readable, _path(name)))
    settings, tokenizer, blueprint = ranks.each(lambda: _load_model_files(settings))
    training, origin = _load_corpus(settings.data, settings, tokenizer, blueprint, ranks)
    settings = settings.model_copy(update={"pack": training.packed})
    longest, validation = training.longest, None
    if settings.val_data is not None:
        validation, validation_origin = _load_corpus(settings.val_data, settings, tokenizer, blueprint, ranks)
        if validation.longest > longest:
            longest, origin = validation.longest, validation_origin
    elif settings.val_frac:
        training, validation = hold_out(training, settings.val_frac)
    _check_positions(blueprint.config, longest)
    inputs = Inputs(settings, tokenizer, tokenizer_sha(tokenizer), blueprint, training, validation, longest, origin)
    identity = (inputs.tokenizer_sha, training.fingerprint, validation and validation.fingerprint)
    if len(set(ranks.together(lambda: identity))) > 1:
        raise InputError("The nodes have different data or tokenizers.", "Give every node the same files.")
    return inputs


def _path(name: str) -> Path:
    return Path(name).expanduser()


def _load_model_files(settings: Settings) -> tuple[Settings, PreTrainedTokenizerBase, Blueprint]:
    if settings.model is not None:
        # Before the tokenizer, so that a wrong --model is reported as that.
        load_config(settings.model, settings.trust_remote_code)
    assert settings.tokenizer is not None
    tokenizer = load_tokenizer(settings.tokenizer, settings.trust_remote_code)
    settings, blueprint = describe_model(settings, len(tokenizer), tokenizer)
    return settings, tokenizer, blueprint


def _load_corpus(
    name: str | None, settings: Settings, tokenizer: PreTrainedTokenizerBase, blueprint: Blueprint, ranks: Ranks
) -> tuple[Corpus, str]:
    """The corpus, and where its longest sample comes from."""
    cache = cache_folder(settings.cache_dir)
    fields = FieldNames(settings.text_field, settings.prompt_field, settings.response_field)
    recipe = Recipe(settings.seq_len, settings.pack, fields)
    folder = ranks.once_per_node(
        lambda: tokenized(builtin_text(cache) if name is None else _path(name), tokenizer, recipe, cache)
    )
    shards = Shards(folder)
    census, name = shards.manifest.census, name or "Python's docstrings"
    _report_losses(census, name, settings.seq_len)
    if census.highest_id >= blueprint.embedding_rows:
        raise InputError(
            f"{name} has token id {census.highest_id:,}, and the model has {blueprint.embedding_rows:,} embeddings.",
            "Give the --model or the --tokenizer that the ids were made for.",
        )
    if shards.tokens < 2:
        raise InputError(f"{name} has only one token.", "Check that it is the right file.")
    origin = f"a window of {name}" if census.packed else f"{name}, line {census.longest_line}"
    return open_corpus(shards, settings.seq_len), origin


def _report_losses(census: Census, name: str, seq_len: int) -> None:
    rows = counted(census.rows_read, "row")
    if census.rows_without_targets:
        why = "they are empty" if census.packed else f"no target lies within --seq-len {seq_len}"
        log.warning("%s: %d of %s are left out, because %s.", name, census.rows_without_targets, rows, why)
    if census.rows_truncated:
        log.warning("%s: %d of %s are truncated at --seq-len %d.", name, census.rows_truncated, rows, seq_len)


def _check_positions(config: PreTrainedConfig, longest: int) -> None:
    limit = position_limit(config)
    if limit is None or longest <= limit:
        return
    if getattr(config.get_text_config(), "rope_parameters", None) is None:
        raise InputError(f"The model has {limit:,} positions, and a sample has {longest:,}.", f"Use --seq-len {limit}.")
    log.warning("Samples of up to %d tokens are longer than the %d that the model was made for.", longest, limit)
