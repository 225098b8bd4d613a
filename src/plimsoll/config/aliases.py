"""Other spellings of flags, as users of other trainers know them. They work in config files too."""

from collections.abc import Mapping
from typing import NamedTuple


class Alias(NamedTuple):
    name: str
    value: str | None = None
    """If there is one, the alias takes none: it stands for `name` with this."""


ALIASES = {
    "train": {
        "root": Alias("data"),
        "source": Alias("data"),
        "block": Alias("seq_len"),
        "learning_rate": Alias("lr"),
        "steps": Alias("max_steps"),
        "target_tokens": Alias("tokens"),
        "save_dir": Alias("out"),
        "amp": Alias("precision", "auto"),
        "fp8_only": Alias("precision", "fp8"),
    },
    "generate": {
        "ckpt": Alias("model"),
        "max_new": Alias("max_new_tokens"),
        "amp": Alias("precision", "auto"),
        "fp8_only": Alias("precision", "fp8"),
    },
}
COMMAND_ALIASES = {"infer": "generate"}


def other_names(name: str, aliases: Mapping[str, Alias]) -> list[str]:
    """Those that take a value, as `name` does."""
    return [other for other, alias in aliases.items() if alias == Alias(name)]
