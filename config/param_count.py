"""Count a model's parameters with no weights, and prove that they lie in a range. The exit status is 1 if not.

    python config/param_count.py --preset ounce100m --min 90M --max 110M
    python config/param_count.py --model config/olmo3-32b.json --min 32B --max 33B

Give the model as to `plimsoll train`: by --model, --preset, --config, or --layers --hidden --heads --kv-heads --ffn.
"""

import math
import sys
from collections import Counter
from collections.abc import Sequence

from plimsoll.cli.arguments import Parser
from plimsoll.cli.flags import parse_flags
from plimsoll.config.resolve import with_defaults
from plimsoll.config.settings import parse_count
from plimsoll.errors import PlimsollError


def main(argv: Sequence[str]) -> int:
    parser = Parser(prog="param_count.py", description=__doc__)
    parser.add_argument("--min", metavar="N", type=parse_count, default=0)
    parser.add_argument("--max", metavar="N", type=parse_count, default=math.inf)
    bounds, flags = parser.parse_known_args(argv)
    settings = with_defaults(parse_flags([*flags, "--dry-run"]), world_size=1)
    # Imported late, so that a mistake in the flags is reported before torch has loaded.
    from plimsoll.preflight.dry_run import outline

    _, blueprint, assumption = outline(settings)
    if assumption:
        print(f"The tokenizer {assumption}.")
    counts: Counter[str] = Counter()
    for name, parameter in blueprint.skeleton.named_parameters():
        counts[".".join("*" if part.isdigit() else part for part in name.split("."))] += parameter.numel()
    for name, count in counts.items():
        print(f"{count:>18,}  {name}")
    is_within = bounds.min <= counts.total() <= bounds.max
    has_range = bounds.min or math.isfinite(bounds.max)
    verdict = f", {'within' if is_within else 'NOT within'} {bounds.min:,} to {bounds.max:,}" if has_range else ""
    print(f"{counts.total():>18,}  parameters{verdict}")
    return 0 if is_within else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except PlimsollError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
