"""A model before it has weights: what follows from its configuration alone, and the ways to build it."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from plimsoll.config.units import counted
from plimsoll.data.sampling.batches import Cost
from plimsoll.errors import InputError
from plimsoll.model.alibi import ALIBI
from plimsoll.model.configs import auto_class, load_config, unbuildable, unloadable
from plimsoll.model.families import blocks_of, caps_attention, is_wrapper, text_tower
from plimsoll.model.freezing import freeze, nothing_to_train, require_matches
from plimsoll.model.lora.adapters import Lora, initial_adapter
from plimsoll.model.lora.token_rows import TOKEN_ROWS
from plimsoll.model.network import named_state, seed_for
from plimsoll.model.pretrained import PretrainedTensors
from plimsoll.model.quantization import four_bit, packed
from plimsoll.model.roles import matmuls_with, multiplications_per_token
from plimsoll.model.tables import StoredTables, Tables, grow_tables, is_tied, naming_damage, rows_of
from plimsoll.model.towers import gives_new_ids_away, in_other_towers, names_text_alone, set_aside

log = logging.getLogger(__name__)

_TIES = "tie_word_embeddings"
_PER_LAYER_ROWS = "vocab_size_per_layer_input"
_GROWING = "The embeddings grow from %d to %d rows, for the tokenizer."


@dataclass(frozen=True)
class Blueprint:
    config: PreTrainedConfig
    vocabulary: int = 0
    """The tokenizer's size. The embeddings grow to it if they must, and never shrink."""
    pretrained: str | None = None
    trust_remote_code: bool = False
    lora: Lora | None = None
    revision: str | None = None
    """Of the weights that an adapter is for."""
    whole: bool = False
    """A wrapper's other towers are built too, since what is stored of the model differs from its base in them."""
    frozen: tuple[str, ...] = ()
    """Globs of the parameters that are stored with the rest, and do not train."""

    @classmethod
    def of_base(cls, source: str, vocabulary: int, trust_remote_code: bool, revision: str | None = None) -> Self:
        config = load_config(source, trust_remote_code, revision)
        vars(config).pop("base_dtype", None)
        return cls(config, vocabulary, source, trust_remote_code, revision=revision)

    def as_stored(self) -> Self:
        """Untied, if the config ties two matrices that differ in the files."""
        return self.untied() if is_tied(self.skeleton) and self.stored_tables.are_two else self

    def holding(self, names: Collection[str]) -> Self:
        """Untied, if the tensors of a checkpoint have a head that its config does not. Whole, if they have towers."""
        has_head = is_tied(self.skeleton) and {f"{table}.weight" for table in Tables.of(self.skeleton)} <= {*names}
        fitted = self.untied() if has_head else self
        return replace(fitted, whole=True) if in_other_towers(self.skeleton, {*names} - self.shapes.keys()) else fitted

    def adapted_by(self, names: Collection[str]) -> Self:
        """The model that an adapter with these tensors was made on."""
        if names_text_alone(self.skeleton, names):
            config = copy.deepcopy(self.config.get_text_config())
            config.dtype = self.config.dtype
            if four_bit.is_stored_quantized(self.config):
                config.quantization_config = self.config.quantization_config
            return replace(self, config=config)
        return replace(self, whole=True) if in_other_towers(self.skeleton, names) else self

    def freezing(self, globs: Sequence[str]) -> Self:
        """Raises unless each matches a parameter, and some are left to train."""
        if not globs:
            return self
        # Whoever freezes a wrapper's other towers has asked for what happens anyway.
        require_matches(self.whole_skeleton(torch.float32) if is_wrapper(self.config) else self.skeleton, globs)
        frozen = replace(self, frozen=tuple(globs))
        if not frozen.n_trained:
            raise nothing_to_train(self.skeleton, globs)
        return frozen

    def untied(self) -> Self:
        config = copy.deepcopy(self.config)
        for part in (config, config.get_text_config()):
            setattr(part, _TIES, False)
        return replace(self, config=config)

    @cached_property
    def stored_tables(self) -> StoredTables:
        return StoredTables(self.skeleton, str(self.pretrained), self.revision)

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model on the meta device: every shape, and no memory."""
        return self.skeleton_in(torch.float32)

    def skeleton_in(self, dtype: torch.dtype) -> PreTrainedModel:
        with torch.device("meta"):
            model = self.build_empty(dtype, attention=None)
        for buffer in filter(torch.is_floating_point, model.buffers()):
            buffer.data = buffer.data.float()
        return model

    def whole_skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        """As it is published: with all its towers, and no adapter."""
        return replace(self, lora=None, whole=True).skeleton_in(dtype)

    @property
    def base_dtype(self) -> torch.dtype:
        """What the pretrained weights were stored in. A run's own config says fp32, and has this beside it."""
        return getattr(torch, getattr(self.config, "base_dtype", ""), None) or packed.stored_dtype(self.config)

    @property
    def n_params(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters())

    @property
    def tower_bytes(self) -> int:
        """What a wrapper's other towers take in its files."""
        parameters = dict(self.whole_skeleton(self.base_dtype).named_parameters()) if is_wrapper(self.config) else {}
        return sum(parameters[name].nbytes for name in in_other_towers(self.skeleton, parameters))

    @property
    def n_stored(self) -> int:
        """The parameters that a checkpoint holds: all, or under LoRA the adapters'."""
        return sum(p.numel() for name, p in self.skeleton.named_parameters() if name in self.shapes)

    @property
    def n_trained(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters() if parameter.requires_grad)

    def n_in_4bit(self, asked: four_bit.FourBit | None) -> int:
        names = four_bit.in_4bit(self.skeleton, self.config, asked)
        return sum(self.skeleton.get_parameter(name).numel() for name in names)

    @property
    def embedding_rows(self) -> int:
        return max(self.vocabulary, int(self.config.get_text_config().vocab_size))

    @property
    def embedding_names(self) -> frozenset[str]:
        """The parameters that are tables, not linear maps: the embeddings and the head."""
        tables = [module for module in self.skeleton.modules() if isinstance(module, torch.nn.Embedding)]
        tables += filter(None, [self.skeleton.get_output_embeddings()])
        members = {id(parameter) for table in tables for parameter in table.parameters()}
        return frozenset(name for name, parameter in self.skeleton.named_parameters() if id(parameter) in members)

    @property
    def n_embedding_params(self) -> int:
        return sum(self.skeleton.get_parameter(name).numel() for name in self.embedding_names)

    @property
    def cost(self) -> Cost:
        """Forward and backward. Attention has no weights, so it always takes three matmuls for one."""
        model = self.skeleton
        embeddings = model.get_input_embeddings()
        width, head = embeddings.weight.shape[1], (model.get_output_embeddings() or embeddings).weight
        layers = getattr(self.config.get_text_config(), "num_hidden_layers", 1)
        per_token = multiplications_per_token(model, self.embedding_names)
        return Cost(per_token, matmuls_with(head) * self.embedding_rows * width, 3 * 2 * layers * width)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in named_state(self.skeleton).items()}

    @property
    def buffer_names(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.skeleton.named_buffers())

    @property
    def adapter_config(self) -> dict[str, Any] | None:
        return self.lora.adapter_config(self.skeleton, str(self.pretrained), self.revision) if self.lora else None

    @property
    def new_names(self) -> list[str]:
        """The tensors that the model does not come with."""
        return [name for name in self.shapes if self.pretrained is None or ".lora_" in name or TOKEN_ROWS in name]

    def first_weight(self, name: str, seed: int) -> Tensor:
        """Of one of the `new_names`."""
        if self.lora is None:
            return initial_weight(name, self.shapes[name], self.config.initializer_range, seed)
        if ".lora_" in name:
            return initial_adapter(name, self.shapes[name], seed)
        module = name.removesuffix(f".{TOKEN_ROWS}")
        if (table := replace(self, lora=None).stored_tables.get(module)) is None:
            raise InputError(
                f"{module} is no plain matrix in the files of {self.pretrained}, so its rows cannot be trained.",
                "Give a base that is not quantized, or drop --lora-rank.",
            )
        return rows_of(table, self.lora.rows[module])

    def generation_config(self, eos_token_id: int, source: str | Path | None) -> GenerationConfig:
        """That of `source`, made to stop at the token that training ends a text with."""
        config = GenerationConfig.from_model_config(self.skeleton.config)
        if source is not None:
            with suppress(OSError):  # Many models have none.
                config = GenerationConfig.from_pretrained(source)
        stops = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
        if eos_token_id not in stops:
            config.eos_token_id = [*stops, eos_token_id]
        return config

    def build_adapted(
        self, base: torch.dtype, adapters: torch.dtype, attention: str | None, device: torch.device | None
    ) -> PreTrainedModel:
        """With a `device`, the frozen base goes straight to it, so the host never has to hold it whole."""
        assert self.lora is not None
        model = self.build_frozen(base, attention, device, self.lora.four_bit)
        self.lora.attach(model, adapters)
        return model

    def build_frozen(
        self, dtype: torch.dtype, attention: str | None, device: torch.device | None, wanted: four_bit.FourBit | None
    ) -> PreTrainedModel:
        """An adapter's base, which is the same at every load."""
        asked = None if four_bit.is_stored_quantized(self.config) else wanted
        options = four_bit.rounding_options(self.base_dtype, dtype, asked) if asked else {"dtype": dtype}
        model = self.build_pretrained(attention=attention, seed=0, device_map=device, **options)
        if asked:
            four_bit.unmap(model)
            four_bit.narrow(model, options["dtype"], dtype)
        four_bit.compute_in(model, dtype)
        return model

    def build_pretrained(self, dtype: torch.dtype, attention: str | None, seed: int, **options: Any) -> PreTrainedModel:
        torch.manual_seed(seed)
        model, missing = self._load(self._options(dtype, attention) | options)
        if missing:
            raise _incomplete(str(self.pretrained), missing, f"{Tables.of(model).head}.weight")
        if (rows := model.config.get_text_config().vocab_size) < self.embedding_rows:
            log.info(_GROWING, rows, self.embedding_rows)
            torch.manual_seed(seed)
            grow_tables(model, self.embedding_rows)
        freeze(model, self.frozen)
        return model

    def held_tensors(self) -> PretrainedTensors:
        """Those that its files have. Each is read as it is asked for."""
        return PretrainedTensors(self.skeleton, self._mapped_files)

    def pretrained_weights(self) -> tuple[Callable[[str], Tensor], list[str]]:
        """What reads one, and the names of all: every tensor of the model but the `new_names`."""
        base = replace(self, lora=None)
        tensors, state = base.held_tensors(), self.skeleton.state_dict(keep_vars=True)
        # A tied one has only its first name.
        first = {*{tensor: name for name, tensor in reversed(state.items())}.values()} - {*self.new_names}
        names = [name for name in state if name in first]
        if missing := sorted(own for own in map(_in_the_base, names) if own not in tensors):
            raise _incomplete(str(self.pretrained), missing, f"{Tables.of(base.skeleton).head}.weight")
        # Not this one's config, which in a resume has grown already.
        text = load_config(str(self.pretrained), self.trust_remote_code, self.revision).get_text_config()
        if text.vocab_size < self.embedding_rows:
            log.info(_GROWING, text.vocab_size, self.embedding_rows)
        heights = {text.vocab_size, getattr(text, _PER_LAYER_ROWS, text.vocab_size)}
        return partial(self._pretrained_weight, tensors, heights), names

    def _pretrained_weight(self, tensors: PretrainedTensors, heights: Collection[int], name: str) -> Tensor:
        """A table that has one of these `heights` in the files may grow."""
        tensor, expected = tensors[own := _in_the_base(name)], self.skeleton.get_parameter_or_buffer(name).shape
        if tensor.shape == expected:
            return tensor
        if expected != (self.embedding_rows, *tensor.shape[1:]) or len(tensor) not in heights:
            raise InputError(
                f"{own} is {[*tensor.shape]} in the files of {self.pretrained}, and {[*expected]} by its config.",
                "Check that its config.json belongs to its weights.",
            )
        table = torch.empty(expected)
        table[: len(tensor)], table[len(tensor) :] = tensor, rows_of(tensor, [len(tensor)])
        return table

    def _mapped_files(self) -> dict[str, Any]:
        source = str(self.pretrained)
        try:
            with naming_damage(source):
                if packed.is_packed(self.config):
                    return dict(packed.unpacked(copy.deepcopy(self.config), source, self.revision)["state_dict"])
                tensors = dict(self.stored_tables.everything())
        except (OSError, ValueError) as error:
            raise unloadable(source, error) from None
        if not tensors:
            raise unloadable(source, OSError("it has no file of weights."))
        return tensors

    def build_unallocated(self, dtype: torch.dtype, attention: str | None) -> PreTrainedModel:
        """With its parameters on the meta device. Its buffers are real, since only its own code can make some."""
        with register_module_parameter_registration_hook(_move_to_meta):
            return self.build_empty(dtype, attention)

    def build_empty(self, dtype: torch.dtype, attention: str | None) -> PreTrainedModel:
        """The model with whatever was in memory as its weights, for the engine to overwrite."""
        config = copy.deepcopy(self.config)
        text = config.get_text_config()
        grows, text.vocab_size = text.vocab_size < self.embedding_rows, self.embedding_rows
        if grows and hasattr(text, _PER_LAYER_ROWS):
            setattr(text, _PER_LAYER_ROWS, self.embedding_rows)
        if self.base_dtype != dtype:
            config.base_dtype = str(self.base_dtype).removeprefix("torch.")
        else:
            vars(config).pop("base_dtype", None)
        if self.lora is None:
            vars(config).pop("quantization_config", None)
        try:
            with no_init_weights():
                model = auto_class(config).from_config(config, **self._options(dtype, attention))
        except (ValueError, KeyError, ImportError) as error:
            raise unbuildable(config, self.pretrained or config.model_type, error) from None
        if grows and gives_new_ids_away(model):
            raise InputError(
                f"{self.pretrained} takes every id past its own for a piece of sound, so it can have no more tokens.",
                "Use its own tokenizer and chat template, and in place of --add-tokens one of its unused tokens.",
            )
        model.tie_weights()
        set_aside(model, self.whole)
        freeze(model, self.frozen)
        if self.lora is not None:
            self.lora.attach(model, dtype)
        return model

    def _load(self, options: dict[str, Any]) -> tuple[PreTrainedModel, list[str]]:
        """With the names of the tensors that its files lack."""
        assert self.pretrained is not None
        untied = {_TIES: False} if getattr(self.config, _TIES, None) is False else {}
        loader, is_packed = auto_class(self.config), packed.is_packed(self.config)
        try:
            if is_packed:
                config = type(self.config).from_pretrained(self.pretrained, revision=self.revision, **untied)
                options = options | packed.unpacked(config, self.pretrained, self.revision)
                loader, untied = type(self.skeleton), {}
            with naming_damage(self.pretrained):
                model, report = loader.from_pretrained(
                    None if is_packed else self.pretrained,
                    revision=self.revision,
                    output_loading_info=True,
                    # Or transformers fetches kernels from the Hub and runs them, at a first launch but not in a resume,
                    # and resets the forward of each norm whenever the model goes from training to validation or back.
                    use_kernels=False,
                    **options | untied,
                )
        except (OSError, ValueError, ImportError) as error:
            raise unloadable(self.pretrained, error) from None
        set_aside(model, self.whole)
        return model, sorted(model.state_dict().keys() & report["missing_keys"])

    def _options(self, dtype: torch.dtype, attention: str | None) -> dict[str, Any]:
        trusted = self.trust_remote_code and self.config.model_type != ALIBI
        # Some versions of transformers would choose sdpa, which leaves a cap out.
        attention = attention or ("eager" if caps_attention(self.config) else None)
        return {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": trusted}


def separable_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Those that share no parameter with the rest, so that their weights are needed only while they run."""
    kinds = model._no_split_modules or ()
    blocks = blocks_of(model) or [each for each in text_tower(model).modules() if type(each).__name__ in kinds]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    inner = {each for block in blocks for each in block.modules() if each is not block}

    def is_separable(block: nn.Module) -> bool:
        own = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return block not in inner and all(uses[parameter] == count for parameter, count in own.items())

    return list(filter(is_separable, blocks))


def _move_to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
    """It stays the same object, which another layer may be given too."""
    if not parameter.is_meta:
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))


def _in_the_base(name: str) -> str:
    """peft puts an adapted layer inside one of its own."""
    return name.replace(".base_layer", "")


def initial_weight(name: str, shape: tuple[int, ...], std: float, seed: int) -> Tensor:
    """Each tensor has a generator of its own, so a model starts the same whether it is built whole or sharded."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    return torch.empty(shape).normal_(std=std, generator=torch.Generator().manual_seed(seed_for(seed, name)))


def _incomplete(source: str, missing: list[str], head: str) -> InputError:
    otherwise = "To train a new model from the tensors that it has, give it to --warmstart-from."
    if missing == [head]:
        return InputError(
            f"{source} lacks its head, {head}, which would be random: its config does not tie that to the embeddings.",
            f'If they are one matrix, set "{_TIES}": true in its config.json. {otherwise}',
        )
    return InputError(
        f"{source} lacks {counted(len(missing), 'tensor')} of its model, such as {missing[0]}, which would be random.",
        f"Check that it is a whole causal language model, and that its config.json belongs to its weights. {otherwise}",
    )
