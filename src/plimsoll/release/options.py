"""The options of the commands on a model. They load no torch, so that `--help` and a typo are answered at once."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError, model_validator

from plimsoll.config.settings import UTF8, Count, Encoding, Proportion, RepoName, Seed, Text, flag, reason_of
from plimsoll.errors import InputError

M = TypeVar("M", bound=BaseModel)

DEFAULT_TASKS = ("arc_easy", "arc_challenge", "hellaswag", "piqa", "winogrande", "lambada_openai")
EVALS = "evals"
"""Where results are kept: in the working folder unless --out says otherwise, and in a repo."""

Dtype = Literal["auto", "fp32", "bf16", "fp16"]
_FourBitType = Literal["q4_k_m", "q4_k_s", "q4_0", "q4_1"]
FOUR_BIT_TYPES = get_args(_FourBitType)
GgufType = Literal["f16", "bf16", "f32", "q8_0", _FourBitType]
GGUF_TYPE_OF: dict[Dtype, GgufType] = {"auto": "f16", "fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_Whole = Annotated[int, Field(ge=0, lt=2**31)]
Step = _Whole
STEP_HELP = "Of a run, the checkpoint to use. Default: its newest, or under --keep-best its best."

COLDEST = 1e-6
"""Below this temperature the likeliest token always wins, and dividing by it could overflow."""
# Within these bounds, no mix of the temperature and the penalties takes a logit out of fp32's range.
_Temperature = Annotated[float, Field(ge=0, le=1e6)]
_Factor = Annotated[float, Field(ge=1e-6, le=1e6)]
_Offset = Annotated[float, Field(ge=-1e6, le=1e6)]
_Tools = tuple[dict[str, JsonValue], ...]


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _split_at_commas(value: object) -> object:
    if not isinstance(words := _one_or_more(value), Iterable):
        return value
    return list(dict.fromkeys(filter(None, (name.strip() for word in words for name in str(word).split(",")))))


def validated(schema: type[M], values: Mapping[str, object]) -> M:
    """Each of the schema's fields is a flag."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise InputError(
            f"{flag(name)} cannot be {values[name]!r}: {reason_of(error)}.",
            f"Correct {flag(name)}. {schema.model_fields[name].description}",
        ) from None


class _Options(BaseModel):
    """Each field is a flag, and its title stands for the value in `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    step: Step | None = Field(None, title="N", description=STEP_HELP)


class ExportOptions(_Options):
    merge: bool = Field(False, description="Merge a LoRA adapter into its base. GGUF always does.")
    dtype: Dtype = Field(
        "auto", description="Of the weights. auto is the base model's own, and fp32 for an adapter or a new model."
    )
    gguf_type: GgufType | None = Field(
        None, description="How a GGUF file stores matrices. Default: f16. The 4-bit types need llama-quantize."
    )
    check: bool = Field(True, description="Load the export, and compare it with what the model computed in training.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")

    def gguf_type_for(self, out: Path) -> GgufType | None:
        """`None` if that is to be a folder."""
        is_gguf = out.suffix.lower() == ".gguf"
        if self.gguf_type and not is_gguf:
            raise InputError("--gguf-type needs an --out that ends in .gguf.", "Name the file so, or drop the type.")
        if self.gguf_type and self.dtype != "auto":
            raise InputError("--gguf-type and --dtype contradict each other.", "Give only one of them.")
        return (self.gguf_type or GGUF_TYPE_OF[self.dtype]) if is_gguf else None


class ModelOptions(_Options):
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = Field(
        "auto", description="auto is bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU."
    )
    fp8_fallback: bool = Field(False, description="Where the GPU has no FP8, go on in the best precision there is.")


class ReplyOptions(ModelOptions):
    system: Text | None = Field(None, title="TEXT", description="A system message. Default: the run's --system.")
    tools: Text | _Tools | None = Field(
        None, title="FILE", description="The tools that the model may call: a JSON file with a list of definitions."
    )
    max_new_tokens: Count = Field(256, title="N", description="Stop after so many tokens, if no EOS comes first.")
    greedy: bool = Field(False, description="Always take the likeliest token. The penalties still apply.")
    temperature: _Temperature = Field(0.8, title="T", description="Divides the logits. 0 is --greedy.")
    top_k: _Whole = Field(0, title="K", description="Sample from the K likeliest tokens. 0 is all.")
    top_p: Proportion = Field(
        1.0, title="P", description="Sample from the fewest tokens whose probabilities add up to P."
    )
    min_p: Proportion = Field(
        0.0, title="P", description="Leave out tokens less than P times as likely as the likeliest."
    )
    repetition_penalty: _Factor = Field(1.0, title="R", description="Scales down the logit of a token seen before.")
    presence_penalty: _Offset = Field(
        0.0, title="X", description="Is taken once from the logit of a token seen before."
    )
    frequency_penalty: _Offset = Field(0.0, title="X", description="Is taken from a token's logit for each occurrence.")
    penalty_last_n: _Whole = Field(
        0, title="N", description="The three penalties see the last N tokens, the prompt's included. 0 is all."
    )
    no_repeat_ngram_size: _Whole = Field(0, title="N", description="No run of N tokens may occur twice. 0 allows any.")
    seed: Seed | None = Field(None, title="N", description="Makes sampling repeatable. Default: new every time.")


class GenerationOptions(ReplyOptions):
    raw: bool = Field(False, description="Continue the prompt as plain text, whatever the model was trained on.")
    preset: Text | None = Field(None, title="NAME", description="Refuse a model that has another shape than this.")
    mode: Literal["ar"] = Field("ar", description="Autoregressive decoding, which is the only kind.")

    @model_validator(mode="after")
    def _refuse_what_has_no_place(self) -> Self:
        if self.raw and (self.system or self.tools):
            name = "--system" if self.system else "--tools"
            raise InputError(f"--raw leaves no place for {name}.", "Write it into the prompt, or drop --raw.")
        return self


class EvaluationOptions(ModelOptions):
    tasks: Annotated[tuple[Text, ...], BeforeValidator(_split_at_commas)] = Field(
        (),
        title="NAME_OR_YAML",
        description=f"lm-eval's tasks, groups or tags, or files that define one. Without --data, the default is "
        f"{', '.join(DEFAULT_TASKS)}.",
    )
    include_path: Text | None = Field(None, title="DIR", description="A folder of further tasks for lm-eval.")
    num_fewshot: _Whole | None = Field(None, title="N", description="Solved examples first. Default: the task's own.")
    chat: bool = Field(False, description="Put each task's questions through the model's chat template.")
    data: Annotated[tuple[Text, ...], BeforeValidator(_one_or_more)] = Field(
        (), title="PATH_OR_ID", description="Measure perplexity on this, read as `plimsoll train` reads its data."
    )
    data_config: Text | None = Field(None, title="NAME", description="The config of a data set.")
    data_split: Text | None = Field(None, title="NAME", description="The split of a data set or a folder.")
    encoding: Encoding = Field(UTF8, title="NAME", description="That of the data's text files, such as cp1252.")
    text_field: Text | None = Field(None, title="NAME", description="The field that holds the text.")
    prompt_field: Text | None = Field(None, title="NAME", description="The field that holds the prompt.")
    response_field: Text | None = Field(None, title="NAME", description="The field that holds the reply.")
    skip_broken_rows: bool = Field(False, description="Leave out and count the rows that cannot be read.")
    pack: bool | None = Field(
        None, description="Join documents and cut them into windows. Default: as the run did, or else for plain text."
    )
    seq_len: Annotated[Count, Field(ge=2)] | None = Field(
        None, title="N", description="The longest context. Default: the run's for perplexity, the model's for tasks."
    )
    limit: Count | None = Field(None, title="N", description="Use only the first N examples of each.")
    batch_size: Count | None = Field(
        None, title="N", description="Is halved after an OOM. Default: 32 on a GPU, and 4 on a CPU."
    )
    out: Text = Field(EVALS, title="DIR", description="Where results are saved, and found again.")
    hub_repo: RepoName | None = Field(
        None, title="OWNER/NAME", description="Push each result there as it ends, and skip what is there already."
    )
    public: bool = Field(False, description="Allow --hub-repo to be public, and create it so.")

    @model_validator(mode="after")
    def _refuse_fields_that_would_be_ignored(self) -> Self:
        if (self.prompt_field is None) != (self.response_field is None) or (self.text_field and self.prompt_field):
            fix = "Give --text-field alone, or --prompt-field with --response-field."
            raise InputError("The field flags name neither a text nor a pair.", fix)
        return self

    @property
    def chosen_tasks(self) -> tuple[str, ...]:
        return self.tasks if self.tasks or self.data else DEFAULT_TASKS
