"""`python build/publish_model.py ...` is `plimsoll publish ...`."""

import sys

from plimsoll.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["publish", *sys.argv[1:]]))
