"""Every name in a run's folder. Its Hub repo has the same layout."""

import re

POINTER = "latest.json"
CHECKPOINTS = "checkpoints"
CHECKPOINT_PATH = re.compile(rf"{CHECKPOINTS}/step-\d{{8,}}(-\d+)?")
METRICS = "metrics.jsonl"
SEGMENTS = "metrics"
SEGMENT_PATH = re.compile(rf"{SEGMENTS}/\d{{12}}-[0-9a-f]{{16}}\.jsonl")
EVENTS = "events.jsonl"
PROBE = "probe.json"
REPORT = "report.html"
FINAL = "final"
SUMMARY = "run_summary.json"
"""In `final/`."""
OWNER = ".owner"
NOT_THE_DEMO = ".not-the-demo"
"""Empty. It is there from a launch's first moment, long before its `start` line."""
ADAPTERS = ".adapters"
"""A line for each run that trains an adapter on this one's `final/`."""

# In each checkpoint.
MANIFEST = "manifest.json"
SETTINGS = "settings.json"
CURSOR = "cursor.json"
SCALER = "scaler.json"
PROGRESS = "progress.json"
MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TRIAL = "trial.json"
PROCESSOR_CONFIGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)

# A file is what a streaming save holds in host memory. The Hub advises fewer than 100 in a commit.
FILES_PER_CHECKPOINT = 48
