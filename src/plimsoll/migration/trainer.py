"""The keys of transformers' Trainer and of peft, on which all three trainers are built."""

import re
from dataclasses import replace
from typing import Any

from plimsoll.migration.rules import (
    EXECUTION,
    LOADING,
    MERGE_IT,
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
    switch,
    text,
    to,
)
from plimsoll.migration.translation import Translation
from plimsoll.plan.doctor.facts import TRANSFORMERS, run_length

ALL_LINEAR = ("all-linear",)
OUR_MUON = 'import it with AdamW, and set optim = "muon" for Plimsoll\'s, which may take other parameters and scales'
_WHOLE_PARTS = dict.fromkeys(("embed_tokens", "wte", "embed_in"), "embeddings") | {"lm_head": "head"}
_TRACKERS = ("tensorboard", "wandb", "trackio")
_OPTIMIZERS = {
    "adamw": "adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused paged_adamw_32bit",
    "adamw_8bit": "adamw_8bit adamw_bnb_8bit adamw_torch_8bit paged_adamw_8bit",
    "sgd": "sgd",
}


def length(name: str) -> KeyRule:
    rule = to(name)
    return KeyRule(lambda value: {} if run_length(value) is None else rule.read(value))


def _warmup(value: Any) -> Values:
    return {"warmup_frac": number(value)} if 0 < number(value) < 1 else {"warmup_steps": int(number(value))}


def _in_steps(name: str) -> KeyRule:
    return KeyRule(lambda value: {name: count(value)} if number(value) >= 1 else "it is not a number of steps")


def _held_out(value: Any) -> Values:
    if number(value) >= 1:
        raise NoCounterpartError("a number of rows has no counterpart; give their share, such as 0.05")
    return {"val_frac": number(value)} if number(value) else {}


def _targets(value: Any) -> Values:
    # --set gives a list as text, perhaps in brackets.
    if isinstance(value, str) and not re.fullmatch(r"\[[\w., -]+\]|[\w., -]+", value):
        raise NoCounterpartError(
            "what a regular expression matches depends on the model; list the ends of the layers' names, as in "
            "q_proj,mlp.up_proj, of which only those in the text tower count"
        )
    return {"lora_targets": ALL_LINEAR if names(value) == ("all",) else names(value)}


def _whole_parts(value: Any) -> Values:
    parts = [_WHOLE_PARTS.get(name.rpartition(".")[2]) for name in names(value)]
    if None in parts:
        raise NoCounterpartError("only the embeddings and the head can be trained whole beside adapters")
    return {"lora_also": tuple(parts)}


def _trackers(value: Any) -> Values | str:
    known = tuple(name for name in names(value) if name in _TRACKERS)
    return {"report_to": known} if known else f"it names none of {', '.join(_TRACKERS)}"


def _earlier_adapter(value: Any) -> Values:
    if "," in text(value):
        raise NoCounterpartError(f"only one adapter can be continued; for each of the others, {MERGE_IT}")
    return {"warmstart_from": text(value)}


def _resume(value: Any) -> str:
    if str(value).lower() != "true":
        raise NoCounterpartError("another trainer's checkpoint cannot be resumed; give its folder as the model")
    return "the same command resumes a run"


def _optimizer(value: Any) -> Values | str:
    if "muon" in str(value).lower():
        raise NoCounterpartError(f"theirs is another Muon; {OUR_MUON}")
    table = {theirs: {"optim": ours} for ours, spellings in _OPTIMIZERS.items() for theirs in spellings.split()}
    return choice(table).read(value)


def _template(value: Any) -> Values:
    """The others keep their own copies of each family's template, under names. These two name none."""
    return {} if text(value) in ("tokenizer_default", "jinja") else {"template_name": text(value)}


SCHEDULE = choice(
    {
        "linear": {"schedule": "linear"},
        "cosine": {"schedule": "cosine"},
        "cosine_with_min_lr": {"schedule": "cosine"},
        "constant_with_warmup": {"schedule": "constant"},
        "constant": {"schedule": "constant", "warms_up": False},
    }
)
HELD_OUT, TARGETS, WHOLE_PARTS = KeyRule(_held_out), KeyRule(_targets), KeyRule(_whole_parts)
EARLIER_ADAPTER, OPTIMIZER, TEMPLATE = KeyRule(_earlier_adapter), KeyRule(_optimizer), KeyRule(_template)
REVISION = choice({"main": {}}, "download that revision, and give its folder as the model")
PUBLISHING = dropped("`plimsoll publish` uploads a model, and --hub-repo its checkpoints")

COMMON: Rules = {
    "output_dir": to("out"),
    "trust_remote_code": if_on(trust_remote_code=True),
    "gradient_accumulation_steps": to("accum"),
    "accelerator_config.split_batches": if_on(splits_batches=True),
    "ray_num_workers": to("gpus", count),
    "max_steps": length("max_steps"),
    "learning_rate": to("lr"),
    "lr_scheduler_kwargs.min_lr": to("min_lr"),
    "lr_scheduler_kwargs.min_lr_rate": to("min_lr_ratio", number),
    "warmup_ratio": to("warmup_frac"),
    "warmup_steps": KeyRule(_warmup),
    "adam_beta1": to("beta1", number),
    "adam_beta2": to("beta2", number),
    "adam_epsilon": to("eps"),
    "weight_decay": to("weight_decay"),
    "max_grad_norm": to("max_grad_norm"),
    "seed": to("seed"),
    "fp8": if_on(precision="fp8"),
    "lora_alpha": to("lora_alpha"),
    "lora_dropout": to("lora_dropout"),
    "simpo_gamma": to("simpo_gamma"),
    "eval_steps": _in_steps("val_every"),
    "save_steps": _in_steps("save_every_steps"),
    "save_total_limit": to("keep"),
    "load_best_model_at_end": if_on(keep_best=True),
    "metric_for_best_model": only("loss", "eval_loss"),
    **each(KeyRule(lambda value: {"validates": value != "no"}), "eval_strategy evaluation_strategy"),
    "save_strategy": KeyRule(lambda value: {"saves_by": value}),
    "resume_from_checkpoint": KeyRule(_resume),
    # DeepSpeed's own optimizer and schedule take the place of the Trainer's.
    "deepspeed.optimizer.type": only("adamw", "adam"),
    "deepspeed.scheduler.type": refused("take `scheduler` out of DeepSpeed's config, and name the same one here"),
    **each(
        refused(),
        "neftune_noise_alpha optim_args optim_target_modules loraplus_* dataloader_drop_last greater_is_better",
    ),
    **each(refused(has_off=False), "optim_args.* lr_scheduler_kwargs.*"),
    **each(
        EXECUTION,
        """bf16 fp16 tf32 fp8_* gradient_checkpointing gradient_checkpointing_kwargs.* activation_offloading
        auto_find_batch_size deepspeed deepspeed.* fsdp fsdp_config.* fsdp_* ddp_* torch_compile* dataloader_*
        accelerator_config.* attn_implementation torch_empty_cache_steps full_determinism local_rank dataset_num_proc
        pad_to_multiple_of precompute_ref_* low_cpu_mem_usage remove_unused_columns ray_*""",
    ),
    **each(REPORTING, "logging_* eval_on_start save_only_model save_safetensors include_* debug swanlab_* use_swanlab"),
    **each(PUBLISHING, "hub_* push_to_hub*"),
    "group_by_length": ORDER,
}
"""axolotl has only these of the Trainer's names."""

TRAINING_ARGUMENTS: Rules = {
    "model_name_or_path": to("model"),
    "model_revision": REVISION,
    "per_device_train_batch_size": to("micro_batch"),
    "num_train_epochs": length("epochs"),
    "lr_scheduler_type": SCHEDULE,
    "optim": OPTIMIZER,
    "data_seed": to("data_seed"),
    "report_to": KeyRule(_trackers),
    "streaming": if_on(streaming=True),
    "packing": switch("packs"),
    "train_sampling_strategy": only("random", "group_by_length"),
    **COMMON,
    "max_grad_norm": replace(to("max_grad_norm"), if_null={"max_grad_norm": 0.0}),
    **each(refused(), "label_smoothing_factor use_rslora use_dora parallelism_config.*"),
    "ld_alpha": refused(has_off=False),
    **each(
        EXECUTION,
        """activation_checkpointing* use_liger_kernel liger_kernel_config.* use_cache use_cpu half_precision_backend
        average_tokens_across_devices fp16_* bf16_* ignore_data_skip length_column_name""",
    ),
    **each(
        REPORTING,
        """log_* disable_tqdm run_name project trackio_* do_train do_eval do_predict per_device_eval_batch_size
        eval_delay eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics
        prediction_loss_only save_on_each_node enable_jit_checkpoint overwrite_output_dir skip_memory_metrics
        restore_callback_states_from_checkpoint""",
    ),
    "cache_dir": LOADING,
}

DEFAULTS: Values = {
    "micro_batch": TRANSFORMERS.implied["per_device_batch_size"],
    "accum": TRANSFORMERS.implied["grad_accum_steps"],
    "lr": TRANSFORMERS.implied["learning_rate"],
    "schedule": TRANSFORMERS.implied["schedule"],
    "max_grad_norm": TRANSFORMERS.implied["max_grad_norm"],
    "epochs": 3.0,
    "warmup_frac": 0.0,
    "optim": "adamw",
    "beta1": 0.9,
    "beta2": 0.999,
    "weight_decay": 0.0,
    "seed": 42,
    "objective": "lm",
    "beta": 0.1,
    "simpo_gamma": 0.5,
    "pack": False,
}


def note_experts(translation: Translation) -> None:
    """axolotl and LLaMA-Factory look for linear modules, and transformers keeps experts as bare parameters."""
    values = translation.values
    targets = values.get("lora_targets", ())
    is_new = values.get("adapts") and "warmstart_from" not in values
    if is_new and ALL_LINEAR[0] in targets and not any("experts" in name for name in targets):
        translation.notes.append(
            "If the model is a mixture of experts, all-linear takes in the experts, which they mostly leave out. "
            'For that, add "-experts" to lora_targets.'
        )
