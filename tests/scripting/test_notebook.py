"""The notebook as it is, in a real kernel. The Hub is the one on loopback, and has a tiny stand-in for the model."""

import os
import re
import signal
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from support.models import save_model
from support.processes import ROOT, for_tests
from support.runs import column, metrics

# The callback holds the run at a step until the test has pressed Jupyter's stop button.
TO_INTERRUPT = """
import os, signal
def hold(metrics):
    if metrics["step"] == 2:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        before = signal.set_wakeup_fd(writer)
        print("Holding.", flush=True)
        os.read(reader, 1)
        signal.set_wakeup_fd(before)
result = plimsoll.train(model=MODEL, data=rows, max_steps=4, callbacks=[hold], {})
print("Ended at", result.step)
"""


class Reader(NotebookClient):
    def process_message(self, msg, cell, cell_index):
        if "Holding." in msg["content"].get("text", ""):
            os.killpg(self.km.provisioner.pgid, signal.SIGINT)
        return super().process_message(msg, cell, cell_index)


def printed(cell):
    return "".join(each.text for each in cell.outputs if each.output_type == "stream")


def shown(cell):
    return [each.data["text/html"] for each in cell.outputs if each.output_type == "display_data"]


def test_it_runs_from_a_file_to_a_chat_and_an_interrupt_saves(hub, warm_ranks, tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / "finetune.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    repo = hub.create("HuggingFaceTB/SmolLM2-135M-Instruct", private=False)
    for path in save_model(Path("stand-in")).iterdir():
        repo.write(path.name, path.read_bytes(), large=path.suffix == ".safetensors")
    own = len(notebook.cells)
    launches = ["out='one'", "out='one'", "out='two', nproc=2", "out='two'"]
    notebook.cells += [nbformat.v4.new_code_cell(TO_INTERRUPT.format(each)) for each in launches]
    homes = dict.fromkeys(("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"), str(tmp_path / "jupyter"))
    Reader(notebook, timeout=600).execute(env=for_tests(os.environ) | homes)

    training, chat = (next(c for c in notebook.cells if word in c.source) for word in ("plimsoll.train(", "say("))
    total = len(metrics("runs/mine"))
    assert f"Step {total} of {total}, with" in printed(training) and "[###" not in printed(training)
    bar, chart = shown(training)
    assert re.match(rf'<progress value="{total}" max="{total}".*loss \d', bar) and "<svg" in chart
    checks = sum("val_loss" in row for row in metrics("runs/mine"))
    assert len(re.findall(r"<use [^>]*fill: #ffffff", chart)) == 1 + checks, "a circle for the baseline too"
    assert printed(chat).count("Model: ") == 2 and Path("runs/mine/final/model.safetensors").exists()

    for out, first, second in zip(("one", "two"), notebook.cells[own::2], notebook.cells[own + 1 :: 2], strict=True):
        step = int(re.search(r"Stopped +at step ([23]), on SIGINT", printed(first))[1])
        bar, chart = shown(first)
        assert f"Ended at {step}" in printed(first) and f'value="{step}" max="4"' in bar and "<svg" in chart
        assert f"resuming at step {step}" in printed(second) and "Ended at 4" in printed(second)
        assert column(metrics(out), "batch_sha") == column(metrics("one"), "batch_sha")
    assert "2 ranks on cpu" in printed(notebook.cells[-2])
