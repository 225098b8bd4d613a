"""Tasks for lm-eval that are defined in local files."""

from pathlib import Path

import datasets

from support.runs import read_json, write_jsonl

QUESTIONS = [
    {"question": f"The {thing} is {count}", "choices": ["feet deep.", "xq zzkj!", "feet dope."], "answer": count % 3}
    for thing in ("ship", "dock")
    for count in range(1, 6)
]


def write_task(name, extra="", rows=QUESTIONS, folder="tasks"):
    # Or `datasets` would report each load of a local file to a server of its makers.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    Path(folder).mkdir(exist_ok=True)
    data = write_jsonl(f"{folder}/{name}.jsonl", rows)
    definition = Path(folder, f"{name}.yaml")
    definition.write_text(
        f"task: {name}\n"
        "dataset_path: json\n"
        f"dataset_kwargs: {{data_files: {{test: {data}, train: {data}}}, cache_dir: datasets-cache}}\n"
        "test_split: test\n"
        "fewshot_split: train\n"
        "output_type: multiple_choice\n"
        "doc_to_text: question\n"
        "doc_to_choice: choices\n"
        "doc_to_target: answer\n"
        "metric_list:\n"
        "  - {metric: acc, aggregation: mean, higher_is_better: true}\n"
        "  - {metric: brier_score, aggregation: brier_score, higher_is_better: false}\n" + extra
    )
    return definition


def saved_scores(folder="evals"):
    results = [read_json(path) for path in Path(folder).glob("*/*.json")]
    return {(score["task"], score["metric"]): score["value"] for result in results for score in result["scores"]}
