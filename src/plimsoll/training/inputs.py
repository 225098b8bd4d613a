"""From settings to a tokenizer, a model's blueprint, and data that are known to suit each other."""

import logging
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from plimsoll.checkpoint.companions import Companions
from plimsoll.config.resolve import geometry_of
from plimsoll.config.settings import Settings
from plimsoll.data.encoding.chat import default_template
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.tokenizer import load_tokenizer, tokenizer_sha
from plimsoll.data.shards.mix import Mix
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError
from plimsoll.model.blueprint import Blueprint, load_config, new_config, position_limit
from plimsoll.model.lora import Lora
from plimsoll.training.feeding import Data, Found, Loader, find_data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    """With what only the model's files and the data could decide."""
    tokenizer: PreTrainedTokenizerBase
    tokenizer_sha: str
    blueprint: Blueprint
    data: Data

    def companions(self) -> Companions:
        eos, *other_stops = Encoder(self.tokenizer).stop_ids(self.data.prompts)
        generation = self.blueprint.generation_config(eos)
        stops = [generation.eos_token_id] if isinstance(generation.eos_token_id, int) else generation.eos_token_id
        if missing := [token for token in other_stops if token not in stops]:
            generation.eos_token_id = stops + missing
        config, adapter = self.blueprint.skeleton.config, self.blueprint.adapter_config
        return Companions(config, generation, self.tokenizer, adapter, self.data.prompts)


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


def load_inputs(settings: Settings, given: Settings, ranks: Ranks) -> Inputs:
    # First the data, so that a typo does not cost the download of a model.
    training, validation = find_data(settings, ranks)
    if isinstance(training.content, Mix) and not given.streaming:
        # A preset's habit of streaming is not meant for a mix.
        settings = settings.model_copy(update={"streaming": False})
    settings, tokenizer, blueprint = ranks.each(lambda: load_model_files(settings, given, training))
    data = Loader(settings, tokenizer, blueprint.embedding_rows, ranks).load(training, validation)
    # The commit is stored, so that a resume reads the same files however the data set has grown.
    revision = settings.data_revision or training.source.revision
    settings = settings.model_copy(update={"pack": data.steps.packed, "data_revision": revision})
    _check_positions(blueprint.config, data.longest)
    if (settings.keep_best or settings.val_every) and data.validation is None:
        raise InputError(
            f"{'--keep-best' if settings.keep_best else '--val-every'} needs data to validate on.",
            "Give --val-frac 0.05, or --val-data FILE.",
        )
    if data.prompts.kind == "chat" and not tokenizer.chat_template:
        tokenizer.chat_template = default_template(tokenizer)
    inputs = Inputs(settings, tokenizer, tokenizer_sha(tokenizer), blueprint, data)
    trained_on = data.steps.start(settings.seq_len).dataset_files_sha
    identity = (inputs.tokenizer_sha, trained_on, data.validation and data.validation.fingerprint)
    if len(set(ranks.together(lambda: identity))) > 1:
        raise InputError("The nodes have different data or tokenizers.", "Give every node the same files.")
    return inputs


def load_model_files(
    settings: Settings, given: Settings, data: Found
) -> tuple[Settings, PreTrainedTokenizerBase, Blueprint]:
    """A new model takes a mix's own tokenizer, unless the user has named another."""
    if settings.model is not None:
        # Before the tokenizer, so that a wrong --model is reported as that.
        load_config(settings.model, settings.trust_remote_code)
    place = str(settings.tokenizer)
    if isinstance(data.content, Mix) and settings.model is None and given.tokenizer is None:
        place = data.content.tokenizer
        settings = settings.model_copy(update={"tokenizer": data.content.manifest.tokenizer})
    tokenizer = load_tokenizer(place, settings.trust_remote_code)
    settings, blueprint = describe_model(settings, len(tokenizer), tokenizer)
    return settings, tokenizer, blueprint


def _check_positions(config: PreTrainedConfig, longest: int) -> None:
    limit = position_limit(config)
    if limit is None or longest <= limit:
        return
    if getattr(config.get_text_config(), "rope_parameters", None) is None:
        raise InputError(f"The model has {limit:,} positions, and a sample has {longest:,}.", f"Use --seq-len {limit}.")
    log.warning("Samples of up to %d tokens are longer than the %d that the model was made for.", longest, limit)
