"""axolotl's keys and defaults, as of version 0.21."""

from pathlib import Path
from typing import Any

from plimsoll.config.settings import WITH_A_REFERENCE
from plimsoll.data.reading.source import is_hub_name
from plimsoll.migration import sources, trainer
from plimsoll.migration.rules import (
    EXECUTION,
    IDLE,
    LOADING,
    NO_COUNTERPART,
    ORDER,
    REPORTING,
    KeyRule,
    NoCounterpartError,
    Rules,
    Values,
    choice,
    count,
    dropped,
    each,
    if_on,
    names,
    number,
    only,
    refused,
    sections,
    switch,
    text,
    to,
)
from plimsoll.migration.settling import DATA_PARALLEL_SIZES
from plimsoll.migration.translation import Translation

SIGNS = frozenset({"base_model", "sequence_len", "micro_batch_size", "num_epochs"})
_PLUGINS_OF_NO_CONSEQUENCE = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "SwanLabPlugin")
# Stanford Alpaca's opening, which axolotl puts before each such row.
_ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
_PREFERENCE_SETS = ("intel", "prompt_pairs", "ultra", "icr", "argilla", "argilla_chat")


def _plugins(value: Any) -> str:
    if others := [name for name in names(value) if name.rpartition(".")[2] not in _PLUGINS_OF_NO_CONSEQUENCE]:
        raise NoCounterpartError(f"there is no counterpart of {', '.join(others)}")
    return "these only bring kernels or a logger"


def _model_class(value: Any) -> str:
    if not text(value).endswith(("CausalLM", "ConditionalGeneration", "LMHeadModel", "ImageTextToText")):
        raise NoCounterpartError(f"{value} is not a causal language model")
    return "the model's config names its class"


def _saves(value: Any) -> Values:
    return {"save_every_epochs": 1 / number(value)} if number(value) else {}


def _bare_prompt(value: Any) -> str:
    """To the letter, since a space or a line break after it is trained on."""
    if value != "{instruction}":
        raise NoCounterpartError('only "{instruction}" has a counterpart; save the rows with their prompts written out')
    return str(value)


_KINDS: dict[str, Values] = {
    "alpaca": {"kind": "alpaca"},
    "completion": {"kind": "text"},
    "pretrain": {"kind": "text"},
    **{f"chat_template{each}": {"kind": "chat"} for each in ("", ".default", ".argilla", ".argilla_chat")},
    **{f"chatml.{each}": {"kind": "chat", "template_name": "chatml"} for each in _PREFERENCE_SETS},
    **{f"llama3.{each}": {"kind": "chat", "template_name": "llama3"} for each in _PREFERENCE_SETS},
}
_DATASET: Rules = {
    **sources.LOAD_DATASET,
    "weight": to("weight", number),
    "type": choice(_KINDS, "save the rows as chats, or as prompts and completions"),
    "type.field_instruction": KeyRule(lambda name: {"kind": "pair", "prompt_field": text(name)}),
    "type.field_output": to("response_field"),
    **{f"type.{name}": to(name, _bare_prompt) for name in ("format", "no_input_format")},
    **each(KeyRule(lambda name: {} if name == "text" else {"text_field": text(name)}), "field text_column"),
    "field_messages": sources.CHAT_FIELD,
    "chat_template": trainer.TEMPLATE,
    **each(only("role", "from"), "message_field_role message_property_mappings.role"),
    **each(only("content", "value", "text"), "message_field_content message_property_mappings.content"),
    "message_field_training": only("training", "train", "weight"),
    "field_tools": only("tools", "functions"),
    **each(only("reasoning_content", "reasoning", "thinking"), "field_thinking template_thinking_key"),
    "field_chosen": only("chosen"),
    "field_rejected": only("rejected"),
    "roles.system": only("system"),
    "roles.user": only("user", "human", "human + user", "user + human"),
    "roles.assistant": only("assistant", "gpt", "gpt + assistant", "assistant + gpt"),
    "roles.tool": only("tool"),
    "roles_to_train": only("assistant", "gpt", "gpt + assistant", "assistant + gpt"),
    **each(only("turn"), "train_on_eos train_on_eot"),
    **each(refused(), "type.* shards shards_idx skip drop_system_message split_thinking chat_template_jinja"),
    **each(LOADING, "trust_remote_code preprocess_shards ds_type"),
}

RULES: Rules = {
    "base_model": to("model"),
    "revision_of_model": trainer.REVISION,
    "model_type": KeyRule(_model_class),
    "tokenizer_config": to("tokenizer"),
    **each(to("add_tokens"), "tokens special_tokens.additional_special_tokens"),
    **each(dropped("no such token is trained on"), "special_tokens.pad_token special_tokens.unk_token"),
    "special_tokens.bos_token": refused("if it is the tokenizer's own, leave it out"),
    "special_tokens.eos_token": to("eos_token", text),
    "eot_tokens": dropped("the end of a turn is found in the template"),
    "plugins": KeyRule(_plugins),
    **{name: sections(name) for name in ("datasets", "test_datasets", "pretraining_dataset")},
    "streaming": if_on(streaming=True),
    "val_set_size": trainer.HELD_OUT,
    "sequence_len": to("seq_len"),
    "excess_length_strategy": choice({"truncate": {"truncates": True}}),
    "sample_packing": switch("packs"),
    "pretrain_multipack_attn": switch("keeps_documents_apart"),
    "train_on_inputs": if_on(train_on="all"),
    "chat_template": trainer.TEMPLATE,
    "chat_template_jinja": to("chat_template", text),
    "chat_template_kwargs.enable_thinking": switch("enable_thinking"),
    "default_system_message": to("system"),
    "adapter": choice({"lora": {"adapts": True}, "qlora": {"adapts": True, "load_in_4bit": True, "qlora": True}}),
    "load_in_4bit": if_on(load_in_4bit=True),
    "bnb_config_kwargs.bnb_4bit_quant_type": only("nf4"),
    "bnb_config_kwargs.bnb_4bit_use_double_quant": only("true"),
    "quantize_moe_experts": dropped("load_in_4bit takes in the experts"),
    "lora_r": to("lora_rank"),
    **each(trainer.TARGETS, "lora_target_modules lora_target_parameters"),
    "lora_target_linear": if_on(lora_targets=trainer.ALL_LINEAR),
    "lora_modules_to_save": trainer.WHOLE_PARTS,
    "lora_model_dir": trainer.EARLIER_ADAPTER,
    "unfrozen_parameters": refused(
        "leave it out, and set `freeze` to globs of the other parameters, such as *.layers.[0-9].*; "
        "a vision or audio tower needs none, since it never trains"
    ),
    "rl": choice({name: {"objective": name} for name in ("dpo", "ipo", "simpo", "orpo", "kto")}),
    "dpo_loss_type": only("sigmoid"),
    **each(to("beta"), "rl_beta dpo_beta trl.beta orpo_alpha"),
    "cpo_alpha": to("cpo_alpha", number),
    "kto_desirable_weight": to("good_weight", number),
    "kto_undesirable_weight": to("bad_weight", number),
    "micro_batch_size": to("micro_batch"),
    "batch_size": to("batch_per_gpu", count),
    **{name: to(name, count) for name in (*DATA_PARALLEL_SIZES, "tensor_parallel_size")},
    **each(to("context_parallel_size", count), "context_parallel_size context_parallel.size sequence_parallel_degree"),
    "num_epochs": trainer.length("epochs"),
    "optimizer": trainer.OPTIMIZER,
    "lr_scheduler": trainer.SCHEDULE,
    "cosine_min_lr_ratio": to("min_lr_ratio", number),
    **each(switch("balances"), "model_config.output_router_logits overrides_of_model_config.output_router_logits"),
    "saves_per_epoch": KeyRule(_saves),
    "evals_per_epoch": dropped("validation comes at each tenth of the run, or every val_every steps"),
    "early_stopping_patience": to("early_stop"),
    **each(KeyRule(lambda _: {"report_to": ("wandb",)}), "use_wandb wandb_project"),
    "use_tensorboard": if_on(report_to=("tensorboard",)),
    "use_trackio": if_on(report_to=("trackio",)),
    "auto_resume_from_checkpoints": dropped("the same command resumes a run"),
    **each(dropped("Plimsoll has its own test for divergence"), "loss_watchdog_threshold loss_watchdog_patience"),
    **trainer.COMMON,
    "processor_type": refused("only text is trained on"),
    "load_in_8bit": refused("leave it out, or use 4 bits"),
    **each(
        refused(),
        """peft.* peft_use_* peft_layer* peft_init_lora_weights peft_trainable_token_indices lora_*_pattern gptq relora*
        jagged_restart_* lisa_* qat.* ebft.* trl.* vllm.* diffusion.* diffusion_lm.* diffusion_decision.* use_dft
        use_eaft reward_model process_reward_model num_labels dpo_label_smoothing dpo_use_weighting embedding_lr*
        lr_groups lr_quadratic_warmup cosine_constant_lr_ratio reinit_weights min_sample_len curriculum_sampling
        dataset_exact_deduplication fix_untrained_tokens added_tokens_overrides.* use_onebitllms s2_attention
        liger_use_token_scaling bnb_config_kwargs.llm_int8_skip_modules""",
    ),
    **each(refused(has_off=False), "dpo_ld_alpha chat_template_kwargs.* model_config.* overrides_of_model_config.*"),
    **each(
        EXECUTION,
        """*_attention flash_attn_* flash_optimum flex_attn_compile_kwargs.* sdpa_varlen *_kernel *_kernels liger_*
        cut_cross_entropy chunked_cross_entropy* tiled_mlp* use_scattermoe use_sonicmoe experts_implementation
        expert_parallel_* context_parallel.* heads_k_stride ring_attn_func llama4_linearized_experts
        gemma4_hybrid_attn_impl selective_checkpointing* layer_offloading ple_cpu_offload bfloat16 float16 float32
        torch_dtype device_map* max_memory* gpu_memory_limit lora_on_cpu qlora_sharded_model_loading nf4_backend
        bnb_config_kwargs.* experimental_skip_move_to_device embeddings_skip_upcast pad_to_sequence_len
        batch_flattening sample_packing_*_size streaming_multipack_buffer_size dataset_processes gc_* use_ray
        resize_token_embeddings_to_32x autotune_* moe_dequant_chunk_size model_config.use_cache
        overrides_of_model_config.use_cache""",
    ),
    **each(
        REPORTING,
        """wandb_* mlflow_* use_mlflow comet_* use_comet trackio_* otel_* use_otel_metrics eval_batch_size
        eval_sample_packing eval_table_size eval_max_new_tokens eval_causal_lm_metrics do_causal_lm_eval
        save_first_step profiler_steps*""",
    ),
    **each(
        LOADING,
        """tokenizer_type tokenizer_use_* tokenizer_legacy dataset_prepared_path skip_prepare_dataset strict
        hf_use_auth_token base_model_ignore_patterns is_*_derived_model lora_fan_in_fan_out
        model_quantization_config_kwargs.dequantize""",
    ),
    "model_quantization_config": only("mxfp4config"),
    **each(ORDER, "shuffle_merged_datasets shuffle_before_merging_datasets"),
    "freeze_mm_modules": IDLE,
}

DEFAULTS = trainer.DEFAULTS | {
    "micro_batch": 1,
    "epochs": 1.0,
    "schedule": "cosine",
    "warmup_frac": 0.03,
    "seq_len": 512,
    "keep": 4,
    "saves_by": "epoch",
    "balances": False,
    "cpo_alpha": 1.0,
}


def finish(translation: Translation) -> None:
    values = translation.values
    pretraining = [_KINDS["pretrain"] | source for source in translation.entries("pretraining_dataset", _DATASET)]
    listed = pretraining + _datasets(translation, "datasets")
    sources.train_on(translation, listed)
    sources.validate_on(translation, _datasets(translation, "test_datasets"))
    if pretraining:
        values["streaming"] = True
    _chats(translation, listed)
    _prompts(translation, listed)
    _texts(translation, listed)
    _warmup(translation)
    trainer.note_experts(translation)
    _note_passed_over(translation)
    if len(listed) > 1 and (pretraining or (values.get("streaming") and values.get("packs"))):
        translation.notes.append("axolotl 0.21 streams only the first source. For the same run, take out the others.")
    if any(source.get("weight", 1) < 1 for source in listed):
        translation.notes.append("Under a weight below 1, each epoch has other rows. axolotl keeps to one sample.")
    if "lr" not in translation.origins:
        translation.problems.setdefault("learning_rate", "it is missing, and axolotl has no default")


def _datasets(translation: Translation, key: str) -> list[Values]:
    """Unlike `load_dataset`, axolotl does not look for `data_files` under a local `path`."""
    listed = translation.entries(key, _DATASET)
    for source in listed:
        if "files" in source and "path" in source and not is_hub_name(source["path"]):
            source |= {"files": ()} if Path(source["path"]).is_file() else {"path": "json"}  # Any loader will do.
    return listed


def _chats(translation: Translation, listed: list[Values]) -> None:
    values = translation.values
    chats = [{"template_name": values.get("template_name")} | each for each in listed if each.get("kind") == "chat"]
    sources.share(translation, "template_name", chats)
    if not chats:
        translation.drop("no source is made of chats", "chat_template", "template_name", "enable_thinking", "system")
    elif values["template_name"]:
        translation.drop("a template is named", "chat_template")
    elif "{" in values.get("chat_template", ""):
        translation.problems[translation.key_of("chat_template")] = "save the template as a file, and give its path"
    if chats and len(chats) == len(listed):
        translation.drop("a reply ends with the token that its template closes it with", "eos_token")
    elif values.pop("eos_token", None):
        translation.problems[translation.key_of("eos_token")] = (
            f"{NO_COUNTERPART}; if it is the tokenizer's own, leave it out"
        )


def _prompts(translation: Translation, listed: list[Values]) -> None:
    """axolotl puts neither Alpaca rows nor its own pairs through a chat template."""
    values, notes = translation.values, translation.notes
    kinds = {source.get("kind") for source in listed}
    for source in listed:
        if source.get("kind") == "pair" and "no_input_format" not in source:
            translation.problems.setdefault(
                f"{source['place']}.type.no_input_format",
                'its default puts a space after the prompt; put that into the rows, and give "{instruction}"',
            )
    if not kinds & {"alpaca", "pair"}:
        return
    if "chat_template" in values or values.get("template_name") == "chatml":
        notes.append("The rows that are not chats go through the chat template too. In axolotl they do not.")
    else:
        values["chat_template"] = "none"
    if kinds == {"alpaca"}:
        values["system"] = _ALPACA
        notes.append("For an Alpaca row that has an `input`, axolotl words the first sentence differently.")
    elif "alpaca" in kinds:
        notes.append("Beside other data, Alpaca rows do not get axolotl's opening sentences.")


def _texts(translation: Translation, listed: list[Values]) -> None:
    values = translation.values
    kinds = {source.get("kind") for source in listed}
    if kinds == {"text"}:
        values.setdefault("text_field", "text")
    if kinds == {"text"} and values.get("packs"):
        values |= {"pack": True, "cross_document": not values.get("keeps_documents_apart", True)}
    elif "text" in kinds or not values.get("truncates"):
        translation.notes.append(
            "A row that is longer than seq_len is cut. axolotl leaves it out, or splits it if it is text."
        )


def _warmup(translation: Translation) -> None:
    values = translation.values
    if "warmup_steps" in values:
        # Even 0 does, unlike in the Trainer. And axolotl makes one step two.
        translation.drop("warmup_steps overrides it", "warmup_frac")
        values["warmup_steps"] += values["warmup_steps"] == 1
    elif "warmup_frac" not in translation.origins and values.get("warms_up", True):
        translation.notes.append("axolotl's default warm-up of 3% ends after 100 steps at most, and this one does not.")


def _note_passed_over(translation: Translation) -> None:
    """Where axolotl does not do what its config says, the config is followed."""
    values = translation.values
    cases = (
        ("warmstart_from", values["objective"] in WITH_A_REFERENCE, f"lora_model_dir under {values['objective']}"),
        ("load_in_4bit", not values.get("qlora"), "load_in_4bit unless the adapter is qlora"),
        ("system", values.get("system") != _ALPACA, "default_system_message"),
    )
    for name, applies, what in cases:
        if applies and name in values:
            translation.notes.append(f"axolotl 0.21 passes over {what}. For the same run, take out {name}.")
