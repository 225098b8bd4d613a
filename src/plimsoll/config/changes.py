"""The rule for settings on a resume: what is inherited, what may change, and what may not."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plimsoll.config.defaults import model_name, with_defaults
from plimsoll.config.settings import ABOUT, GEOMETRY, LENGTHS, STEP_SIZES, OnResume, Settings, flag
from plimsoll.errors import InputError

_SHAPE = ("model", "preset", "head_rank", *GEOMETRY)
# Ways to say one thing. Giving any of a group replaces all that the checkpoint has of it.
_ALTERNATIVES = (
    LENGTHS,
    STEP_SIZES,
    _SHAPE,
    ("val_data", "val_frac"),
    ("text_field", "prompt_field", "response_field"),
)
_WITHIN_THE_DATA = {"data_config", "data_split", "data_revision"}


@dataclass(frozen=True)
class Change:
    name: str
    old: object
    new: object

    def __str__(self) -> str:
        old, new = ("unset" if value is None else value for value in (self.old, self.new))
        return f"{flag(self.name)}: {old} -> {new}"

    @property
    def refused(self) -> bool:
        if self.name == "model" and self.old and self.new:
            return not _has_moved(str(self.old), str(self.new))
        if self.name == "warmstart_from" and self.old and self.new:
            # A resume does not read it, so it need not be anywhere.
            return model_name(str(self.old)) != model_name(str(self.new))
        return ABOUT[self.name].on_resume is OnResume.FIXED


def _has_moved(old: str, new: str) -> bool:
    """The weights come from the checkpoint, so a model's folder may move with the machine, but not become another."""
    if not Path(new).is_dir():
        return False
    return Path(old).samefile(new) if Path(old).is_dir() else model_name(old) == model_name(new)


def storable(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(
        mode="json", include={name for name, about in ABOUT.items() if about.on_resume is not OnResume.START}
    )


def resumed_settings(given: Settings, stored: Mapping[str, Any], world_size: int) -> tuple[Settings, list[Change]]:
    """The settings that a resume runs with, and how they differ from the checkpoint's."""
    values = given.given()
    replaced = {name for group in _ALTERNATIVES if values.keys() & group for name in group}
    if stored.get("warmstart_from"):
        # The shape may have come from the earlier model, which a resume does not need.
        replaced -= set(_SHAPE)
    if "model" in values and stored.get("tokenizer") == stored.get("model"):
        replaced.add("tokenizer")
    if "push_every_steps" in values and stored.get("save_every_steps") == stored.get("push_every_steps"):
        replaced.add("save_every_steps")
    if values.get("data", stored["data"]) != stored["data"]:
        replaced |= _WITHIN_THE_DATA
    inherited = {
        name: stored[name]
        for name, about in ABOUT.items()
        if about.on_resume in (OnResume.FIXED, OnResume.ADJUSTABLE)
        and name not in replaced
        and stored.get(name) is not None
    }
    settings = with_defaults(Settings.model_validate(inherited | values), world_size)
    changes = [
        Change(name, stored[name], new) for name, new in storable(settings).items() if stored.get(name, new) != new
    ]
    refused = [change for change in changes if change.refused]
    if refused:
        raise another_run("These settings differ from the checkpoint's:\n" + "\n".join(f"  {c}" for c in refused))
    return settings, changes


def another_run(difference: str) -> InputError:
    return InputError(
        f"{difference}\nThat would be another run, so this one cannot be resumed.",
        "Undo the change to continue the run. A new run needs its own --out and --hub-repo, or --resume never.",
    )
