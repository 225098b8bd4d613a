"""The settings that follow from several keys together, in the same way for every trainer."""

import math

from plimsoll.config.settings import PREFERENCES, WITH_A_REFERENCE
from plimsoll.config.units import counted
from plimsoll.migration.rules import MERGE_IT
from plimsoll.migration.translation import Translation

DATA_PARALLEL_SIZES = ("dp_shard_size", "dp_replicate_size", "expert_parallel_size")
_OF_ADAPTERS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "lora_also")
_USED_BY = {"beta": PREFERENCES, "simpo_gamma": ("simpo",), "ref_model": WITH_A_REFERENCE}


def settle(translation: Translation, gpus: int | None) -> None:
    for step in (_schedule, _optimizer, _adapter, _objective, _template, _saving_and_validation):
        step(translation)
    _batch(translation, gpus)


def _batch(translation: Translation, gpus: int | None) -> None:
    """As a global batch, since --micro-batch would also fix how a step is executed."""
    values = translation.values
    per_rank = values.pop("micro_batch") * values.pop("accum")
    per_rank = values.get("batch_per_gpu", per_rank)
    # These many GPUs work on the same samples.
    group = math.prod(values.get(name, 1) for name in ("tensor_parallel_size", "context_parallel_size"))
    implied = values.get("gpus") or group * math.prod(values.get(name, 1) for name in DATA_PARALLEL_SIZES)
    if (gpus or implied) % group:
        translation.problems["--gpus"] = f"this config needs a multiple of {group}"
    is_global = values.get("splits_batches")
    samples = per_rank if is_global else per_rank * max(1, (gpus or implied) // group)
    if gpus is None and not is_global:
        translation.notes.append(
            f"The batch is that of a run on {counted(implied, 'GPU')}. If yours had more, import it with --gpus N."
        )
    if values.get("packs") and not values["pack"] and values["seq_len"]:
        # There a batch counts packed sequences, each of which holds whole samples.
        values["batch_tokens"] = samples * values["seq_len"]
    else:
        values["batch_size"] = samples


def _schedule(translation: Translation) -> None:
    values = translation.values
    if "max_steps" in values:
        translation.drop("max_steps overrides it", "epochs")
    elif values.get("streaming"):
        translation.problems.setdefault("max_steps", "it is missing, and a stream has no epochs")
    if not values.get("warms_up", True):
        translation.drop("their constant schedule has no warm-up", "warmup_steps", "warmup_frac")
        values["warmup_frac"] = 0.0
    elif values.get("warmup_steps"):
        translation.drop("warmup_steps overrides it", "warmup_frac")
    elif "warmup_frac" in values:
        values.pop("warmup_steps", None)
    if values["schedule"] != "cosine":
        translation.drop("only their cosine schedule has a floor", "min_lr", "min_lr_ratio")
    elif "min_lr_ratio" in values:
        values["min_lr"] = float(f"{values['min_lr_ratio'] * values['lr']:.12g}")


def _optimizer(translation: Translation) -> None:
    values = translation.values
    # The Trainer's SGD has no momentum.
    values["betas"] = (0.0 if values["optim"] == "sgd" else values["beta1"], values["beta2"])
    if not values.get("balances", True):
        values.setdefault("balance_weight", 0.0)


def _adapter(translation: Translation) -> None:
    values = translation.values
    if not values.get("adapts"):
        translation.drop("no adapter is trained", *_OF_ADAPTERS)
        if "warmstart_from" in values:
            translation.problems[translation.key_of("warmstart_from")] = f"no adapter is trained; {MERGE_IT}"
    elif "lora_rank" not in values:
        translation.problems.setdefault("lora_r", "it is missing, and the adapter needs it")
    elif "warmstart_from" in values:
        translation.drop("the earlier adapter keeps its own", *_OF_ADAPTERS[1:])
        # Left out, it would be that of the earlier run.
        values.setdefault("load_in_4bit", False)
        translation.notes.append("lora_rank has to be that of the adapter in warmstart_from.")
    else:
        values.setdefault("lora_alpha", 2.0 * values["lora_rank"])
        if "lora_targets" not in values:
            values["lora_targets"] = ("q_proj", "v_proj")
            translation.notes.append(
                "No LoRA targets are named, so these are peft's for Llama, Qwen, Mistral and Gemma."
            )


def _objective(translation: Translation) -> None:
    values = translation.values
    objective = values["objective"]
    unused = [name for name, objectives in _USED_BY.items() if objective not in objectives]
    translation.drop(f"the objective {objective} does not use it", *unused)
    if objective in PREFERENCES:
        translation.drop("preferences are trained without dropout, there as here", "lora_dropout")
        translation.drop("preferences are trained on replies", "train_on")
        translation.drop("preferences are not packed, there as here", "packs", "pack")
    if objective == "kto":
        values["kto_weights"] = (values.get("good_weight", 1.0), values.get("bad_weight", 1.0))
    if objective == "simpo" and values.get("cpo_alpha"):
        translation.problems["cpo_alpha"] = "unless it is 0 (the default is 1), it adds a loss that has no counterpart"


def _template(translation: Translation) -> None:
    values = translation.values
    if "enable_thinking" in values:
        values["template_args"] = {"enable_thinking": values["enable_thinking"]}
    if (name := values.get("template_name")) == "chatml":
        values["chat_template"] = name
    elif name:
        translation.notes.append(
            f"The model's own chat template takes the place of their {name}. If it has none, or another family's, "
            "set chat_template to a model that has that one."
        )


def _saving_and_validation(translation: Translation) -> None:
    values = translation.values
    if values.get("saves_by") == "epoch" and not {"save_every_epochs", "save_every_steps"} & translation.origins.keys():
        values.pop("save_every_steps", None)
        values["save_every_epochs"] = 1.0
    if values.get("streaming"):
        translation.drop("a stream has no epochs", "save_every_epochs")
    if "val_data" in values:
        translation.drop("other data is validated on", "val_frac")
    elif "val_frac" not in values:
        translation.drop("nothing is validated on", "val_every", "keep_best")
        if "early_stop" in values:
            translation.problems[translation.key_of("early_stop")] = "it needs validation data, and there is none"
    if "early_stop" in values and "val_every" not in values:
        translation.notes.append("early_stop counts validations, which come at each tenth of the run. See val_every.")
