"""A rank as the launcher starts it. Its settings are in the launch's notes."""

from plimsoll.config.settings import parse_settings
from plimsoll.training.notes import notes_of_this_launch
from plimsoll.training.worker import work

if __name__ == "__main__":
    notes = notes_of_this_launch()
    raise SystemExit(work(parse_settings(notes.get("settings")), notes))
