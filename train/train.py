"""The script that torchrun launches: `torchrun --nproc-per-node 2 train/train.py [flags of plimsoll train]`."""

import sys

from plimsoll.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
