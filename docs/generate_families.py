"""Writes the table in models.md from the records of the families: `python docs/generate_families.py`."""

import re
from pathlib import Path

from plimsoll.model.families import FAMILIES, Family
from plimsoll.release.gguf_architectures import ARCHITECTURES

PAGE = Path(__file__).with_name("models.md")
_MARK = "<!-- Made by docs/generate_families.py. Edit the records, not this table. -->"
_HEADER = ("Family", "Model types", "Trains, resumes, exports", "Fused loss", "Padding", "Compiled blocks", "GGUF")
_OTHERS = ("Any other causal LM", "", "yes", "no", "to the longest row", "no", "no")


def _cells(model_type: str, family: Family) -> tuple[str, ...]:
    types = ", ".join(f"`{each}`" for each in (*family.wrappers, model_type))
    padding = "none, but in its mixers" if family.mixer else "none"
    compiled = "no" if not family.compiles else "those without a mixer" if family.mixer else "yes"
    return family.name, types, "yes", "yes", padding, compiled, "yes" if model_type in ARCHITECTURES else "no"


def render() -> str:
    families = sorted((_cells(*each) for each in FAMILIES.items()), key=lambda cells: cells[0].lower())
    table = "".join(f"| {' | '.join(row)} |\n" for row in (_HEADER, ["---"] * len(_HEADER), *families, _OTHERS))
    return re.sub(rf"{re.escape(_MARK)}\n\n(\|.*\n)*", f"{_MARK}\n\n{table}", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(render())
