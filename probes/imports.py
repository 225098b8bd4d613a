"""Count the configs under some folders that `plimsoll import` converts, and why the others do not.

    python probes/imports.py axolotl/examples LLaMA-Factory/examples

Only files that name a model and data count: the rest are for launchers, inference or merging.
"""

import re
import sys
from collections import Counter
from pathlib import Path

from plimsoll.errors import InputError
from plimsoll.migration.convert import UnconvertibleError, convert

_SIGNS = (r"^(base_model|model_name_or_path):", r"^(datasets?|dataset_name|pretraining_dataset):")


def reasons_against(path: Path) -> set[str]:
    try:
        convert(path, {})
    except UnconvertibleError as error:
        return {re.sub(r"\[.*\]", "", key) for key in error.problems}
    except InputError as error:
        return {error.cause.replace(str(path), "it")}
    return set()


def main(folders: list[str]) -> None:
    for folder in folders:
        files = sorted(Path(folder).rglob("*.y*ml"))
        configs = [path for path in files if all(re.search(sign, path.read_text(), re.MULTILINE) for sign in _SIGNS)]
        reasons = [reasons_against(path) for path in configs]
        print(f"{folder}: {reasons.count(set())} of {len(configs)} convert")
        alone = Counter(reason for each in reasons if len(each) == 1 for reason in each)
        for reason, count in Counter(reason for each in reasons for reason in sorted(each)).most_common():
            print(f"{count:>6}  {reason} (the only reason for {alone[reason]})")


if __name__ == "__main__":
    main(sys.argv[1:])
