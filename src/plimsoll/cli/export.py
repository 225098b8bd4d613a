"""`plimsoll export MODEL --out PATH`."""

from collections.abc import Sequence
from typing import get_args

from plimsoll.cli import arguments
from plimsoll.cli.model_flags import add_model
from plimsoll.cli.parser import Parser
from plimsoll.console import printing_notes
from plimsoll.release.options import GgufType


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    is_gguf = args.out.suffix.lower() == ".gguf"
    if args.gguf_type and not is_gguf:
        parser.error("--gguf-type needs an --out that ends in .gguf")
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    from plimsoll.release.export import export_folder, export_gguf

    with printing_notes():
        if is_gguf:
            export_gguf(args.model, args.out, args.gguf_type or "f16", args.trust_remote_code)
        else:
            export_folder(args.model, args.out, args.merge, args.trust_remote_code)
    return 0


def _parser() -> Parser:
    parser = Parser(prog="plimsoll export", description="Write a model as a transformers folder, or as GGUF.")
    add_model(parser)
    add = parser.add_argument
    add("--out", type=arguments.path, required=True, metavar="PATH", help="A new folder, or a file called NAME.gguf.")
    add("--merge", action="store_true", help="Merge a LoRA adapter into its base. GGUF always does.")
    add("--gguf-type", type=str.lower, choices=get_args(GgufType), help="How matrices are stored. Default: f16.")
    return parser
