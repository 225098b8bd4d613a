"""The schema of a training run's settings, with counts, sizes and durations as people write them: `5.5T`, `2GiB`."""

import codecs
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from plimsoll.errors import InputError

UTF8 = "utf-8"
# Several times those of any published model. Beyond them, even finding that a model does not fit takes long.
MOST_LAYERS = 512
WIDEST_LAYER = 2**20

_LARGEST_COUNT = 10**18
_HEAVIEST = 10_000
_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([a-z]*)\s*")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_TIME_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class OnResume(Enum):
    """What a resume does with a setting."""

    FIXED = "fixed"  # Part of what the run is: inherited, and a change is refused.
    ADJUSTABLE = "adjustable"  # Inherited; a change is shown and applied.
    FOLDER = "folder"  # Where the copy in --out goes: inherited from the last launch there, not from a checkpoint.
    MACHINE = "machine"  # About the hardware: not inherited; a change is shown and applied.
    LAUNCH = "launch"  # About this launch alone: neither stored nor compared.


@dataclass(frozen=True)
class About:
    group: str
    on_resume: OnResume
    metavar: str
    help: str


def _quantity(text: str, units: Mapping[str, int], expected: str) -> Decimal:
    plain = text.replace(",", "") if _THOUSANDS.fullmatch(text.strip()) else text
    match = _QUANTITY.fullmatch(plain.lower().replace("_", ""))
    if match is None or match[2] not in units or not math.isfinite(float(match[1])):
        raise ValueError(f"expected {expected}")
    return Decimal(match[1]) * units[match[2]]


def parse_count(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    if not isinstance(value, str):
        return value
    count = _quantity(value, _COUNT_UNITS, "a whole number such as 4096, 1e9 or 2.5B")
    if count >= _LARGEST_COUNT:
        raise ValueError(f"expected less than {_LARGEST_COUNT:.0e}")
    if count != count.to_integral_value():
        raise ValueError("expected a whole number")
    return int(count)


def parse_size(value: object) -> object:
    if not isinstance(value, str):
        return value
    return int(_quantity(value, _SIZE_UNITS, "a size such as 2GiB or 1500MB"))


def parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    parts = re.split(r"(?<=[dhm])\s*(?=\d)", value.lower())
    return float(sum(_quantity(part, _TIME_UNITS, "a duration such as 90s, 20m or 11.5h") for part in parts))


def _count_or_percentage(value: object) -> object:
    if not (isinstance(value, str) and value.strip().endswith("%")):
        return TypeAdapter(Count).validate_python(value)
    expected = "a number of rows, or a percentage up to 100%"
    if not 0 < (percent := _quantity(value.strip().removesuffix("%"), {"": 1}, expected)) <= 100:
        raise ValueError(f"expected {expected}")
    return f"{percent.normalize():f}%"


def _numbers(value: object) -> object:
    return [value] if isinstance(value, int | float) else _split_list(value)


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _with_home_spelled_out(value: object) -> object:
    """transformers takes `~/model` for a Hub id, and no shell expands it in a config file or in a program."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _auto_as_none(value: object) -> object:
    return None if value == "auto" else value


def _repo_or_none(value: object) -> object:
    return None if value == "none" else value


def repo_name(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", value, re.ASCII):
        raise ValueError("expected OWNER/NAME")
    return value


def encoding_name(value: str) -> str:
    """Python's own name for it, so that `Windows-1250` and `cp1250` are one setting."""
    try:
        "a".encode(value)  # Unlike a look-up, this refuses the codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        raise ValueError("expected the name of a text encoding, such as utf-8, cp1252, cp1250 or utf-16") from None
    return codecs.lookup(value).name.removesuffix("-sig")


def _split_list(value: object) -> object:
    return value.strip("()[] ").replace(",", " ").split() if isinstance(value, str) else value


def _split_at_commas(value: object) -> object:
    """A token or a glob may have brackets and spaces in it."""
    return [token.strip() for token in value.split(",")] if isinstance(value, str) else value


def _from_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('expected a JSON object, such as {"enable_thinking": false}') from None


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _not_empty(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(None, texts))


def _one_as_itself(names: tuple[str, ...]) -> str | list[str]:
    return names[0] if len(names) == 1 else list(names)


def _canonical_optimizer(value: object) -> object:
    return "adamw" if value in ("adamw_torch", "adamw_torch_fused") else value


def _auto_or_switch(value: object) -> object:
    try:
        return value if value == "auto" else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("expected auto, true or false") from None


Text = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
IdOrFolder = Annotated[str, BeforeValidator(_with_home_spelled_out), Field(min_length=1)]
Sources = Annotated[
    tuple[Text, ...], BeforeValidator(_one_or_more), Field(min_length=1), PlainSerializer(_one_as_itself)
]
Prompts = Annotated[tuple[str, ...], BeforeValidator(_one_or_more), AfterValidator(_not_empty)]
RepoName = Annotated[str, BeforeValidator(repo_name)]
Encoding = Annotated[str, AfterValidator(encoding_name)]
Count = Annotated[int, BeforeValidator(parse_count), Field(gt=0, lt=_LARGEST_COUNT)]
CountOrZero = Annotated[int, BeforeValidator(parse_count), Field(ge=0, lt=_LARGEST_COUNT)]
Width = Annotated[Count, Field(le=WIDEST_LAYER)]
Length = Annotated[Count, Field(ge=2)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Size = Annotated[int, BeforeValidator(parse_size), Field(ge=2**20)]
Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Proportion = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
CountOrAuto = Annotated[Count | None, BeforeValidator(_auto_as_none)]
Betas = Annotated[tuple[BelowOne, BelowOne], BeforeValidator(_split_list)]
TwoWeights = Annotated[tuple[NonNegative, NonNegative], BeforeValidator(_split_list)]
Weights = Annotated[tuple[Annotated[Positive, Field(le=_HEAVIEST)], ...], BeforeValidator(_numbers)]
RowLimit = Annotated[int | str, BeforeValidator(_count_or_percentage)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_split_list)]
Tokens = Annotated[tuple[Text, ...], BeforeValidator(_split_at_commas)]
Globs = Tokens
WholeParts = Annotated[tuple[Literal["embeddings", "head"], ...], BeforeValidator(_split_list)]
JsonObject = Annotated[dict[str, JsonValue], BeforeValidator(_from_json)]
Lengths = Annotated[tuple[Length, ...], BeforeValidator(_split_list)]
Trackers = Annotated[tuple[Literal["tensorboard", "wandb", "trackio"], ...], BeforeValidator(_split_list)]
OptimizerName = Annotated[
    Literal["adamw", "muon", "adafactor", "sgd", "adamw_8bit", "adamw_bf16"], BeforeValidator(_canonical_optimizer)
]
ObjectiveName = Literal["lm", "dpo", "ipo", "simpo", "orpo", "kto", "distill"]
ScheduleName = Literal["wsd", "cosine", "linear", "constant"]
EngineName = Literal["ddp", "zero1", "zero2", "zero3", "fsdp"]
Precision = Literal["fp32", "bf16", "fp16"]
Batching = Literal["flat", "pad"]
Compiling = Literal["auto"] | bool

PLAIN_ENGINE: EngineName = "ddp"
GEOMETRY = ("layers", "hidden", "heads", "kv_heads", "ffn")
LENGTHS = ("max_steps", "tokens", "epochs")
PAIRWISE = ("dpo", "ipo", "simpo", "orpo")
PREFERENCES = (*PAIRWISE, "kto")
WITH_A_REFERENCE = ("dpo", "ipo", "kto")
STEP_SIZES = ("batch_size", "batch_tokens")
WARMUPS = ("warmup_frac", "warmup_steps")

_FIXED, _ADJUSTABLE, _FOLDER, _MACHINE, _LAUNCH = OnResume
_NO_FLAG = "Stored"


class EarlierRun(BaseModel):
    """Where --continue-from found that run."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    step: int
    objective: ObjectiveName
    lr: float


class Settings(BaseModel):
    """Every setting of `plimsoll train`. `model_fields_set` tells those that were given from those that default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # fmt: off
    model: Annotated[IdOrFolder | None, About("Model", _FIXED, "ID_OR_DIR",
        "A transformers causal LM to fine-tune.")] = None
    preset: Annotated[Literal["tiny", "ounce100m", "small", "smallx2", "base"] | None, About("Model", _FIXED, "",
        "A new model of a named shape. With no model flags at all: tiny.")] = None
    layers: Annotated[Annotated[Count, Field(le=MOST_LAYERS)] | None, About("Model", _FIXED, "N",
        "Layers of a new Llama-style model. Sizes that are left out are derived.")] = None
    hidden: Annotated[Width | None, About("Model", _FIXED, "N", "Its hidden size.")] = None
    heads: Annotated[Width | None, About("Model", _FIXED, "N", "Its attention heads.")] = None
    kv_heads: Annotated[Width | None, About("Model", _FIXED, "N", "Its key/value heads.")] = None
    ffn: Annotated[Width | None, About("Model", _FIXED, "N", "Its MLP's intermediate size.")] = None
    head_rank: Annotated[Width | None, About("Model", _FIXED, "N",
        "Make it a low-rank ALiBi decoder, whose heads work at this rank.")] = None
    warmstart_from: Annotated[Text | None, About("Model", _FIXED, "RUN_OR_MODEL",
        "Begin a new run with the tensors of this one that fit. With no model flags, in its shape too.")] = None
    x2: Annotated[bool, About("Model", _FIXED, "", "With --warmstart-from: twice the earlier model's layers.")] = False
    continue_from: Annotated[Text | None, About("Model", _FIXED, "RUN",
        "Begin a new run, on its own data and schedule, with the weights and the optimizer's state of this one."
        )] = None
    earlier_run: Annotated[EarlierRun | None, About(_NO_FLAG, _FIXED, "",
        "The step that --continue-from took, and what the defaults follow.")] = None
    freeze: Annotated[Globs, About("Model", _FIXED, "GLOB,...",
        "Do not train the parameters whose whole names match, such as '*.layers.[0-3].*'.")] = ()
    tokenizer: Annotated[IdOrFolder | None, About("Model", _ADJUSTABLE, "ID_OR_DIR",
        "`bytes` is built in. Default: the model's own; for a new model $TOKENIZER_ID, or the preset's.")] = None
    add_tokens: Annotated[Tokens, About("Model", _FIXED, "A,B",
        "New tokens for the tokenizer. The model gets rows for them, which train under LoRA too.")] = ()
    attn: Annotated[Literal["auto", "sdpa", "eager", "flash_attention_2"], About("Model", _MACHINE, "",
        "The attention kernel.")] = "auto"
    trust_remote_code: Annotated[bool, About("Model", _LAUNCH, "",
        "Run Python code that comes with the model or the tokenizer.")] = False

    data: Annotated[Sources | None, About("Data", _ADJUSTABLE, "PATH_OR_ID",
        "What to train on: a file, a folder, a glob, a data set on the Hub, or a mix. It may be repeated.")] = None
    data_weights: Annotated[Weights, About("Data", _FIXED, "A,B",
        "How many times an epoch has each --data, in their order. 0.5 is half of it, another half each epoch.")] = ()
    max_rows: Annotated[RowLimit | None, About("Data", _FIXED, "N",
        "Read only the first N rows of each --data, or a share of them, such as 20%.")] = None
    data_config: Annotated[Text | None, About("Data", _ADJUSTABLE, "NAME",
        "The data set's config. Default: the one that its card says.")] = None
    data_split: Annotated[Text | None, About("Data", _ADJUSTABLE, "NAME",
        "The split of a data set or a folder. Default: train, if it has splits.")] = None
    data_revision: Annotated[Text | None, About("Data", _ADJUSTABLE, "REVISION",
        "A branch, tag or commit on the Hub. Default: the newest at the run's first launch.")] = None
    # No user can give `None`. It is what a run has that was stored before this setting existed.
    encoding: Annotated[Encoding | None, About("Data", _ADJUSTABLE, "NAME",
        "Of the data's text files, and of a --config that is not UTF-8: cp1252, cp1250, utf-16 or another.")] = UTF8
    streaming: Annotated[bool, About("Data", _FIXED, "",
        "Read and tokenize while training, and keep nothing on the disk.")] = False
    skip_broken_rows: Annotated[bool, About("Data", _ADJUSTABLE, "",
        "Leave out and count the rows that cannot be read, instead of stopping.")] = False
    val_data: Annotated[Sources | None, About("Data", _ADJUSTABLE, "PATH_OR_ID",
        "What to validate on. Of the same folder or data set as --data: its validation split.")] = None
    val_frac: Annotated[BelowOne, About("Data", _FIXED, "SHARE",
        "The share of the documents to hold out for validation.")] = 0.0
    split_version: Annotated[Literal[1, 2, 3, 4], About(_NO_FLAG, _FIXED, "",
        "How files are chosen, and rows are read and held out. A run keeps the rules that it began with.")] = 4
    val_every: Annotated[Count | None, About("Data", _ADJUSTABLE, "STEPS",
        "Steps between validations. Default: a tenth of the run. The last step is always validated.")] = None
    seq_len: Annotated[Length, About("Data", _FIXED, "N",
        "Cut rows at this many tokens. Default: none is cut. For packed text and streams: 1,024, or the model's limit."
        )] = 1024
    cuts_rows: Annotated[bool, About(_NO_FLAG, _FIXED, "",
        "Whether rows are cut at --seq-len. If not, that is the length of the longest.")] = True
    text_field: Annotated[Text | None, About("Data", _FIXED, "NAME", "The field that holds the text.")] = None
    prompt_field: Annotated[Text | None, About("Data", _FIXED, "NAME", "The field that holds the prompt.")] = None
    response_field: Annotated[Text | None, About("Data", _FIXED, "NAME", "The field that holds the reply.")] = None
    pack: Annotated[bool | None, About("Data", _FIXED, "",
        "Packing: join documents and cut them into windows of --seq-len. Default: for text, not prompts.")] = None
    cross_document: Annotated[bool, About("Data", _FIXED, "",
        "Let the packed documents of a window attend to each other, with positions that run on.")] = False
    batching: Annotated[Literal["auto", "flat", "pad"], About("Data", _MACHINE, "",
        "flat is padding-free: samples end to end. pad fills each micro-batch up to its longest sample.")] = "auto"
    data_seed: Annotated[Seed | None, About("Data", _FIXED, "N",
        "Seed of the sample order. Default: --seed.")] = None
    cache_dir: Annotated[Text | None, About("Data", _LAUNCH, "DIR",
        "Where tokenized data and compiled code are kept. Default: $PLIMSOLL_CACHE, or ~/.cache/plimsoll.")] = None

    chat_template: Annotated[IdOrFolder | None, About("Chats", _FIXED, "NAME_OR_FILE",
        "A Jinja file, a model that has one, chatml, builtin, or none for raw prompts. Default: the model's.")] = None
    template_args: Annotated[JsonObject | None, About("Chats", _FIXED, "JSON",
        'Variables for the template, such as {"enable_thinking": false}.')] = None
    system: Annotated[Text | None, About("Chats", _FIXED, "TEXT",
        "A system message for the rows that have none.")] = None
    train_on: Annotated[Literal["replies", "last", "all"], About("Chats", _FIXED, "",
        "The targets: every reply, only the last, or the prompts too.")] = "replies"
    sample_version: Annotated[Literal[1, 2], About(_NO_FLAG, _FIXED, "",
        "The rules by which a checkpoint's rows became samples. Only the newest are ever applied.")] = 2

    objective: Annotated[Literal["auto", ObjectiveName], About("Objective", _FIXED, "",
        "The loss. auto is dpo for rows with `chosen` and `rejected`, and otherwise lm: next-token prediction."
        )] = "auto"
    beta: Annotated[Positive | None, About("Objective", _FIXED, "X",
        "The beta of a preference loss. Default: 0.1, and for simpo 2.")] = None
    ref_model: Annotated[IdOrFolder | None, About("Objective", _FIXED, "ID_OR_DIR",
        "The reference of dpo, ipo and kto. Default: the model as the run began.")] = None
    simpo_gamma: Annotated[NonNegative | None, About("Objective", _FIXED, "X",
        "The margin that simpo aims at. Default: 0.5.")] = None
    kto_weights: Annotated[TwoWeights | None, About("Objective", _FIXED, "GOOD,BAD",
        "The weights of kto's desirable and undesirable rows. Default: 1,1.")] = None
    teacher: Annotated[IdOrFolder | None, About("Objective", _FIXED, "ID_OR_DIR",
        "The model that distill learns from. It must have the same tokenizer.")] = None
    teacher_in_4bit: Annotated[bool, About("Objective", _FIXED, "", "Keep the teacher in 4 bits.")] = False
    distill_weight: Annotated[Proportion | None, About("Objective", _FIXED, "SHARE",
        "The share of KL(teacher, student) in distill's loss. The rest is cross-entropy. Default: 0.9.")] = None
    temperature: Annotated[Positive | None, About("Objective", _FIXED, "X",
        "Of both models in that divergence. Default: 1.")] = None

    lora_rank: Annotated[Width | None, About("LoRA", _FIXED, "N",
        "Freeze --model, and train adapters of this rank.")] = None
    lora_alpha: Annotated[Positive | None, About("LoRA", _FIXED, "X", "LoRA's alpha. Default: twice the rank.")] = None
    lora_targets: Annotated[Names, About("LoRA", _FIXED, "NAME,...",
        "The target modules, such as q_proj,v_proj or all-linear,-experts. Default: the text tower's linear layers "
        "and experts, but not the head or a router.")] = ()
    lora_also: Annotated[WholeParts, About("LoRA", _FIXED, "embeddings,head",
        "Train these whole, beside the adapters.")] = ()
    lora_dropout: Annotated[BelowOne, About("LoRA", _ADJUSTABLE, "SHARE", "Dropout on the adapters' inputs.")] = 0.0
    load_in_4bit: Annotated[bool, About("LoRA", _FIXED, "", "Keep the frozen model in 4 bits (QLoRA).")] = False
    rounds_experts: Annotated[bool, About(_NO_FLAG, _FIXED, "",
        "--load-in-4bit takes in the experts, and leaves out routers and other towers.")] = True

    auto_grow: Annotated[bool, About("Growth", _FIXED, "",
        "Lengthen the windows of packed text as the run goes on.")] = False
    grow_plan: Annotated[Lengths, About("Growth", _FIXED, "N,...",
        "The lengths, in order. Default: five, from 9/16 of --seq-len up to it.")] = ()
    grow_every_steps: Annotated[Count | None, About("Growth", _FIXED, "N", "Steps at each length.")] = None
    halve_on_oom: Annotated[bool, About("Growth", _FIXED, "",
        "As a last resort, halve the windows of packed text, down to 128. That changes the run.")] = False

    batch_size: Annotated[Count | None, About("Step", _FIXED, "N",
        "The global batch: samples per optimizer step, over all GPUs. Default: 32, or fewer for little data.")] = None
    batch_tokens: Annotated[Count | None, About("Step", _FIXED, "N",
        "The global batch in tokens instead: whole samples up to this many, not counting padding.")] = None
    micro_batch: Annotated[Count | None, About("Step", _MACHINE, "N",
        "The per-device micro-batch size, as a budget of N x --seq-len tokens, or twice that for pairs. "
        "Default: see --micro-tokens.")] = None
    accum: Annotated[Count | None, About("Step", _MACHINE, "N",
        "Gradient accumulation steps. The first launch fixes the global batch at --micro-batch x N x GPUs.")] = None

    micro_tokens: Annotated[CountOrAuto, About("Memory", _MACHINE, "auto|N",
        "Tokens per micro-batch; gradient accumulation does the rest. Default: what fits, up to a cap.")] = None
    memory_limit: Annotated[Size | None, About("Memory", _MACHINE, "SIZE",
        "Per process, such as 2GiB; on a CPU, resident memory. Default: what is free.")] = None
    headroom: Annotated[BelowOne, About("Memory", _MACHINE, "SHARE", "The share of the limit kept free.")] = 0.15
    grad_ckpt: Annotated[bool | None, About("Memory", _MACHINE, "",
        "Gradient (activation) checkpointing of all blocks, or of none. Default: as much as is needed.")] = None
    probe_only: Annotated[bool, About("Memory", _LAUNCH, "",
        "Find the micro-batch that fits, write probe.json and exit.")] = False

    max_steps: Annotated[Count | None, About("Length", _ADJUSTABLE, "N",
        "The run's length in steps. Of several lengths, the shortest counts.")] = None
    tokens: Annotated[Count | None, About("Length", _ADJUSTABLE, "N", "Its length in tokens, less padding.")] = None
    epochs: Annotated[Positive | None, About("Length", _ADJUSTABLE, "N", "Its length in passes over the data.")] = None
    early_stop: Annotated[CountOrZero, About("Length", _ADJUSTABLE, "N",
        "End the run when N validations in a row have not improved on the best. It turns --keep-best on.")] = 0
    stop_after_steps: Annotated[Count | None, About("Length", _LAUNCH, "N",
        "Stop on a checkpoint after this many steps of this launch.")] = None
    max_time: Annotated[Seconds | None, About("Length", _LAUNCH, "TIME",
        "Stop on a checkpoint within this time of this launch, such as 11.5h.")] = None

    optim: Annotated[OptimizerName, About("Optimizer", _FIXED, "", "The optimizer.")] = "adamw"
    grouping_version: Annotated[Literal[1, 2], About(_NO_FLAG, _FIXED, "",
        "The rules by which parameters go to Muon, and decay. A run keeps those that it began with.")] = 2
    lr: Annotated[NonNegative, About("Optimizer", _ADJUSTABLE, "RATE", "The peak learning rate.")] = 6e-4
    min_lr: Annotated[NonNegative, About("Optimizer", _ADJUSTABLE, "RATE", "The learning rate at the end.")] = 0.0
    betas: Annotated[Betas, About("Optimizer", _ADJUSTABLE, "B1,B2",
        "AdamW's betas. The first is also SGD's momentum.")] = (0.9, 0.95)
    eps: Annotated[Positive, About("Optimizer", _ADJUSTABLE, "X", "AdamW's epsilon.")] = 1e-8
    weight_decay: Annotated[NonNegative, About("Optimizer", _ADJUSTABLE, "X",
        "Weight decay. Norms and biases have none.")] = 0.1
    max_grad_norm: Annotated[NonNegative, About("Optimizer", _ADJUSTABLE, "X",
        "Clip the gradient to this norm; 0 turns clipping off.")] = 1.0
    balance_weight: Annotated[NonNegative | None, About("Optimizer", _ADJUSTABLE, "X",
        "Of the experts' load-balancing (auxiliary) loss; 0 turns it off. Default: the config's, if the routers train."
        )] = None
    schedule: Annotated[ScheduleName, About("Optimizer", _ADJUSTABLE, "",
        "The learning-rate schedule. wsd is warmup, stable, decay.")] = "wsd"
    warmup_frac: Annotated[Proportion, About("Optimizer", _ADJUSTABLE, "SHARE",
        "The warmup ratio: the share of the steps in which the learning rate rises.")] = 0.02
    warmup_steps: Annotated[CountOrZero | None, About("Optimizer", _ADJUSTABLE, "N",
        "The warmup as a number of steps, in place of --warmup-frac.")] = None
    decay_frac: Annotated[Proportion, About("Optimizer", _ADJUSTABLE, "SHARE",
        "The share of the run that wsd spends decaying.")] = 0.2
    seed: Annotated[Seed, About("Optimizer", _FIXED, "N", "Seed of new weights and of dropout.")] = 0
    on_divergence: Annotated[Literal["stop", "rollback"], About("Optimizer", _ADJUSTABLE, "",
        "Stop with exit status 5, or go back to a good checkpoint and skip the offending steps.")] = "stop"
    divergence_patience: Annotated[Count, About("Optimizer", _ADJUSTABLE, "STEPS",
        "This many skipped or spiking steps in a row are a divergence.")] = 20

    nproc: Annotated[Count | None, About("Execution", _LAUNCH, "N",
        "Processes (ranks) to launch on this machine. Default: one for each visible GPU.")] = None
    engine: Annotated[Literal["auto", EngineName], About("Execution", _MACHINE, "",
        "Plain data parallelism (DDP), a ZeRO stage or FSDP. auto shards only what it must.")] = "auto"
    offload: Annotated[bool | None, About("Execution", _MACHINE, "",
        "Keep the optimizer's state in host memory. Default: only if the run needs it.")] = None
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "fp8"], About("Execution", _MACHINE, "",
        "Mixed precision. auto is bf16 from Ampere on, fp16 on older GPUs, and fp32 on a CPU.")] = "auto"
    fp8_fallback: Annotated[bool, About("Execution", _MACHINE, "",
        "Where FP8 is asked for and there is none, go on as under auto.")] = False
    torch_compile: Annotated[Compiling, BeforeValidator(_auto_or_switch), About("Execution", _MACHINE, "[auto]",
        "Use torch.compile; with no value, always. Default: on a GPU, if the run is long enough to gain."
        )] = "auto"
    collective_timeout: Annotated[Seconds, About("Execution", _LAUNCH, "TIME",
        "How long a rank waits for the others within a step.")] = 1800.0
    dry_run: Annotated[bool, About("Execution", _LAUNCH, "",
        "Print parameter counts and the memory and step arithmetic, and exit.")] = False

    out: Annotated[Text | None, About("Saving", _LAUNCH, "DIR",
        "The output directory. Default: one under runs/, named after the model and the data.")] = None
    resume: Annotated[Text, About("Saving", _LAUNCH, "auto|never|PATH",
        "Continue the run in --out, start afresh, or continue from this checkpoint or run folder.")] = "auto"
    save_every_steps: Annotated[Count | None, About("Saving", _ADJUSTABLE, "N", "Steps between checkpoints.")] = None
    save_every_epochs: Annotated[Positive | None, About("Saving", _ADJUSTABLE, "X",
        "Passes over the data between checkpoints, such as 1 or 0.25.")] = None
    save_every_sec: Annotated[Seconds, About("Saving", _ADJUSTABLE, "TIME",
        "Training time between checkpoints.")] = 900.0
    keep: Annotated[Count, About("Saving", _ADJUSTABLE, "N", "How many of the newest checkpoints to keep.")] = 2
    keep_best: Annotated[bool, About("Saving", _ADJUSTABLE, "",
        "Also keep the checkpoint with the lowest validation loss.")] = False
    milestone_steps: Annotated[Count | None, About("Saving", _ADJUSTABLE, "N",
        "Take a checkpoint every N steps that is kept for good, here and on the Hub.")] = None

    report_to: Annotated[Trackers, About("Watching", _MACHINE, "NAME,...",
        "Also send the metrics to tensorboard, wandb or trackio.")] = ()
    sample_prompt: Annotated[Prompts, About("Watching", _ADJUSTABLE, "TEXT",
        'Show the greedy reply to this prompt every --val-every steps. It may be repeated; "" stops that.')] = ()

    hub_repo: Annotated[RepoName | None, BeforeValidator(_repo_or_none), About("Hub", _FOLDER, "OWNER/NAME",
        "Keep verified checkpoints in this Hugging Face repo too, and resume from it. `none` stops that.")] = None
    public: Annotated[bool, About("Hub", _FOLDER, "",
        "Allow --hub-repo to be public, and create it so. Without this, nothing is sent to a public repo.")] = False
    push_every_steps: Annotated[Count | None, About("Hub", _ADJUSTABLE, "N",
        "Steps between uploads, and the default of --save-every-steps. Default: every checkpoint is uploaded.")] = None
    hub_keep: Annotated[Count | None, About("Hub", _ADJUSTABLE, "N",
        "How many of the newest checkpoints to keep on the Hub. Default: --keep.")] = None
    hub_verify: Annotated[Literal["download", "metadata"], About("Hub", _MACHINE, "",
        "Check an upload by downloading and hashing it, or only by the hashes that the Hub reports.")] = "download"
    hub_patience: Annotated[Seconds, About("Hub", _LAUNCH, "TIME",
        "How long a request to the Hub is retried.")] = 600.0
    prune: Annotated[bool, About("Hub", _MACHINE, "",
        "Delete local checkpoints once the Hub holds a verified copy of the newest.")] = False
    # fmt: on

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        for first, second in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                raise InputError(f"{flag(first)} and {flag(second)} contradict each other.", "Give only one of them.")
        if self.warmup_steps is not None and self.warmup_frac and "warmup_frac" in self.model_fields_set:
            raise InputError("--warmup-steps and --warmup-frac contradict each other.", "Give only one of them.")
        for name, needed in _NEEDS:
            if getattr(self, name) and not getattr(self, needed):
                raise InputError(f"{flag(name)} means nothing without {flag(needed)}.", "Give both or neither.")
        return self

    def given(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


_EXCLUSIVE = (
    *(("model", name) for name in ("preset", "head_rank", *GEOMETRY)),
    ("model", "x2"),
    ("continue_from", "warmstart_from"),
    ("val_data", "val_frac"),
    ("text_field", "prompt_field"),
    ("batch_size", "batch_tokens"),
    ("batch_tokens", "accum"),
    ("micro_batch", "micro_tokens"),
    ("streaming", "epochs"),
    ("dry_run", "probe_only"),
)
_NEEDS = (
    ("accum", "micro_batch"),
    ("prompt_field", "response_field"),
    ("response_field", "prompt_field"),
    ("prune", "hub_repo"),
    ("x2", "warmstart_from"),
)

ABOUT = {
    name: next(item for item in field.metadata if isinstance(item, About))
    for name, field in Settings.model_fields.items()
}
FLAGS = {name: about for name, about in ABOUT.items() if about.group != _NO_FLAG}
"""The settings that a user can give."""
REPEATABLE = ("data", "val_data")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def reason_of(error: ValidationError) -> str:
    """The first problem, as a clause."""
    reason = error.errors()[0]["msg"].removeprefix("Value error, ")
    return reason[0].lower() + reason[1:]


def plain_name(name: str) -> str:
    """A name, whatever its case and however its words are joined."""
    return "_".join(name.lower().replace("-", " ").split())
