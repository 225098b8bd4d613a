"""A model's card. Every figure in it is read from the run's records, the model's config or a saved result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from transformers import PreTrainedConfig

from plimsoll.checkpoint.run_summary import RunSummary
from plimsoll.config.settings import WITH_A_REFERENCE
from plimsoll.config.units import format_duration
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.sampling.steps import Cursor
from plimsoll.hub.markdown import as_code, as_text
from plimsoll.model.configs import auto_class
from plimsoll.model.families import is_wrapper
from plimsoll.plan.objectives import sample_noun
from plimsoll.release.evaluation.results import EvalResult, as_table
from plimsoll.release.identity import Release
from plimsoll.store.layout import SUMMARY

_SHAPE = {
    "Layers": "num_hidden_layers",
    "Width": "hidden_size",
    "Heads": "num_attention_heads",
    "Key/value heads": "num_key_value_heads",
    "Vocabulary": "vocab_size",
}
_METHODS = {"dpo": "DPO", "ipo": "IPO", "simpo": "SimPO", "orpo": "ORPO", "kto": "KTO", "distill": "distillation"}
_OF_OBJECTIVES = {
    "Beta": "beta",
    "SimPO's margin": "simpo_gamma",
    "Weight of the KL divergence": "distill_weight",
    "Temperature": "temperature",
}


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    repo: str
    summary: RunSummary
    cursor: Cursor
    config: PreTrainedConfig
    parameters: int
    prompts: PromptFormat
    results: Sequence[EvalResult]
    on_hub: Collection[str]
    """Those of the run's model and data that are repos."""
    is_adapter: bool
    quantization: Mapping[str, object] | None
    """How an adapter's base has to be loaded, to be the one that it was trained on."""
    outgrows_base: bool
    """An adapter with more tokens than its base, which only peft loads."""
    stops: Sequence[int]
    """transformers takes an adapter's from its base."""
    has_code: bool

    def __str__(self) -> str:
        sections = {
            "Use": f"```python\n{self._example()}\n```",
            "Model": _table(self._model()),
            "Training": f"{_table(self._training())}\n\n`{SUMMARY}` has every setting.",
            "Evaluation": as_table(self.results, as_text)
            if self.results
            else "No benchmark has been run on this model.",
            "Checking this copy": (
                f"`{Release.FILE}` has each file's SHA-256, and what the model computed in training. To check both:\n\n"
                f"```\nplimsoll publish --repo {self.repo} --verify-only{' --trust-remote-code' * self.has_code}\n```"
            ),
        }
        head = f"---\n{yaml.safe_dump(self._metadata(), sort_keys=False)}---\n\n# {self.repo.partition('/')[2]}"
        return "\n\n".join([head, self._lead(), *(f"## {title}\n\n{text}" for title, text in sections.items())]) + "\n"

    def _metadata(self) -> dict[str, object]:
        base = self.summary.settings.get("model")
        datasets = [name for name in names_in(self.summary.settings.get("data")) if name in self.on_hub]
        return {
            "library_name": "peft" if self.is_adapter else "transformers",
            "pipeline_tag": "text-generation",
            "tags": ["plimsoll", *([self._method.lower()] if self._method else [])],
            **({"base_model": base} if base in self.on_hub else {}),
            **({"datasets": datasets} if datasets else {}),
        }

    @property
    def _method(self) -> str | None:
        """`None` for next-token prediction."""
        return _METHODS.get(self.summary.settings.get("objective", "lm"))

    def _lead(self) -> str:
        settings, how = self.summary.settings, f"by {self._method} with Plimsoll" if self._method else "with Plimsoll"
        if not settings.get("model"):
            return f"A language model of {self.parameters:,} parameters, trained {how}."
        base, rank = self._source("model"), settings.get("lora_rank")
        if self.is_adapter:
            return f"A LoRA adapter of rank {rank} for {base}, trained {how}. Loading it needs peft."
        return f"{base}, fine-tuned {how}" + (f" through LoRA of rank {rank}, which is merged in." if rank else ".")

    def _example(self) -> str:
        source = f'"{self.repo}"' + ", trust_remote_code=True" * self.has_code
        is_text = self.prompts.kind in ("text", "ids")
        prompt = repr(
            self.prompts.template.format(prompt="Once upon a time" if is_text else "What is a Plimsoll line?")
        )
        inputs = f'inputs = tokenizer({prompt}, return_tensors="pt", return_token_type_ids=False)'
        if self.prompts.kind == "chat":
            inputs = (
                f'messages = [{{"role": "user", "content": {prompt}}}]\n'
                'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")'
            )
        stops = f", eos_token_id={self.stops}" * self.is_adapter
        return (
            f"{self._loading(source)}\n{inputs}\n"
            f"print(tokenizer.decode(model.generate(**inputs.to(model.device), max_new_tokens=40{stops})[0]))"
        )

    def _loading(self, source: str) -> str:
        library, loader = (
            ("peft", "AutoPeftModelForCausalLM")
            if self.outgrows_base
            else ("transformers", auto_class(self.config).__name__)
        )
        names, options = "AutoTokenizer", ""
        if self.quantization is not None:
            arguments = ", ".join(f"{name}={value!r}" for name, value in self.quantization.items())
            names, options = f"{names}, BitsAndBytesConfig", f", quantization_config=BitsAndBytesConfig({arguments})"
        if self.outgrows_base and is_wrapper(self.config):
            # AutoPeftModel would load its base as a causal LM.
            return (
                "from peft import PeftConfig, PeftModel\n"
                f"from transformers import AutoModelForImageTextToText, {names}\n\n"
                f"tokenizer = AutoTokenizer.from_pretrained({source})\n"
                f"base = PeftConfig.from_pretrained({source}).base_model_name_or_path\n"
                f"model = AutoModelForImageTextToText.from_pretrained(base{options})\n"
                f"model.resize_token_embeddings(len(tokenizer))\nmodel = PeftModel.from_pretrained(model, {source})"
            )
        return (
            f"from {library} import {loader}\nfrom transformers import {names}\n\n"
            f"tokenizer = AutoTokenizer.from_pretrained({source})\n"
            f"model = {loader}.from_pretrained({source}{options})"
        )

    def _model(self) -> dict[str, object]:
        shape = {label: getattr(self.config.get_text_config(), field, None) for label, field in _SHAPE.items()}
        return {"Architecture": as_text(self.config.model_type), "Parameters": self.parameters, **shape}

    def _training(self) -> dict[str, object]:
        summary, settings, accuracy = self.summary, self.summary.settings, self.summary.val_reward_accuracy
        return {
            "Data": self._source("data") if settings.get("data") else "Python's docstrings",
            "Began with the weights of": self._source("continue_from") or self._source("warmstart_from") or None,
            **self._objective(),
            "Tokens": summary.tokens,
            f"{sample_noun(settings.get('objective')).title()}s": summary.samples,
            "Sequence length": self.cursor.seq_len,
            "Steps": summary.steps,
            "Skipped steps": summary.skipped_steps or None,
            "Optimizer": settings.get("optim"),
            "Peak learning rate": settings.get("lr"),
            "Schedule": settings.get("schedule"),
            "Time in training": format_duration(summary.seconds),
            "Loss of the last step": None if summary.loss is None else f"{summary.loss:.4f}",
            "Last validation loss": None if summary.val_loss is None else f"{summary.val_loss:.4f}",
            "Last held-out reward accuracy": None if accuracy is None else f"{accuracy:.1%}",
        }

    def _objective(self) -> dict[str, object]:
        settings = self.summary.settings
        weights, reference = settings.get("kto_weights"), self._source("ref_model") or "The model as the run began"
        return {
            "Objective": self._method,
            **{label: settings.get(name) for label, name in _OF_OBJECTIVES.items()},
            "Weights of good and bad rows": weights and " and ".join(f"{each:g}" for each in weights),
            "Reference": reference if settings.get("objective") in WITH_A_REFERENCE else None,
            "Teacher": self._source("teacher") or None,
        }

    def _source(self, setting: str) -> str:
        """A local path says nothing to a reader, and may say too much about its owner."""
        names = names_in(self.summary.settings.get(setting))
        return ", ".join(as_code(name if name in self.on_hub else Path(name).name or name) for name in names)


def names_in(setting: str | list[str] | None) -> list[str]:
    return [setting] if isinstance(setting, str) else setting or []


def _table(facts: dict[str, object]) -> str:
    shown = {label: f"{fact:,}" if isinstance(fact, int) else fact for label, fact in facts.items() if fact is not None}
    return "\n".join(["| | |", "|---|---|", *(f"| {label} | {fact} |" for label, fact in shown.items())])
