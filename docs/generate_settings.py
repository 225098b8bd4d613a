"""Writes settings.md from the schema: `python docs/generate_settings.py`."""

from pathlib import Path

from plimsoll.cli.flags import is_switch, metavar
from plimsoll.config.parsing import ALIASES
from plimsoll.config.settings import FLAGS, Settings, flag

_INTRODUCTION = """\
# Settings

<!-- Made by docs/generate_settings.py. Edit the schema, not this page. -->

Flags take `-` or `_`, and override `--config FILE` (TOML, YAML or JSON, flat, with the same names). Each switch has a
`--no-` form. Counts may be written `1e9` or `2.5B`, sizes `2GiB`, and times `90s`, `20m` or `11.5h`.

The defaults below are those of a new model; [training.md](training.md#defaults) has those that depend on the job.
[checkpoints.md](checkpoints.md#settings-on-a-resume) explains the last column. A *launch* is one execution of the
command; a run may take several.
"""


def _row(name: str) -> str:
    about, default = FLAGS[name], Settings.model_fields[name].default
    usage = flag(name) if is_switch(name) else f"{flag(name)} {metavar(name)}".replace("|", "\\|")
    aliases = "".join(
        f" Also `{flag(alias)}`." if value is None else f" `{flag(alias)}` means `{value}`."
        for alias, (target, value) in ALIASES["train"].items()
        if target == name
    )
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    shown = "" if default is None or default is False else shown
    return f"| `{usage}` | {shown} | {about.help}{aliases} | {about.on_resume.value} |"


def render() -> str:
    lines = [_INTRODUCTION]
    for group in dict.fromkeys(about.group for about in FLAGS.values()):
        lines += [f"## {group}\n", "| Flag | Default | Meaning | On a resume |", "|---|---|---|---|"]
        lines += [*(_row(name) for name, about in FLAGS.items() if about.group == group), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(render())
