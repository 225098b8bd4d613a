"""The validation loss of `--optim adamw_bf16` against AdamW's in fp32, and against rounding to nearest, on real text.

    python probes/stochastic_rounding.py text.txt

Any further `--name value` pairs are settings of `plimsoll train`.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import plimsoll
from measuring import print_table, read_metrics
from plimsoll.engine import adamw_bf16

RUN = {"preset": "tiny", "seq_len": 128, "batch_size": 4, "max_steps": 500, "val_frac": 0.02, "val_every": 500}
# Half of what is dropped, in place of noise.
TO_NEAREST = mock.patch.object(adamw_bf16, "_fill_with_noise", lambda out, *_: out.fill_(1 << 15))
WAYS = {
    "adamw in fp32": ({"optim": "adamw", "precision": "fp32"}, nullcontext()),
    "adamw_bf16": ({"optim": "adamw_bf16"}, nullcontext()),
    "adamw_bf16, rounded to nearest": ({"optim": "adamw_bf16"}, TO_NEAREST),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    args, rest = parser.parse_known_args()
    settings = RUN | {name.lstrip("-").replace("-", "_"): v for name, v in zip(rest[::2], rest[1::2], strict=True)}

    losses = {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, (way, rounding)) in enumerate(WAYS.items()):
            out = Path(scratch, str(number))
            with rounding:
                plimsoll.train(data=args.text, out=out, cache_dir=Path(scratch, "cache"), **settings | way)
            losses[name] = read_metrics(out)[-1]["val_loss"]
    rows = ([name, f"{loss:.4f}", f"{loss / losses['adamw in fp32'] - 1:+.2%}"] for name, loss in losses.items())
    print_table(["Optimizer", "Last validation loss", "Against fp32"], rows)


if __name__ == "__main__":
    main()
