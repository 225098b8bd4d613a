"""LLaMA-Factory's keys and defaults, as of version 0.9.5, and its dataset_info.json."""

from pathlib import Path

from plimsoll.config.documents import Section, flattened, read_sections
from plimsoll.config.settings import WITH_A_REFERENCE
from plimsoll.migration import sources, trainer
from plimsoll.migration.rules import (
    EXECUTION,
    IDLE,
    LOADING,
    MERGE_IT,
    REPORTING,
    KeyRule,
    Rules,
    Values,
    choice,
    dropped,
    each,
    if_on,
    names,
    number,
    only,
    refused,
    switch,
    text,
    to,
)
from plimsoll.migration.translation import Translation

SIGNS = frozenset({"stage", "finetuning_type", "template", "dataset", "dataset_dir", "cutoff_len", "lora_target"})
_INFO = "dataset_info.json"
_ALPACA_COLUMNS = (("instruction", "output"), ("instruction", "response"), ("instruction", None))

_DATASET: Rules = {
    "file_name": to("file", text),
    "hf_hub_url": to("path", text),
    **each(KeyRule(lambda _: {}), "ms_hub_url om_hub_url file_sha1 ranking"),
    "subset": to("data_config"),
    "split": sources.SPLIT,
    "formatting": choice({"alpaca": {}, "sharegpt": {"is_chat": True}, "openai": {"is_chat": True}}),
    "columns.messages": sources.CHAT_FIELD,
    **{f"columns.{name}": to(name, text) for name in ("prompt", "query", "response")},
    **{f"columns.{name}": only(name) for name in ("history", "tools", "chosen", "rejected")},
    "columns.system": only("system", "system_prompt"),
    "columns.kto_tag": only("kto_tag", "label"),
    **each(refused("only text is trained on"), "columns.images columns.videos columns.audios"),
    "tags.role_tag": only("role", "from"),
    "tags.content_tag": only("content", "value", "text"),
    "tags.user_tag": only("user", "human"),
    "tags.assistant_tag": only("assistant", "gpt", "model", "bot"),
    "tags.system_tag": only("system"),
    "tags.observation_tag": only("observation", "tool", "function"),
    "tags.function_tag": only("function_call", "tool_call"),
    **each(refused(), "folder num_samples script_url cloud_file_name"),
}

RULES: Rules = {
    **trainer.TRAINING_ARGUMENTS,
    "stage": choice(
        {"sft": {}, "pt": {"is_text": True}, "dpo": {"is_paired": True}, "kto": {"objective": "kto"}},
    ),
    "pref_loss": choice({"sigmoid": {"loss": "dpo"}} | {name: {"loss": name} for name in ("ipo", "orpo", "simpo")}),
    "pref_beta": to("beta"),
    "kto_chosen_weight": to("good_weight", number),
    "kto_rejected_weight": to("bad_weight", number),
    "ref_model": to("ref_model"),
    "do_train": choice({"true": {}}, "`plimsoll eval` and `plimsoll generate` take a model as it is"),
    "finetuning_type": choice(
        {"lora": {"adapts": True}, "full": {"adapts": False}},
        "lora and full have one. In place of freeze, import it as full, and set `freeze` to globs of the parameters "
        "that do not train, such as *.embed_tokens.* and *.layers.[0-9].*",
    ),
    **each(dropped("it is only for finetuning_type: freeze"), "freeze_trainable_* freeze_extra_modules"),
    "lora_rank": to("lora_rank"),
    "lora_target": trainer.TARGETS,
    "additional_target": trainer.WHOLE_PARTS,
    "adapter_name_or_path": trainer.EARLIER_ADAPTER,
    "create_new_adapter": if_on(adapts_anew=True),
    "quantization_bit": choice({"4": {"load_in_4bit": True}}),
    "quantization_method": only("bnb", "bitsandbytes"),
    "quantization_type": only("nf4"),
    "double_quantization": only("true"),
    **each(to("add_tokens"), "add_tokens add_special_tokens"),
    "resize_vocab": if_on(resizes=True),
    "dataset": to("dataset", names),
    "eval_dataset": to("eval_dataset", names),
    "dataset_dir": to("dataset_dir", text),
    "mix_strategy": only("concat"),
    "max_samples": to("max_rows"),
    "val_size": trainer.HELD_OUT,
    "cutoff_len": to("seq_len"),
    "neat_packing": if_on(packs=True, keeps_samples_apart=True),
    "template": KeyRule(lambda name: {"chat_template": "none"} if name == "empty" else trainer.TEMPLATE.read(name)),
    "enable_thinking": switch("enable_thinking"),
    "default_system": to("system"),
    "train_on_prompt": if_on(train_on="all"),
    "mask_history": if_on(train_on="last"),
    "moe_aux_loss_coef": to("balance_weight"),
    "early_stopping_steps": to("early_stop"),
    **each(only("true"), "freeze_vision_tower freeze_multi_modal_projector ignore_pad_token_for_loss"),
    "use_muon": refused(trainer.OUR_MUON),
    **each(
        refused(),
        """pref_ftx pref_bco_weight dpo_label_smoothing ref_model_* reward_model* ppo_* freeze_* pissa_* oft_*
        use_galore use_apollo use_badam use_adam_mini use_llama_pro use_*_loss use_kt interleave_probs
        rope_scaling shift_attn mixture_of_depths train_from_scratch disable_shuffling tool_format tokenized_path
        new_special_tokens_config split_special_tokens *_model_parallel_size""",
    ),
    **each(
        EXECUTION,
        """flash_attn pure_bf16 use_unsloth* enable_liger_kernel use_v1_kernels disable_gradient_checkpointing
        use_reentrant_gc upcast_* preprocessing_* buffer_size""",
    ),
    **each(REPORTING, "plot_loss compute_accuracy eval_on_each_dataset predict_with_generate print_param_status"),
    **each(LOADING, "overwrite_cache use_fast_tokenizer *_hub_token"),
    **each(IDLE, "image_* video_* audio_* galore_* apollo_* badam_* asft_alpha eaft_alpha"),
}

DEFAULTS = trainer.DEFAULTS | {
    "adapts": True,
    "lora_rank": 8,
    "lora_targets": trainer.ALL_LINEAR,
    "seq_len": 2048,
    "save_every_steps": 500,
    "balances": False,
    "loss": "dpo",
    "dataset_dir": "data",
}


def finish(translation: Translation) -> None:
    values = translation.values
    listed = _datasets(translation, "dataset")
    sources.train_on(translation, listed)
    sources.validate_on(translation, _datasets(translation, "eval_dataset"))
    if values.get("is_paired"):
        values["objective"] = values["loss"]
    _earlier_adapter(translation)
    trainer.note_experts(translation)
    if values.get("resizes") or "add_tokens" in values:
        values.setdefault("lora_also", ("embeddings", "head"))  # Its default, once the vocabulary may grow.
    if values["objective"] == "orpo":
        translation.notes.append("ORPO's cross-entropy takes in the prompt, as in TRL. LLaMA-Factory's does not.")
    if values.get("is_text"):
        unused = ("chat_template", "template_name", "enable_thinking", "system", "train_on")
        translation.drop("plain text has no template and no turns", *unused)
        values["pack"] = values["cross_document"] = values.get("packs", True)
    else:
        _note_dialogues(translation, listed)


def _note_dialogues(translation: Translation, listed: list[Values]) -> None:
    values, notes = translation.values, translation.notes
    if values["objective"] == "lm" and values.get("packs") and not values.get("keeps_samples_apart"):
        notes.append("Packed samples do not attend to each other, as under neat_packing.")
    if values.get("enable_thinking") is False:
        notes.append("Reasoning in the replies is trained on. With enable_thinking off, LLaMA-Factory takes it out.")
    if not all(source.get("is_chat") for source in listed):
        notes.append(
            f"A row's `input`, `system` and `history` are read even if {_INFO} does not name them, and a blank line "
            "comes before the `input`."
        )


def _earlier_adapter(translation: Translation) -> None:
    values = translation.values
    if "warmstart_from" not in values:
        translation.drop("there is no earlier adapter", "adapts_anew")
    elif values.get("adapts_anew"):
        translation.problems["create_new_adapter"] = f"a second adapter has no counterpart; {MERGE_IT}"
    elif values["objective"] in WITH_A_REFERENCE and "ref_model" not in values and "model" in values:
        values["ref_model"] = values["model"]
        translation.notes.append(
            "As in LLaMA-Factory, the reference is the base without the earlier adapter. To have it with that adapter, "
            "take out ref_model."
        )


def _datasets(translation: Translation, key: str) -> list[Values]:
    wanted, folder = translation.values.get(key, ()), translation.values["dataset_dir"]
    if folder == "ONLINE" or not wanted:
        return [{"place": name, "path": name} for name in wanted]
    # It is run from its project's root, which is above the config.
    roots = (Path(), *translation.path.absolute().parents)
    info = next(filter(Path.is_file, (root / Path(folder).expanduser() / _INFO for root in roots)), None)
    if info is None:
        translation.problems["dataset_dir"] = f"there is no {_INFO} in {folder}; give the folder that has it"
        return []
    entries = {name: entry for name, entry in read_sections(info) if isinstance(entry, Section)}
    if unknown := [name for name in wanted if name not in entries]:
        translation.problems[key] = f"{info} has no {', '.join(unknown)}"
    return [_source(translation, info, name, entries[name]) for name in wanted if name in entries]


def _source(translation: Translation, info: Path, name: str, entry: Section) -> Values:
    place = f"{_INFO}[{name}]"
    source = {"place": place} | translation.read(flattened(entry, info), _DATASET, f"{place}.")
    if "file" in source:
        source.setdefault("path", str(info.parent / source["file"]))
    prompt, response = source.get("prompt", "instruction"), source.get("response")
    if source.get("query", "input") != "input":
        translation.problems[f"{place}.columns.query"] = "this column is read only under the name `input`"
    if translation.values.get("is_text"):
        return source | {"text_field": prompt}
    if (prompt, response) in _ALPACA_COLUMNS:
        return source
    # Of a pair of replies, the first is named.
    return source | {"prompt_field": prompt, "response_field": response or "chosen"}
