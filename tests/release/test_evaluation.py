import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from plimsoll.release.evaluation import runner
from plimsoll.release.evaluation.results import EvalResult
from support.hub import READ_ONLY_TOKEN, refuse
from support.models import save_model
from support.runs import metrics, train, write_jsonl
from support.tasks import QUESTIONS, saved_scores, write_task

lm_eval = pytest.importorskip("lm_eval")

REPO = "owner/results"
# It passes the smoke test, and fails on a later example.
FAILS_LATE = [*QUESTIONS, QUESTIONS[0] | {"choices": None}]


def on_hub(hub):
    return sorted(Path(path).name.rpartition("-")[0] for path in hub.repo(REPO).tree() if path.startswith("evals/"))


def ran(printed):
    return [line.split()[1].rstrip(".") for line in printed.out.splitlines() if line.startswith("Running ")]


def test_the_figures_are_those_of_lm_evals_own_entry_point(cli, trained):
    task = write_task("depth")
    printed = cli("eval", trained, "--tasks", task, "--num-fewshot", 1)
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    expected = lm_eval.simple_evaluate(
        "hf", {"pretrained": str(trained / "final")}, [str(task)], num_fewshot=1, device="cpu", task_manager=manager
    )["results"]["depth"]
    figures = {("depth", metric): expected[f"{metric},none"] for metric in ("acc", "brier_score")}
    assert saved_scores() == pytest.approx(figures, abs=1e-5)
    assert f"{expected['acc,none']:.4f} ± {expected['acc_stderr,none']:.4f} | 10 " in printed.out
    assert "1-shot" in printed.out


def test_a_second_start_runs_only_what_is_missing_or_has_changed(cli, trained):
    for name in ("one", "two"):
        write_task(name)
    words = ("--tasks", "one,two", "--include-path", "tasks")
    assert ran(cli("eval", trained, *words)) == ["one", "two"]
    again = cli("eval", trained, *words)
    assert (ran(again), again.out.count("| acc ")) == ([], 2)
    write_jsonl("tasks/two.jsonl", QUESTIONS[:4])
    assert ran(cli("eval", trained, *words)) == ["two"]
    next(Path("evals").glob("*/one-*")).write_text('{"format": 1, "cond')
    assert ran(cli("eval", trained, *words)) == ["one"]
    one = ("--tasks", "tasks/one.yaml")
    assert ran(cli("eval", trained, *one)) == []
    assert ran(cli("eval", trained, *one, "--limit", 3)) == ["one"]
    assert ran(cli("eval", trained / "checkpoints" / "step-00000030", *one)) == ["one"]


def test_all_are_tried_first_and_a_failure_loses_no_other(cli, hub, trained):
    tasks = [write_task("first"), write_task("late", rows=FAILS_LATE), write_task("broken"), write_task("last")]
    Path("tasks/broken.jsonl").unlink()
    printed = cli("eval", trained, "--tasks", *tasks, "absent.yaml", "--hub-repo", REPO, status=2)
    assert ran(printed) == ["first", "late", "last"]
    assert printed.err.index("broken has failed") < printed.err.index("late has failed")
    assert all(printed.err.count(f"{name} has failed: ") == 1 for name in ("late", "broken", "absent.yaml"))
    assert on_hub(hub) == ["first", "last"]
    assert hub.repo(REPO).messages.count("Add evaluation results") == 2
    assert hub.repo(REPO).private

    shutil.rmtree("evals")
    tasks = [write_task(name) for name in ("first", "late", "last")]
    assert ran(cli("eval", trained, "--tasks", *tasks, "--hub-repo", REPO)) == ["late"]
    assert len(saved_scores()) == 6


def test_an_outage_loses_no_result_and_a_useless_token_wastes_no_time(cli, hub, trained, texts, monkeypatch):
    words = ("eval", trained, "--data", texts, "--tasks", write_task("depth"), "--hub-repo", REPO)
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", READ_ONLY_TOKEN)
        assert ran(cli(*words, status=4)) == []
    monkeypatch.setattr(runner, "_PATIENCE_SECONDS", 0.05)
    hub.fail("commit", refuse(503), times=None)
    assert ran(cli(*words, status=4)) == ["texts.jsonl", "depth"]
    hub.heal()
    assert ran(cli(*words)) == []
    assert on_hub(hub) == ["depth", "texts-jsonl"]


def test_perplexity_is_the_trainers_own_validation_figure(cli, trained, texts):
    cli("eval", trained, "--data", texts)
    last = metrics(trained)[-1]
    expected = {("texts.jsonl", name): last[f"val_{name}"] for name in ("loss", "perplexity", "bits_per_byte")}
    assert saved_scores() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "bloom"])
def test_the_perplexity_of_replies_is_that_of_transformers(cli, family):
    rows = [("Deep? ", "Nine feet."), ("And the dock? ", "No."), ("Wide? ", "As wide as a ship.")]
    Path("asked.csv").write_text("q,a\n" + "".join(f'"{ask}","{reply}"\n' for ask, reply in [*rows, ("left", "out")]))
    fields = ("--prompt-field", "q", "--response-field", "a")
    cli("eval", save_model("model", family), "--data", "asked.csv", *fields, "--limit", 3)
    model, total, targets = AutoModelForCausalLM.from_pretrained("model"), 0, 0
    for ask, reply in rows:
        ids = torch.tensor([[*(ask + reply).encode(), 256]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(ask), -100)
        total, targets = total + model(ids, labels=labels).loss.item() * (len(reply) + 1), targets + len(reply) + 1
    assert saved_scores()["asked.csv", "perplexity"] == pytest.approx(math.exp(total / targets), rel=1e-4)


def test_an_oom_halves_the_batch_and_changes_no_figure(cli, trained, texts):
    words = ("eval", trained, "--data", texts, "--tasks", write_task("depth"), "--batch-size", 8)
    cli(*words, "--out", "roomy")
    most_rows = 2

    def allocate(module, inputs):
        # A window of 64 tokens has a row for each of its documents.
        if isinstance(module, torch.nn.Embedding) and min(len(inputs[0]), inputs[0].numel() / 64) > most_rows:
            torch.empty(2**60, dtype=torch.uint8)

    with torch.nn.modules.module.register_module_forward_pre_hook(allocate):
        assert "out of memory with a batch of 4" in cli(*words).err
        most_rows = 0
        assert "Even one example" in cli(*words, "--out", "hopeless", status=3).err
    assert saved_scores() == pytest.approx(saved_scores("roomy"), rel=1e-4)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--data", "absent.jsonl"], "absent.jsonl has failed"),
        (["--tasks", "bad.yaml"], "line 2 of bad.yaml"),
        (["--tasks", "empty.yaml"], "does not define a task"),
        (["--include-path", "nowhere"], "is not a folder"),
        (["--chat"], "no chat template"),
        (["--out", "bad.yaml/evals"], "Cannot save a result"),
        (["--hub-repo", "results"], "expected OWNER/NAME"),
        (["--data", "a.jsonl", "--prompt-field", "question"], "neither a text nor a pair"),
        (["--limit", "0"], "greater than 0"),
    ],
)
def test_bad_input(cli, trained, words, said):
    Path("bad.yaml").write_text("task: bad\n\tdataset_path: json\n")
    Path("empty.yaml").touch()
    assert said in cli("eval", trained, *words, status=2).err


def test_a_result_of_format_1_is_read_and_keeps_its_name():
    (path,) = (Path(__file__).parents[1] / "fixtures" / "release-1" / "evals").iterdir()
    result = EvalResult.read(path)
    assert result.conditions.file == path.name
    assert next(result.rows())[:2] == ("depths", "acc")


def test_data_of_the_runs_kind_is_packed_as_the_run_packed_it(cli, texts):
    rows = train("run", data=texts, val_data=texts, pack=False, max_steps=1)
    cli("eval", "run", "--data", texts)
    assert saved_scores()["texts.jsonl", "loss"] == pytest.approx(rows[-1]["val_loss"], rel=1e-5)


def test_a_task_that_runs_the_models_code_is_refused_with_the_way_round(cli, trained):
    task = write_task("coding", "unsafe_code: true\n")
    assert "run `lm-eval` itself" in cli("eval", trained, "--tasks", task, status=2).err


def test_results_that_come_too_fast_for_the_hub_are_pushed_together(cli, hub, trained, monkeypatch):
    monkeypatch.setattr("plimsoll.hub.pace._BURST_COMMITS", 1)
    for name in "abcd":
        Path(f"{name}.txt").write_text(f"The {name} ship is deep.")
    with hub.limiting_commits():
        cli("eval", trained, "--data", "a.txt", "b.txt", "c.txt", "d.txt", "--hub-repo", "owner/results")
    assert hub.count("commit") == 2
    assert sum(path.startswith("evals/") for path in hub.repo("owner/results").tree()) == 4


def test_a_failure_is_printed_once(cli, trained):
    Path("old.txt").write_bytes("Kůň běží přes řeku".encode("cp1250"))
    assert cli("eval", trained, "--data", "old.txt", status=2).err.count("has failed") == 1
