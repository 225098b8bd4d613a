"""The settings that a run under --continue-from takes from the earlier one."""

from collections.abc import Mapping
from typing import Any

from plimsoll.config.resolve import OF_OBJECTIVES, SHAPE, Change, completed
from plimsoll.config.settings import PREFERENCES, STEP_SIZES, Settings
from plimsoll.errors import InputError

# The earlier run's tensors depend on these, so they cannot change.
_OF_THE_TENSORS = (
    *(*SHAPE, "add_tokens", "optim", "grouping_version"),
    *("lora_rank", "lora_alpha", "lora_targets", "lora_also", "load_in_4bit", "rounds_experts"),
)
# These are only defaults.
_INHERITED = (
    *("tokenizer", "freeze", "cross_document", "chat_template", "template_args", "system", "train_on"),
    *("betas", "eps", "weight_decay", "max_grad_norm"),
)


def continued_settings(given: Settings, stored: Mapping[str, Any], step: int) -> Settings:
    """`given`, with what it takes from the run that --continue-from names. That has these settings at this step."""
    values, old = given.given(), completed(stored)
    if given.data is None and not given.dry_run:
        raise InputError(
            "--continue-from begins a new run, which needs data of its own.",
            f"Give --data. To go on with the same data and run, give --resume {given.continue_from} in its place.",
        )
    changes = [
        Change(name, old[name], values[name]) for name in _OF_THE_TENSORS if values.get(name, old[name]) != old[name]
    ]
    if refused := [change for change in changes if change.refused]:
        raise InputError(
            f"These settings differ from those of {given.continue_from}, whose weights and optimizer state this run "
            "would begin with:\n" + "\n".join(f"  {change}" for change in refused),
            "Drop them. To take only the weights, give --warmstart-from in place of --continue-from.",
        )
    if given.objective == "auto" and old["objective"] != "lm":
        values["objective"] = old["objective"]
    taken = {name: old[name] for name in _inherited(values, old) if old[name] is not None}
    earlier = {"step": step, "objective": old["objective"], "lr": old["lr"]}
    return Settings.model_validate(taken | values | {"earlier_run": earlier})


def _inherited(values: Mapping[str, Any], old: Mapping[str, Any]) -> set[str]:
    names = {*_OF_THE_TENSORS, *_INHERITED}
    if "model" in values and old["tokenizer"] == old["model"]:
        names.remove("tokenizer")
    # That is also stored of a base that had no template, so only the checkpoint's files can tell whether it holds.
    if old["chat_template"] == "none":
        names.remove("chat_template")
    if not values.keys() & {*STEP_SIZES, "accum"}:
        names.update(STEP_SIZES)
    # Where no row was cut, a fine-tune's length is only that of its longest.
    if not values.keys() & {"seq_len", "grow_plan"} and (old["cuts_rows"] or old["model"] is None):
        names.update(("seq_len", "cuts_rows"))
    if values.get("objective", "auto") in ("auto", old["objective"]):
        names.update(OF_OBJECTIVES[old["objective"]].keys() - {"ref_model"})
    if values.get("objective") not in PREFERENCES:
        names.add("lora_dropout")
    # The routers may be among what is frozen now.
    if not old["balance_weight"] or "freeze" not in values:
        names.add("balance_weight")
    return names
