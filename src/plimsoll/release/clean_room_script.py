"""The clean room's process: download a published model, hash it, load it and run it, as any user of transformers would.

It is run as a script, and imports nothing of Plimsoll, so a model that only Plimsoll can load does not pass.
"""

import copy
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download


def examine(repo: str, revision: str, release: dict[str, Any], trust_remote_code: bool) -> dict[str, Any]:
    for name, entry in release["files"].items():
        with Path(hf_hub_download(repo, name, revision=revision)).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != entry["sha256"]:
                return {"problem": f"{name} does not match its SHA-256"}
    # Only now, so that a damaged file is found at once, and none is ever run.
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # By the repo's name, so that a stray file which changes what users get is noticed too.
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    tokenizer = AutoTokenizer.from_pretrained(repo, **options)
    if "adapter_config.json" in release["files"]:
        model = _adapted_in_fp32(repo, revision, trust_remote_code)
    else:
        # Its files are in fp32, so it stays mapped from them, and may be larger than the memory.
        model = AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32, **options)
    positions = release["positions"]
    with torch.no_grad():
        logits = model(torch.tensor([[position["token"] for position in positions]])).logits[0]
    return {
        "tokens": tokenizer(release["text"]).input_ids[: len(positions)],
        "logits": [row[position["candidates"]].tolist() for row, position in zip(logits, positions, strict=True)],
    }


def _adapted_in_fp32(repo: str, revision: str, trust_remote_code: bool) -> Any:
    """The base stays mapped in its own precision, and each block is widened only while it is used."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    # As a plain `revision`, transformers would look for it in the base's repo too.
    options: dict[str, Any] = {"adapter_kwargs": {"revision": revision}, "trust_remote_code": trust_remote_code}
    model = AutoModelForCausalLM.from_pretrained(repo, dtype="auto", **options)
    # What was rounded to the base's precision is taken anew: the adapter, and constants such as Gemma's scale.
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.float() if ".lora_" in name else parameter.data
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(repo, "cpu", revision=revision))
    with no_init_weights():
        empty = AutoModelForCausalLM.from_config(
            copy.deepcopy(model.config), dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        buffer.data = buffer.data if name in stored else empty.get_buffer(name.replace(".base_layer", ""))
    for module in model.modules():
        is_block = type(module).__name__ in (model._no_split_modules or ())
        _widen_while_it_runs(module, list(module.parameters(recurse=is_block)))
    return model


def _widen_while_it_runs(module: Any, parameters: list[Any]) -> None:
    narrow: list[Any] = []

    def widen(*_: object) -> None:
        narrow[:] = [parameter.data for parameter in parameters]
        for parameter in parameters:
            parameter.data = parameter.data.float() if parameter.is_floating_point() else parameter.data

    def restore(*_: object) -> None:
        for parameter in reversed(parameters):
            parameter.data = narrow.pop()

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(restore)


def main(request: str, answer: str) -> None:
    try:
        findings = examine(**json.loads(Path(request).read_bytes()))
    except Exception as error:  # Whatever a user would run into.
        findings = {"error": f"{type(error).__name__}: {error}"}
    Path(answer).write_text(json.dumps(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
