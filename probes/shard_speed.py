"""Building a mix beside the tokenizer's own batch encoding, on the same cores, for a corpus and for ten times it.

    python probes/shard_speed.py --data FILE [--megabytes 5] [--sentences 16] [--tokenizer ID]

The corpus is made of FILE's sentences, drawn at random into documents. Times leave out Python's
imports. The build's includes loading the tokenizer, reading, deduplicating, writing and hashing; the tokenizer's own
has its texts in memory. Memory is the peak of the proportional set sizes of the build and its workers, summed.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from measuring import print_table
from plimsoll.config.presets import DEFAULT_TOKENIZER
from plimsoll.data.reading.source import Listing, Source

BATCH_ROWS = 1000


def write_corpus(data: str, path: Path, megabytes: float, length: int) -> None:
    texts = (example.plain_text for _, example in Listing.of(Source(data)).examples())
    sentences = [sentence for text in texts for sentence in re.split(r"(?<=[.?!]) ", text)]
    generator = random.Random(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            text = " ".join(generator.choices(sentences, k=generator.randint(2, 2 * length - 2)))
            file.write(json.dumps({"text": text}) + "\n")


def time_build(corpus: Path, tokenizer: str) -> float:
    from plimsoll.corpus.mixing import build_mix
    from plimsoll.corpus.recipe import load_recipe
    from plimsoll.data.encoding.tokenizer import load_tokenizer

    # The first load imports much of transformers.
    load_tokenizer(tokenizer)
    recipe = load_recipe(None, {"tokenizer": tokenizer, "sources": [{"data": corpus}]})
    with tempfile.TemporaryDirectory(dir=corpus.parent) as out:
        start = time.perf_counter()
        build_mix(recipe, Path(out))
        return time.perf_counter() - start


def time_transformers(corpus: Path, name: str) -> float:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    return time_batches(corpus, lambda texts: tokenizer(texts, return_attention_mask=False, verbose=False))


def time_backend(corpus: Path, name: str) -> float:
    """The fastest way there is: no offsets, and the ids never reach Python."""
    from transformers import AutoTokenizer

    return time_batches(corpus, AutoTokenizer.from_pretrained(name).backend_tokenizer.encode_batch_fast)


def time_batches(corpus: Path, encode) -> float:
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    start = time.perf_counter()
    for first in range(0, len(texts), BATCH_ROWS):
        encode(texts[first : first + BATCH_ROWS])
    return time.perf_counter() - start


JOBS = {"build": time_build, "transformers": time_transformers, "backend": time_backend}


def measure(job: str, corpus: Path, tokenizer: str) -> tuple[float, int]:
    """Seconds and peak bytes, of a process of its own."""
    command = [sys.executable, __file__, "--job", job, "--data", corpus, "--tokenizer", tokenizer]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, memory_of(process.pid))
            time.sleep(0.25)
        if process.returncode:
            sys.exit(f"The {job} job failed.")
        return float(process.stdout.read()), peak


def memory_of(pid: int) -> int:
    with suppress(OSError, TypeError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        own = re.search(r"^Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
        return 1024 * int(own[1]) + sum(memory_of(int(child)) for child in children)
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--megabytes", type=float, default=5)
    parser.add_argument("--sentences", type=int, default=16, help="in a document, on average")
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER)
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(JOBS[args.job](Path(args.data), args.tokenizer))
        return
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        write_corpus(args.data, small, args.megabytes, args.sentences)
        write_corpus(args.data, large, 10 * args.megabytes, args.sentences)
        (little_time, little_peak), (seconds, peak) = (measure("build", c, args.tokenizer) for c in (small, large))
        own, fastest = (measure(job, large, args.tokenizer)[0] for job in ("transformers", "backend"))
    rows = [
        ("Speed, beside `tokenizer(texts)`", f"{seconds:.1f} s", f"{own:.1f} s", f"{own / seconds:.0%}"),
        ("Speed, beside `encode_batch_fast`", f"{seconds:.1f} s", f"{fastest:.1f} s", f"{fastest / seconds:.0%}"),
        ("Time, beside a tenth of it", f"{seconds:.1f} s", f"{little_time:.1f} s", f"{seconds / little_time:.1f}x"),
        ("Memory, beside a tenth of it", f"{peak >> 20} MiB", f"{little_peak >> 20} MiB", f"{peak / little_peak:.2f}x"),
    ]
    print_table([f"{10 * args.megabytes:g} MB of text", "Build", "Reference", "Ratio"], rows)


if __name__ == "__main__":
    main()
