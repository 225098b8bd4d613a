"""From the settings that were given to those that a run has: the defaults of a new run, and what a resume inherits."""

import glob
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from plimsoll.config.given_rows import names_rows
from plimsoll.config.presets import DEFAULT_PRESET, DEFAULT_TOKENIZER, OUNCE_100M, PRESETS, Geometry
from plimsoll.config.settings import (
    ABOUT,
    GEOMETRY,
    LENGTHS,
    MOST_LAYERS,
    PREFERENCES,
    STEP_SIZES,
    WARMUPS,
    WIDEST_LAYER,
    OnResume,
    Settings,
    flag,
)
from plimsoll.config.units import counted, format_size
from plimsoll.errors import InputError

DEFAULT_BATCH_SIZE = 32
_LONGEST_NAME = 200

_HEAD_WIDTH = OUNCE_100M.hidden // OUNCE_100M.heads

_FINE_TUNE = {"lr": 2e-5, "schedule": "cosine", "warmup_frac": 0.03, "betas": (0.9, 0.999), "weight_decay": 0.0}
_LORA = {"lr": 2e-4}
# What each objective takes, with its defaults. SimPO's rewards are means over tokens, so its beta is larger.
OF_OBJECTIVES: dict[str, dict[str, Any]] = {
    "lm": {},
    "dpo": {"beta": 0.1, "ref_model": None},
    "ipo": {"beta": 0.1, "ref_model": None},
    "simpo": {"beta": 2.0, "simpo_gamma": 0.5},
    "orpo": {"beta": 0.1},
    "kto": {"beta": 0.1, "ref_model": None, "kto_weights": (1.0, 1.0)},
    "distill": {"teacher": None, "teacher_in_4bit": False, "distill_weight": 0.9, "temperature": 1.0},
}
# Of a whole model, and of adapters. ORPO is a supervised fine-tune as well, and so takes more.
_PREFERENCE_RATES = dict.fromkeys(PREFERENCES, (1e-6, 5e-6)) | {"orpo": (8e-6, 4e-5)}
_NOT_FOR_PREFERENCES = {
    **dict.fromkeys(("pack", "auto_grow", "halve_on_oom"), "each reply is scored whole, and not in windows of text"),
    "streaming": "its rows are all tokenized, and scored by any reference, before step 1",
    "train_on": "it judges replies, and not their prompts",
}
_DEMO = {"seq_len": 128, "lr": 5e-3, "warmup_frac": 0.05, "decay_frac": 0.4}
_DEMO_BATCH_SIZE = 16
_DEMO_STEPS = 500
_SIXTEENTHS_OF_THE_LENGTH = (9, 10, 12, 14, 16)
# Not checked with the flags, because a resume may give the first of a pair and inherit the second.
_DEPENDENT = (
    ("lora_rank", "model"),
    *((name, "lora_rank") for name in ("lora_alpha", "lora_targets", "lora_also", "lora_dropout", "load_in_4bit")),
    ("grow_plan", "auto_grow"),
    ("grow_every_steps", "auto_grow"),
    ("auto_grow", "grow_every_steps"),
)

SHAPE = ("model", "preset", "head_rank", *GEOMETRY)
# Ways to say one thing. Giving any of a group replaces all that the checkpoint has of it.
_ALTERNATIVES = (
    LENGTHS,
    STEP_SIZES,
    WARMUPS,
    SHAPE,
    ("val_data", "val_frac"),
    ("text_field", "prompt_field", "response_field"),
)
# What reproduces a stored run that lacks these settings. For any other that it lacks, that is the default.
_AS_BEFORE_THEY_EXISTED = {
    "encoding": None,
    "split_version": 1,
    "grouping_version": 1,
    "cross_document": True,
    "cuts_rows": True,
    "rounds_experts": False,
    "chat_template": "none",
    "objective": "lm",
}
_WITHIN_THE_DATA = {"data_config", "data_split", "data_revision"}


def run_folder(given: Settings) -> Path:
    if given.out is not None:
        return Path(given.out).expanduser()
    origin = given.hub_repo if given.resume in ("auto", "never") else given.resume
    if origin and is_demo(given):
        # The rest is the stored run's, which the demo must not find in its own folder.
        return Path("runs", Path(origin).expanduser().resolve().name)
    if given.continue_from is not None:
        model = f"{folder_of_run(given.continue_from).name}-continued"
    elif given.model is not None:
        model = model_name(given.model) + "-lora" * bool(given.lora_rank)
    else:
        model = given.preset or "-".join(f"{name}{size}" for name, size in _given_geometry(given).items())
    sources = given.data or [PRESETS[given.preset or DEFAULT_PRESET].data or "demo"]
    name = f"{model or DEFAULT_PRESET}{'-warm' * bool(given.warmstart_from)}{'-x2' * given.x2}"
    # Also for lm, since on a file of pairs `auto` is dpo.
    name += f"-{given.objective}" * (given.objective != "auto")
    # Or the whole run would find a trial on a few rows in its folder, and take that for itself.
    name += f"-first{str(given.max_rows).replace('%', 'pct')}" * bool(given.max_rows)
    return Path("runs", f"{name}-{'+'.join(map(_short_name, sources))[:_LONGEST_NAME]}")


def folder_of_run(name: str) -> Path:
    """`name` may be that of one of its checkpoints."""
    folder = Path(name).expanduser().resolve()
    return folder.parent.parent if folder.parent.name == "checkpoints" else folder


def model_name(model: str) -> str:
    """Every run's export is called `final`, so that goes by its run's name."""
    path = Path(model)
    return path.absolute().parent.name if path.name == "final" else path.name


def _short_name(data: str) -> str:
    """Of a glob: the last part that has no wildcard."""
    plain = [part for part in Path(data).parts if not set(part) & set("*?[")]
    return Path(*plain).stem or "data"


def is_demo(settings: Settings) -> bool:
    """Whether this is the default preset, unchanged, with no data of the user's."""
    is_users = settings.data or settings.model or settings.head_rank or settings.continue_from
    if is_users or settings.preset not in (None, DEFAULT_PRESET):
        return False
    sizes = _given_geometry(settings)
    return not sizes or (settings.preset is not None and sizes == asdict(PRESETS[DEFAULT_PRESET].geometry))


def geometry_of(settings: Settings) -> Geometry:
    sizes, preset = _given_geometry(settings), PRESETS[settings.preset or DEFAULT_PRESET]
    shape = sizes if settings.preset is None and sizes else asdict(preset.geometry) | sizes
    if not (settings.head_rank or preset.head_rank):
        return derive_geometry(**shape)
    geometry = derive_geometry(**shape | {"kv_heads": 1})
    if settings.kv_heads not in (None, geometry.heads):
        raise InputError("Each head of the ALiBi decoder has its own keys and values.", "Drop --kv-heads.")
    return replace(geometry, kv_heads=geometry.heads)


def derive_geometry(
    layers: int | None = None,
    hidden: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    ffn: int | None = None,
) -> Geometry:
    """Fill in what is missing by the proportions of ounce100m, rounded to what divides."""
    hidden = hidden or _derive_hidden(layers, heads, kv_heads, ffn)
    scale = hidden / OUNCE_100M.hidden
    layers = layers or max(1, round(OUNCE_100M.layers * scale))
    ffn = ffn or _round_to(OUNCE_100M.ffn * scale, 64)
    if layers > MOST_LAYERS or max(hidden, ffn) > WIDEST_LAYER:
        raise InputError(
            f"With the sizes that are derived, this is --layers {layers:,} --hidden {hidden:,} --ffn {ffn:,}, "
            "which is beyond Plimsoll's limits.",
            f"Give --layers up to {MOST_LAYERS}, and --hidden and --ffn up to {WIDEST_LAYER:,}.",
        )
    # Rotary embeddings turn pairs of channels, so a head's width must be even.
    possible_heads = [n for n in _divisors(hidden) if hidden // n % 2 == 0 and n % (kv_heads or 1) == 0]
    if not possible_heads or (heads is not None and heads not in possible_heads):
        raise InputError(
            f"Width {hidden} cannot be split into {heads or 'any number of'} heads of even width"
            + (f" that share {kv_heads} key/value heads." if kv_heads else "."),
            f"Use --heads {' or '.join(map(str, possible_heads))}."
            if possible_heads
            else "Make --hidden an even multiple of --kv-heads.",
        )
    heads = heads or _nearest(possible_heads, OUNCE_100M.heads * scale)
    return Geometry(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads or _nearest(_divisors(heads), heads * OUNCE_100M.kv_heads / OUNCE_100M.heads),
        ffn=ffn,
    )


def _derive_hidden(layers: int | None, heads: int | None, kv_heads: int | None, ffn: int | None) -> int:
    if heads:
        return heads * _HEAD_WIDTH
    if ffn:
        scale = ffn / OUNCE_100M.ffn
    elif layers:
        scale = layers / OUNCE_100M.layers
    else:
        scale = (kv_heads or OUNCE_100M.kv_heads) / OUNCE_100M.kv_heads
    return _round_to(OUNCE_100M.hidden * scale, _HEAD_WIDTH * (kv_heads or 1))


def _round_to(value: float, multiple: int) -> int:
    return max(1, round(value / multiple)) * multiple


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _nearest(candidates: Iterable[int], target: float) -> int:
    return min(candidates, key=lambda n: abs(math.log(n / target)))


def with_defaults(given: Settings, world_size: int) -> Settings:
    """`given`, with everything filled in that does not depend on the data or on the model's files."""
    values = _FINE_TUNE | {"tokenizer": given.model} if given.model else _new_model_defaults(given)
    if given.lora_rank:
        values |= _LORA
    values |= OF_OBJECTIVES.get(given.objective, {})
    if (given.model or given.continue_from) and given.objective in _PREFERENCE_RATES:
        values["lr"] = _PREFERENCE_RATES[given.objective][bool(given.lora_rank)]
    if given.earlier_run and given.objective in ("auto", given.earlier_run.objective):
        # A decay phase. The rate of another objective would be no guide.
        values |= {"lr": given.earlier_run.lr, "schedule": "linear", "warmup_frac": 0.0}
    values |= {"data_seed": given.seed, "save_every_steps": given.push_every_steps, "keep_best": given.early_stop > 0}
    values["cuts_rows"] = "seq_len" in given.model_fields_set
    if given.batch_tokens is None:
        values["batch_size"] = _default_batch_size(given, world_size)
    if is_demo(given):
        values |= _DEMO
        if not any(getattr(given, name) for name in LENGTHS):
            values["max_steps"] = _DEMO_STEPS
    if given.warmup_steps is not None:
        values["warmup_frac"] = 0.0
    settings = Settings.model_validate(values | given.given())
    if settings.auto_grow:
        plan = _grow_plan(settings, given)
        settings = Settings.model_validate(settings.given() | {"grow_plan": plan, "seq_len": plan[-1]})
    if settings.data_weights:
        settings = settings.model_copy(update={"data_weights": _weights(settings)})
    _check(settings)
    return settings


def _weights(settings: Settings) -> tuple[float, ...]:
    """None if all are 1, since that is the same run."""
    weights, sources = settings.data_weights, settings.data or ("the demo's text",)
    if len(weights) != len(sources):
        raise InputError(
            f"--data-weights has {counted(len(weights), 'weight')}, and --data has {counted(len(sources), 'source')}.",
            "Give one for each --data, in their order, with commas between them.",
        )
    if set(weights) == {1}:
        return ()
    if twice := next((name for name in sources if sources.count(name) > 1), None):
        raise InputError(f"--data names {twice} twice, and it is read once.", "Name it once, with one weight.")
    return weights


def preference_rate(objective: str, has_adapters: bool) -> float:
    return _PREFERENCE_RATES[objective][has_adapters]


def _given_geometry(settings: Settings) -> dict[str, int]:
    return {name: getattr(settings, name) for name in GEOMETRY if getattr(settings, name) is not None}


def _new_model_defaults(given: Settings) -> dict[str, Any]:
    geometry = geometry_of(given)
    preset = given.preset or (None if _given_geometry(given) else DEFAULT_PRESET)
    tokenizer = PRESETS[preset].tokenizer if preset else DEFAULT_TOKENIZER
    # Adam's best rate falls about as 1 / width, but does not rise without end. docs/benchmarks.md has the curves.
    highest = 3e-3 if given.optim == "muon" else 1e-3
    lr = min(highest, Settings.model_fields["lr"].default * OUNCE_100M.hidden / geometry.hidden)
    return asdict(geometry) | {
        "preset": preset,
        "head_rank": PRESETS[preset].head_rank if preset else None,
        "data": PRESETS[preset].data if preset else None,
        "streaming": _streams(given),
        "tokenizer": os.environ.get("TOKENIZER_ID") or tokenizer,
        "lr": float(f"{lr:.2g}"),
    }


def _streams(given: Settings) -> bool:
    """A preset that comes with a corpus streams it, and so any other that is not on this disk."""
    if given.preset is None or PRESETS[given.preset].data is None or given.epochs or given.objective in PREFERENCES:
        return False
    if isinstance(given.max_rows, int) or any(map(names_rows, given.data or ())):
        return False
    return not any(glob.glob(os.path.expanduser(name), recursive=True) for name in given.data or ())  # noqa: PTH111, PTH207


def _grow_plan(settings: Settings, given: Settings) -> list[int]:
    """A --seq-len below the plan's end is where it begins, as in the trainers that call it --block."""
    plan = list(settings.grow_plan) or sorted({max(2, settings.seq_len * n // 16) for n in _SIXTEENTHS_OF_THE_LENGTH})
    if plan != sorted(set(plan)):
        raise InputError("The lengths of --grow-plan do not rise.", "Give them in order, such as 512,768,1024.")
    if "seq_len" not in given.model_fields_set or given.seq_len == plan[-1]:
        return plan
    if given.seq_len > plan[-1]:
        raise InputError(f"--seq-len {given.seq_len} is beyond the end of --grow-plan.", "Drop --seq-len.")
    return [given.seq_len, *(length for length in plan if length > given.seq_len)]


def _default_batch_size(given: Settings, world_size: int) -> int:
    if given.micro_batch is not None:
        return given.micro_batch * (given.accum or 1) * world_size
    return _DEMO_BATCH_SIZE if is_demo(given) else DEFAULT_BATCH_SIZE


def _check(settings: Settings) -> None:
    """Refuse what only shows once the defaults are known."""
    if settings.data is None and not is_demo(settings) and not settings.dry_run:
        raise InputError(
            "There is no data to train on: only the default preset trains on the built-in text.",
            "Give --data FILE.",
        )
    for name, needed in _DEPENDENT:
        if getattr(settings, name) and not getattr(settings, needed):
            raise InputError(f"{flag(name)} means nothing without {flag(needed)}.", "Give both or neither.")
    _check_objective(settings)
    if settings.min_lr > settings.lr:
        raise InputError(f"--min-lr {settings.min_lr:g} is above --lr {settings.lr:g}.", "Lower --min-lr.")
    if settings.schedule == "wsd" and settings.warmup_frac + settings.decay_frac > 1 + 1e-9:
        raise InputError(
            f"--warmup-frac {settings.warmup_frac:g} and --decay-frac {settings.decay_frac:g} exceed the whole run.",
            "Lower one of them, so that they add up to 1 at most.",
        )
    if settings.push_every_steps and settings.push_every_steps % (settings.save_every_steps or 1):
        raise InputError(
            f"--push-every-steps {settings.push_every_steps} is not a multiple of --save-every-steps "
            f"{settings.save_every_steps}, so there would be no checkpoint to upload.",
            f"Give --save-every-steps {settings.push_every_steps}, or a number that divides it.",
        )
    if settings.freeze and settings.lora_rank:
        raise InputError(
            "--freeze is for a run that trains the model's own weights, and LoRA freezes them all.",
            "Drop --freeze, and say with --lora-targets which layers get adapters.",
        )
    if settings.streaming:
        _check_stream(settings)


def _check_stream(settings: Settings) -> None:
    for name in ("data_weights", "max_rows"):
        if getattr(settings, name):
            raise InputError(
                f"This run streams its data, in no fixed order and with no known size, and {flag(name)} needs those.",
                "Give --no-streaming, which tokenizes the rows first. For more than fits on the disk, `plimsoll mix` "
                "takes weights and --budget-tokens, and reads no more of each source than it needs.",
            )
    if (settings.model or settings.continue_from) and not (settings.max_steps or settings.tokens):
        kind = "A run under --continue-from" if settings.continue_from else "A fine-tune"
        raise InputError(
            f"{kind} lasts one epoch by default, and the length of a stream is not known.",
            "Give --tokens or --max-steps.",
        )
    if settings.save_every_epochs:
        raise InputError(
            "This run streams its data, so the length of an epoch is not known, and --save-every-epochs needs it.",
            "Give --save-every-steps.",
        )


def _check_objective(settings: Settings) -> None:
    if (objective := settings.objective) == "auto":
        # The data will decide, and never for distillation.
        if settings.teacher:
            raise InputError("--teacher means nothing without --objective distill.", "Give both or neither.")
        return
    for name in sorted({name for each in OF_OBJECTIVES.values() for name in each} - {*OF_OBJECTIVES[objective]}):
        if getattr(settings, name) != Settings.model_fields[name].default:
            takers = " or ".join(each for each, names in OF_OBJECTIVES.items() if name in names)
            raise InputError(
                f"{flag(name)} means nothing to this run's objective, {objective}.",
                f"Drop it, or give --objective {takers}.",
            )
    if objective == "distill" and settings.teacher is None:
        raise InputError("--objective distill has no model to learn from.", "Give --teacher ID_OR_DIR.")
    if objective in PREFERENCES and settings.lora_dropout:
        raise InputError(
            f"{objective} compares log-probabilities, and so trains without any dropout.", "Give --lora-dropout 0."
        )
    for name, reason in _NOT_FOR_PREFERENCES.items() if objective in PREFERENCES else ():
        if getattr(settings, name) in (True, "all"):
            asked = flag(name) + " all" * (name == "train_on")
            raise InputError(
                f"{asked} does not go with this run's objective, {objective}: {reason}.",
                f"Drop {asked}, or give --objective lm to imitate the good replies.",
            )


@dataclass(frozen=True)
class Change:
    name: str
    old: object
    new: object

    def __str__(self) -> str:
        shown: Callable[[Any], str] = format_size if self.name == "memory_limit" else str
        old, new = ("unset" if value is None else shown(value) for value in (self.old, self.new))
        return f"{flag(self.name)}: {old} -> {new}"

    @property
    def refused(self) -> bool:
        if self.name in ("model", "teacher", "warmstart_from", "continue_from", "ref_model") and self.old and self.new:
            # A resume does not read an earlier model or the reference, so those need not be anywhere.
            return not _has_moved(str(self.old), str(self.new), must_exist=self.name in ("model", "teacher"))
        return ABOUT[self.name].on_resume is OnResume.FIXED


def _has_moved(old: str, new: str, must_exist: bool) -> bool:
    """The weights come from the checkpoint, so a model's folder may move with the machine, but not become another."""
    was, now = Path(old).expanduser(), Path(new).expanduser()
    if was.is_dir() and now.is_dir():
        return was.samefile(now)
    return (now.is_dir() or not must_exist) and model_name(old) == model_name(new)


def storable(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(
        mode="json", include={name for name, about in ABOUT.items() if about.on_resume is not OnResume.LAUNCH}
    )


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """With the settings that did not exist when it was stored."""
    return storable(Settings()) | _AS_BEFORE_THEY_EXISTED | dict(stored)


def resumed_settings(given: Settings, stored: Mapping[str, Any], world_size: int) -> tuple[Settings, list[Change]]:
    """The settings that a resume runs with, and how they differ from the checkpoint's."""
    values, stored = given.given(), completed(stored)
    if given.objective == "auto":
        values.pop("objective", None)
    replaced = {name for group in _ALTERNATIVES if values.keys() & group for name in group}
    if stored.get("warmstart_from") or stored.get("continue_from"):
        # The shape may have come from the earlier model, which a resume does not need.
        replaced -= set(SHAPE)
    if "model" in values and stored.get("tokenizer") == stored.get("model"):
        replaced.add("tokenizer")
    if "push_every_steps" in values and stored.get("save_every_steps") == stored.get("push_every_steps"):
        replaced.add("save_every_steps")
    if given.early_stop and not stored["early_stop"]:
        replaced.add("keep_best")
    if values.get("data", stored["data"]) != stored["data"]:
        replaced |= _WITHIN_THE_DATA
    inherited = {
        name: stored[name]
        for name, about in ABOUT.items()
        if about.on_resume in (OnResume.FIXED, OnResume.ADJUSTABLE)
        and name not in replaced
        and stored.get(name) is not None
    }
    # `None` is not inherited, and for the encoding it means something.
    settings = with_defaults(Settings.model_validate({"encoding": None} | inherited | values), world_size)
    changes = [Change(name, stored[name], new) for name, new in storable(settings).items() if stored[name] != new]
    refused = [change for change in changes if change.refused]
    if refused:
        raise another_run("These settings differ from the checkpoint's:\n" + "\n".join(f"  {c}" for c in refused))
    if idle := [change for change in changes if _is_idle(change, settings, world_size)]:
        raise without_effect(idle, "with this run's other settings")
    return settings, changes


def _is_idle(change: Change, settings: Settings, world_size: int) -> bool:
    if change.name == "accum" and settings.accum and settings.micro_batch:
        # The first launch has fixed the global batch.
        return settings.micro_batch * settings.accum * world_size != settings.batch_size
    unused = {
        "betas": settings.optim == "adafactor",
        "eps": settings.optim in ("adafactor", "sgd"),
        "hub_keep": settings.hub_repo is None,
        "push_every_steps": settings.hub_repo is None,
    }
    return unused.get(change.name, False)


def without_effect(changes: Iterable[Change], why: str, fix: str = "Undo the change.") -> InputError:
    return InputError(f"These changes can have no effect {why}:\n" + "\n".join(f"  {each}" for each in changes), fix)


def another_run(difference: str) -> InputError:
    return InputError(
        f"{difference}\nThat would be another run, so this one cannot be resumed.",
        "Undo the change to continue the run. A new run needs its own --out and --hub-repo, or --resume never.",
    )
