"""`python build/verify_mix.py ...` is `plimsoll verify ...`."""

import sys

from plimsoll.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["verify", *sys.argv[1:]]))
