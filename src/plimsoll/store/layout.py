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

# The Hub advises fewer than 100 files in a commit, and each writer needs two: for weights, and for the optimizer.
MOST_WRITERS = 32
_FULL_FILES = 48
_SMALLEST_FILE_BYTES = 64 << 20


def full_file_bytes(checkpoint_bytes: int, writers: int) -> int:
    """A file of tensors is closed once it has this much. Until then its writer holds it in host memory."""
    return max(_SMALLEST_FILE_BYTES, checkpoint_bytes // (_FULL_FILES - _FULL_FILES % min(writers, MOST_WRITERS)))


def slice_key(tensor: str, start: int) -> str:
    """What a slice is called in its file."""
    return f"{tensor}@{start}"
