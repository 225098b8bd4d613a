"""`python build/build_mix.py ...` is `plimsoll mix ...`."""

import sys

from plimsoll.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["mix", *sys.argv[1:]]))
