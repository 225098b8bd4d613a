"""`python build/audit_contamination.py ...` is `plimsoll audit ...`."""

import sys

from plimsoll.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["audit", *sys.argv[1:]]))
