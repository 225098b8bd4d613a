"""Every name in a run's folder. Its Hub repo has the same layout."""

import re

POINTER = "latest.json"
CHECKPOINTS = "checkpoints"
CHECKPOINT_PATH = re.compile(rf"{CHECKPOINTS}/step-\d{{8,}}(-\d+)?")
MANIFEST = "manifest.json"
"""In each checkpoint."""
METRICS = "metrics.jsonl"
SEGMENTS = "metrics"
SEGMENT_PATH = re.compile(rf"{SEGMENTS}/\d{{12}}-[0-9a-f]{{16}}\.jsonl")
EVENTS = "events.jsonl"
PROBE = "probe.json"
REPORT = "report.html"
FINAL = "final"
SUMMARY = "run_summary.json"
"""In `final/`."""

# A file is what a streaming save holds in host memory. The Hub advises fewer than 100 in a commit.
FILES_PER_CHECKPOINT = 48
