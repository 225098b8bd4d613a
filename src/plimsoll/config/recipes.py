"""The config files that ship in the package, and are given by name."""

from pathlib import Path

from plimsoll.errors import InputError

RUNS = Path(__file__).parent.parent / "recipes"
MIXES = RUNS / "mixes"
PLANS = RUNS / "plans"


def recipes_in(*folders: Path) -> dict[str, Path]:
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.*"))}


def file_or_recipe(given: str | Path, *folders: Path) -> Path:
    """A file has an extension, which tells its format, so a bare word can only be a recipe."""
    path = Path(given).expanduser()
    if path.suffix or len(path.parts) > 1:
        return path
    recipes = recipes_in(*folders)
    if path.name not in recipes:
        raise InputError(
            f"There is no recipe called {str(given)!r}.",
            f"Give a .toml, .yaml or .json file, or one of {', '.join(recipes)}, which are in {folders[0]}.",
        )
    return recipes[path.name]
