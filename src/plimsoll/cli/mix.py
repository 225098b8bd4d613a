"""`plimsoll mix RECIPE --out DIR`."""

import logging
from collections.abc import Sequence

from plimsoll.cli import arguments
from plimsoll.cli.arguments import Parser
from plimsoll.cli.progress_bar import showing_progress
from plimsoll.config.recipes import MIXES, recipes_in
from plimsoll.console import printable
from plimsoll.corpus.description import log_overview, outline
from plimsoll.corpus.recipe import in_recipe_terms, load_mix_recipe

log = logging.getLogger(__name__)

_OVERRIDES = {
    "tokenizer": ("ID_OR_DIR", "The tokenizer of the model to be trained. `bytes` is built in."),
    "budget_tokens": ("N", "Tokens to train on, such as 1B, divided by weight. Default: every source whole."),
    "val_frac": ("SHARE", "The share of the rows to hold out in val/."),
    "near_duplicates": ("SIMILARITY", "Also remove rows that are this alike to an earlier one, such as 0.8."),
    "chat_template": ("NAME_OR_FILE", "A Jinja file, a model that has one, chatml, builtin, or none for raw prompts."),
    "template_args": ("JSON", 'Variables for the template, such as {"enable_thinking": false}.'),
    "system": ("TEXT", "A system message for the rows that have none."),
    "train_on": ("replies|last|all", "The targets: every reply, only the last, or the prompts too."),
}


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.out is None and not args.dry_run:
        parser.error("give --out DIR for the mix, or --dry-run")
    recipe = load_mix_recipe(args.recipe, {name: getattr(args, name) for name in _OVERRIDES}, args.encoding)
    if args.dry_run:
        print(printable(outline(recipe)))
        return 0
    # Imported only now, so that a mistake in the recipe is answered at once.
    from plimsoll.corpus.mixing import build_mix

    with showing_progress() as progress, in_recipe_terms():
        manifest = build_mix(recipe, args.out, args.workers, progress)
        log_overview(manifest)
        log.info("To train on it: plimsoll train --data %s", args.out)
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="plimsoll mix",
        description="Build a deduplicated, tokenized corpus. After an interruption, the same command continues.",
    )
    text = f"A file in TOML, YAML or JSON, or one of the package's: {', '.join(recipes_in(MIXES))}."
    parser.add_argument("recipe", type=arguments.mix_recipe, metavar="RECIPE", help=text)
    parser.add_argument("--out", type=arguments.path, metavar="DIR", help="The mix's folder.")
    parser.add_argument("--dry-run", action="store_true", help="Check the recipe and show its quotas, reading no data.")
    arguments.add_encoding(parser, "the sources and benchmarks that name none", default=None)
    arguments.add_workers(parser)
    overrides = parser.add_argument_group("overriding the recipe")
    for name, (metavar, text) in _OVERRIDES.items():
        overrides.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
    return parser
