"""The keys and defaults of TRL's command line, as of version 1.21. One config may serve several of its trainers."""

from dataclasses import replace
from pathlib import Path

from plimsoll.data.reading.rows import Chat, Example, Exchange, judged
from plimsoll.data.reading.source import Listing, Source
from plimsoll.errors import InputError
from plimsoll.migration import sources, trainer
from plimsoll.migration.rules import (
    EXECUTION,
    IDLE,
    REPORTING,
    Rules,
    Values,
    choice,
    count,
    dropped,
    each,
    if_on,
    number,
    only,
    refused,
    sections,
    switch,
    text,
    to,
)
from plimsoll.migration.translation import Translation
from plimsoll.plan.doctor.facts import TRANSFORMERS

SIGNS = TRANSFORMERS.signs | {"model_name_or_path", "dataset_name"}
METHODS = ("sft", "dpo", "kto", "orpo", "cpo")
_LOSSES = {
    "sft": {"nll": "lm", "chunked_nll": "lm"},
    "dpo": {"sigmoid": "dpo", "ipo": "ipo"},
    "kto": {"kto": "kto"},
    "orpo": {"orpo": "orpo"},
    "cpo": {"simpo": "simpo"},
}
"""Ours for each of a trainer's `loss_type`s that has a counterpart."""
_DEFAULT_LOSSES = {"sft": "nll", "dpo": "sigmoid", "kto": "kto", "orpo": "orpo", "cpo": "sigmoid"}
_METHOD_OF_LOSS = {loss: method for method, losses in _LOSSES.items() for loss in losses}
_TELLING = {"cpo_alpha": "cpo", "simpo_gamma": "cpo", "good_weight": "kto", "bad_weight": "kto"}

_DATASET: Rules = {**sources.LOAD_DATASET, **each(refused(), "data_dir columns fraction")}

RULES: Rules = {
    "trainer": choice({method: {"method": method} for method in METHODS}),
    "loss_type": choice({loss: {"loss": loss} for loss in _METHOD_OF_LOSS}),
    "beta": to("beta"),
    "cpo_alpha": to("cpo_alpha", number),
    "desirable_weight": to("good_weight", number),
    "undesirable_weight": to("bad_weight", number),
    "disable_dropout": only("true"),
    "f_divergence_type": only("reverse_kl"),
    "dataset_name": to("path", text),
    "dataset_config": to("config", text),
    "dataset_train_split": to("train_split", text),
    "dataset_test_split": to("test_split", text),
    "dataset_streaming": if_on(streaming=True),
    "datasets": sections("datasets"),
    "test_split_size": trainer.HELD_OUT,
    "dataset_text_field": to("text_field"),
    "max_length": replace(to("seq_len"), if_null={"seq_len": None}),
    "max_seq_length": to("seq_len"),
    "truncation_mode": only("keep_start"),
    "packing_strategy": choice({"bfd": {}, "ffd": {}, "wrapped": {"wraps": True}}),
    "completion_only_loss": switch("completion_only"),
    "assistant_only_loss": if_on(assistant_only=True),
    "chat_template_path": to("chat_template"),
    "eos_token": refused("if it is the tokenizer's own or closes the template's turns, leave it out"),
    "pad_token": dropped("no such token is trained on"),
    "use_peft": if_on(adapts=True),
    "lora_r": to("lora_rank"),
    **each(trainer.TARGETS, "lora_target_modules lora_target_parameters"),
    "lora_modules_to_save": trainer.WHOLE_PARTS,
    "lora_task_type": only("causal_lm"),
    "load_in_4bit": if_on(load_in_4bit=True),
    "bnb_4bit_quant_type": only("nf4"),
    "use_bnb_nested_quant": if_on(quantizes_twice=True),
    "router_aux_loss_coef": to("balance_weight"),
    "num_processes": to("gpus", count),
    **trainer.TRAINING_ARGUMENTS,
    "train_sampling_strategy": choice({"random": {}, "group_by_length": {}, "sequential": {"is_in_order": True}}),
    **each(
        refused(),
        """load_in_8bit label_smoothing loss_weights use_weighting sync_ref_model alpha max_prompt_length
        max_completion_length dataset_kwargs.* is_encoder_decoder reward_* num_generations""",
    ),
    **each(
        EXECUTION,
        """dtype torch_dtype model_init_kwargs.dtype model_init_kwargs.attn_implementation padding_free env.*
        bnb_4bit_quant_storage accelerate_config ignore_bias_buffers""",
    ),
    **each(REPORTING, "eval_packing generate_during_eval"),
    **each(IDLE, "shuffle_dataset ref_model_mixup_alpha ref_model_sync_steps discopop_tau f_alpha_divergence_coef"),
}

DEFAULTS = trainer.DEFAULTS | {
    "seq_len": 1024,
    "lora_rank": 16,
    "lora_alpha": 32.0,
    "lora_dropout": 0.05,
    "cpo_alpha": 1.0,
    "save_every_steps": 500,
    # TRL puts messages through the template, but no prompt that is text.
    "chat_template": "none",
    "train_split": "train",
    "test_split": "test",
}


def finish(translation: Translation) -> None:
    values = translation.values
    _data(translation)
    first = _first_row(values)
    method = values.get("method") or _method(translation, first)
    loss = values.get("loss", _DEFAULT_LOSSES[method])
    if loss in _LOSSES[method]:
        values["objective"] = _LOSSES[method][loss]
    else:
        translation.problems.setdefault("loss_type", f"{loss} has no counterpart under `trl {method}`")
    if method == "kto":
        translation.notes.append("The rows are shuffled. TRL's KTO takes them in the order of the file.")
    elif values.get("is_in_order"):
        translation.problems[translation.key_of("is_in_order")] = "the rows are always shuffled"
    if "lr" not in translation.origins:
        values["lr"] = 2e-5 if method == "sft" else 1e-6
    _rows(translation, first, method)
    if values.get("packs") and values.get("wraps"):
        values |= {"pack": True, "cross_document": True}
    if values.get("load_in_4bit") and not values.get("quantizes_twice"):
        translation.notes.append("The scales of the 4-bit weights are quantized too, as under use_bnb_nested_quant.")


def _data(translation: Translation) -> None:
    values = translation.values
    listed = translation.entries("datasets", _DATASET)
    if listed or "path" not in values:
        translation.drop("`datasets` takes its place", "path")
        sources.train_on(translation, listed)
        return
    translation.drop("TRL splits only `datasets`", "val_frac")
    named = {"path": values["path"], "name": values.get("config")}

    def source(split: str) -> list[Values]:
        return [{"place": "dataset_name"} | translation.read(named | {"split": split}, _DATASET, "dataset_name.")]

    sources.train_on(translation, source(values["train_split"]))
    if values.get("validates") and Source(values["path"]).may_have_splits:
        sources.validate_on(translation, source(values["test_split"]))


def _first_row(values: Values) -> Example | None:
    """Only of data that is on this disk. Its faults are for `plimsoll train` to report."""
    if not (values.get("data") and Path(values["data"][0]).expanduser().exists()):
        return None
    try:
        return Listing.of(Source(values["data"][0], values.get("data_config"), values.get("data_split"))).first
    except InputError:
        return None


def _method(translation: Translation, first: Example | None) -> str:
    """It is a word of TRL's command, and not in the config."""
    given = translation.origins
    if told := [method for name, method in _TELLING.items() if name in given]:
        return told[0]
    if "loss" in given:
        return _METHOD_OF_LOSS[translation.values["loss"]]
    method = "dpo" if "beta" in given or (first is not None and judged(first) == "chosen") else "sft"
    translation.notes.append(
        f"This is taken for a config of `trl {method}`. If not, import it with --set trainer=NAME."
    )
    return method


def _rows(translation: Translation, first: Example | None, method: str) -> None:
    if method == "sft":
        translation.values["train_on"] = _targets(translation, first)
    if method != "sft" or isinstance(first, Chat) or _is_completion(first):
        translation.drop("these rows are not plain text", "text_field")
    elif isinstance(first, Exchange):
        translation.values.setdefault("text_field", "text")  # TRL knows no other kind of pair.


def _targets(translation: Translation, first: Example | None) -> str:
    """TRL leaves out the prompt of a completion, but by default no turn of a chat."""
    values = translation.values
    if values.get("assistant_only") or "completion_only" in values:
        is_chat = isinstance(first, Chat) and not _is_completion(first)
        return "replies" if values.get("assistant_only") or (values["completion_only"] and not is_chat) else "all"
    if first is None and "text_field" not in values:
        translation.notes.append(
            'The rows were not seen. To do as TRL does, set train_on = "replies" if they have a `prompt` and a '
            '`completion`, and text_field = "text" if they have a `text` beside an instruction or a question.'
        )
    return "replies" if _is_completion(first) else "all"


def _is_completion(row: Example | None) -> bool:
    return (isinstance(row, Exchange) and row.style == "completion") or (isinstance(row, Chat) and row.context > 0)
