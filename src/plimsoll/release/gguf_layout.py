"""A model as a GGUF file holds it. What llama.cpp would compute differently is refused, not approximated."""

import re
from collections.abc import Callable, Iterator

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel

from plimsoll.checkpoint.piecewise import LazyTensors
from plimsoll.errors import InputError
from plimsoll.model.families import FAMILIES
from plimsoll.model.network import named_state
from plimsoll.release.gguf_architectures import ARCHITECTURES, architecture_of
from plimsoll.release.gguf_edits import TensorEdit
from plimsoll.release.gguf_tower import Metadata, Obstacles, TextTower

_HEAD = "lm_head.weight"
_FIX = "Export a transformers folder. llama.cpp's own convert_hf_to_gguf.py knows more kinds of model."


class GgufLayout:
    """The metadata of a model's text tower, and the names and the forms of its tensors."""

    def __init__(self, model: PreTrainedModel) -> None:
        """Refuses a model that llama.cpp would not follow."""
        _require_known(model)
        self._tower = tower = TextTower(model)
        self.architecture = architecture_of(tower)
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture.name)
        self._known_names = gguf.get_tensor_name_map(kind, len(tower.module.layers))
        self._prefix = next(f"{name}." for name, module in model.named_modules() if module is tower.module)
        state = named_state(model)
        self.shapes = {name: each.shape for name, each in state.items() if name.startswith((self._prefix, _HEAD))}
        """Of the tensors that go into the file, by the model's names."""
        if obstacle := next((what for what, is_there in self._obstacles().items() if is_there), None):
            raise InputError(
                f"This {model.config.model_type} model cannot be written as GGUF: it has {obstacle}.", _FIX
            )
        self._edits = self.architecture.edits(tower)

    @property
    def metadata(self) -> Metadata:
        return {"context_length": self.context_length} | self._tower.metadata | self.architecture.metadata(self._tower)

    @property
    def context_length(self) -> int:
        """As far as it is the same model in llama.cpp.

        That gives most architectures no window, and picks LongRoPE's factors by the context and not by the text.
        """
        tower = self._tower
        window = not self.architecture.has_windows and tower.setting("sliding_window")
        short = tower.rope["rope_type"] == "longrope" and tower.rope["original_max_position_embeddings"]
        return int(min(filter(None, (window, short, tower.config.max_position_embeddings))))

    def stored(self, pieces: LazyTensors) -> Iterator[tuple[str, Tensor, bool]]:
        """Each tensor of the file, and whether it is a matrix of weights. llama.cpp takes the others only in f32."""
        for name, shape in self.shapes.items():
            tensor = pieces[name]()
            tensor = tensor.squeeze(1) if len(shape) == 3 else tensor
            for edit in self._edits_of(name):
                tensor = edit.do(tensor)
            names = self._names_of(name)
            for stored_name, part in zip(names, tensor.chunk(len(names)), strict=True):
                yield stored_name, part, len(shape) == 2
            if names == ["token_embd.weight"] and self.architecture.needs_head and _HEAD not in self.shapes:
                yield "output.weight", tensor, True
        yield from ((name, tensor, False) for name, tensor in self._tower.rotary_tensors.items())

    def restored(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """One of the model's tensors, from those of the file."""
        parts = [read(each) for each in self._names_of(name)]
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        for edit in reversed(self._edits_of(name)):
            tensor = edit.undo(tensor)
        return tensor.reshape(self.shapes[name])

    def _names_of(self, name: str) -> list[str]:
        """Empty if the gguf package has none for it."""
        names = [name.replace(self._prefix, "model.", 1).replace("dt_bias", "dt_proj.bias")]
        for old, news in self.architecture.renames.items():
            names = [each.replace(old, new) for each in names for new in news] if old in names[0] else names
        return list(filter(None, (self._known_names.get_name(each, (".weight", ".bias")) for each in names)))

    def _edits_of(self, name: str) -> list[TensorEdit]:
        return [edit for pattern, edit in self._edits.items() if re.search(pattern, name)]

    def _obstacles(self) -> Obstacles:
        tower, architecture = self._tower, self.architecture
        activation = tower.setting("hidden_activation", "mlp_hidden_act", "hidden_act") or "silu"
        biased = {name.split(".")[-2] for name in self.shapes if name.endswith(".bias")}
        return {
            "no attention": not any(tower.attentions),
            "attention that looks ahead": tower.setting("use_bidirectional_attention") not in (None, False, "vision"),
            f"the activation {activation}": activation not in architecture.activations,
            f"{tower.rope['rope_type']} rotary scaling": tower.rope["rope_type"] not in architecture.ropes,
            **tower.rotary_obstacles,
            **{f"biases in {layer}": layer not in architecture.biases for layer in sorted(biased)},
            **{f"a tensor that llama.cpp does not know, {name}": not self._names_of(name) for name in self.shapes},
            **architecture.obstacles(tower),
        }


def _require_known(model: PreTrainedModel) -> None:
    kind, text = model.config.model_type, model.config.get_text_config().model_type
    if any(".experts." in name for name, _ in model.named_parameters()):
        raise InputError(f"GGUF is written for dense models, and this {kind} model is a mixture of experts.", _FIX)
    if text not in ARCHITECTURES or kind not in (text, *FAMILIES[text].wrappers):
        known = ", ".join(ARCHITECTURES)
        raise InputError(f"GGUF is written for the model types {known}, and this is {kind}.", _FIX)
    if not type(model).__module__.startswith("transformers.models."):
        fix = f"Drop --trust-remote-code if transformers' own {kind} is the same model, or export a folder."
        raise InputError("The model runs its own code, which llama.cpp cannot follow.", fix)
