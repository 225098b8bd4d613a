"""The session planner: `python kernels/plan_sessions.py [flags of plimsoll kaggle plan]`."""

import sys

from plimsoll.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["kaggle", "plan", *sys.argv[1:]]))
