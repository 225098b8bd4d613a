"""`python eval/run_benchmarks.py ...` is `plimsoll eval ...`."""

import sys

from plimsoll.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["eval", *sys.argv[1:]]))
