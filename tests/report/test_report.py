import json
import math
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from plimsoll.cli.main import main
from plimsoll.report.charts import summarise
from support.faults import injected
from support.processes import ROOT
from support.runs import ragged_file, train, write_jsonl

pytestmark = pytest.mark.reports

ATTACK = '</title><script>alert("$x^2$")</script>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.cells, self.source = [], [], [], Path(path).read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.cells += [data.strip()] * bool(data.strip())

    def summary(self):
        start = self.cells.index("Steps")
        return dict(zip(self.cells[start : start + 10], self.cells[start + 10 : start + 20], strict=True))

    def has(self, mark):
        return ("id", mark) in self.attributes


def made_up_run(folder, steps, **settings):
    Path(folder).mkdir()
    row = {"grad_norm": 1.0, "lr": 1e-3, "tokens": 100, "seconds": 0.5, "peak_bytes": 2**30}
    write_jsonl(f"{folder}/metrics.jsonl", (row | {"step": n, "loss": 3 + math.sin(n)} for n in range(1, steps + 1)))
    saves = ({"event": "checkpoint", "step": n} for n in range(1, steps + 1, 5))
    write_jsonl(f"{folder}/events.jsonl", [{"event": "start", "step": 0, "settings": settings}, *saves])


def test_every_start_leaves_a_page_with_its_resumes_checkpoints_and_retries():
    settings = {"data": ragged_file(), "save_every_steps": 2, "val_frac": 0.2}
    train("run", stop_after_steps=3, **settings)
    assert Page("run/report.html").summary()["Steps"] == "3 of 6"
    assert not Page("run/report.html").has("start-marks")
    with injected("forward", 5):
        rows = train("run", **settings)
    page = Page("run/report.html")
    expected = {"Steps": "6", "Loss": f"{rows[-1]['loss']:.4f}", "OOM retries": "1", "Resumes": "1", "Checkpoints": "4"}
    assert page.summary().items() >= expected.items()
    assert all(map(page.has, ["start-marks", "checkpoint-marks", "oom-marks", "limit-line", "estimate-line"]))
    assert (page.tags.count("svg"), "No findings." in page.cells, "ragged.jsonl" in page.cells) == (6, True, True)
    assert "ddp" in page.cells, "the engine that `auto` took"


def test_the_page_needs_nothing_else_and_users_text_stays_text():
    folder = "<b>run & co"
    made_up_run(folder, 3, data=ATTACK)
    made_up_run("other", 1, data="plain")
    assert main(["report", folder, "other", "--out", "both.html"]) == 0
    page = Page("both.html")
    assert ATTACK in page.cells and folder in page.cells
    assert not {"script", "b", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert not re.search(r"https?:|url\((?!#)", page.source)
    assert page.cells.index("Where they differ") < page.cells.index("plain")


def test_a_long_run_makes_a_small_page():
    made_up_run("run", 100_000)
    assert main(["report", "run"]) == 0
    assert Page("run/report.html").summary()["Tokens"] == "10,000,000"
    assert Path("run/report.html").stat().st_size < 500_000


def test_thinning_keeps_a_spike_and_the_mean():
    rows = ({"step": n, "loss": 50.0 if n == 12_345 else 2.0} for n in range(1, 20_001))
    buckets = summarise(rows).series["loss"].buckets
    (spike,) = [each for each in buckets if each.high == 50]
    assert len(buckets) <= 600 and abs(spike.step - 12_345) < 64
    assert sum(each.mean * each.count for each in buckets) == pytest.approx(2 * 20_000 + 48)


def test_a_run_with_no_events_and_a_torn_last_line():
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1" / "run", "run")
    Path("run/events.jsonl").unlink()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": null, "grad_norm": "x"}\n{"step": 4, "lo')
    assert main(["report", "run"]) == 0
    page = Page("run/report.html")
    assert (page.summary()["Steps"], page.has("checkpoint-marks"), "rows.jsonl" in page.cells) == ("3", True, True)


def test_from_a_hub_repo(hub, capsys):
    for stop in (3, None):
        train("run", data=ragged_file(), hub_repo="owner/run", stop_after_steps=stop)
    local = Page("run/report.html").summary()
    shutil.rmtree("run")
    assert main(["report", "owner/run"]) == 0
    assert Page("report.html").summary() == local
    assert Page("report.html").has("limit-line")
    capsys.readouterr()
    assert main(["doctor", "owner/run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["diagnosis"] == []


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["report", "absent"], "neither a folder nor"),
        (["report", "."], "no metrics to draw"),
        (["report", "run", "--out", "run/metrics.jsonl/page.html"], "Cannot write"),
        (["report", "run", "--out", "run/metrics.jsonl"], "not a page to replace"),
        (["doctor", "."], "holds no run"),
    ],
)
def test_a_mistake_is_named(argv, message, capsys):
    made_up_run("run", 1)
    assert main(argv) == 2
    assert message in capsys.readouterr().err


def test_a_page_that_plimsoll_did_not_write_is_kept(capsys):
    made_up_run("a", 3)
    made_up_run("b", 3)
    Path("report.html").write_text("mine")
    assert main(["report", "a", "b"]) == 2
    assert Path("report.html").read_text() == "mine"
    Path("report.html").unlink()
    Path("report.html").symlink_to("a/both.html")
    assert main(["report", "a", "b"]) == main(["report", "b", "a"]) == 0
    assert sorted(path.name for path in Path().iterdir()) == ["a", "b", "report.html"]
    edited = Path("a/both.html").read_text().replace("2 runs", "My runs")
    Path("a/report.html").write_text(edited)
    assert main(["report", "a"]) == 0
    Path("run").mkdir()
    train("run", data=ragged_file(), stop_after_steps=1)
    Path("run/report.html").write_text("mine")
    train("run", data=ragged_file())
    assert [path.read_text() for path in sorted(Path().glob("*/replaced-*/*"))] == [edited, "mine"]


def test_a_run_on_preferences_has_its_own_charts_also_beside_another():
    made_up_run("plain", 3), made_up_run("kto", 3, objective="kto", beta=0.1)
    row = {"loss": 0.5, "reward_accuracy": 0.6, "reward_margin": None, "reward_chosen": None, "reward_rejected": -2.0}
    row |= {"logp_chosen": None, "logp_rejected": -90.0, "val_reward_accuracy": 0.625}
    write_jsonl("kto/metrics.jsonl", (row | {"step": n} for n in (1, 2, 3)))
    assert main(["report", "plain", "kto", "--out", "both.html"]) == 0
    page = Page("both.html")
    assert page.tags.count("svg") == 8, "all but the margin, which no step has"
    assert {"Held-out accuracy", "62.5%", "kto", "lm", "-90"} <= {*page.cells}
    assert "on different scales" in page.source
