"""`python eval/generate.py ...` is `plimsoll generate ...`."""

import sys

from plimsoll.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["generate", *sys.argv[1:]]))
