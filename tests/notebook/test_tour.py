"""examples/tour.ipynb, and an interrupt, in a real Jupyter kernel."""

import base64
import re

import pytest
from support.jobs import TINY

from megac.commands.pretrain import script_of

nbformat = pytest.importorskip("nbformat", reason="running a notebook needs the [test] extra")
JOBS = ("gpt", "glm", "mamba", "experts", "own-model")


def is_picture(data):
    return base64.b64decode(data["image/png"]).startswith(b"\x89PNG")


def test_the_tour_runs_and_each_job_learns_and_shows_a_progress_bar_and_a_plot(run):
    notebook = nbformat.read(script_of("gpt").with_name("tour.ipynb"), 4)
    nbformat.validate(notebook)
    cells = {cell.id: run(cell.source) for cell in notebook.cells if cell.cell_type == "code"}
    assert float(re.findall(r"loss ([\d.]+)", cells["by-hand"][0])[-1]) < 4
    for job in JOBS:
        bar, plot, result = cells[job][1].values()
        assert bar["text/html"].startswith('<progress value="100" max="100"') and "lm loss" in bar["text/plain"]
        assert is_picture(plot)
        first, last = map(float, re.findall(r"([\d.]+) at iteration", result["text/plain"]))
        assert last < first - 2
    assert is_picture(cells["plot"][1]["result"]) and is_picture(cells["expert-load"][1]["result"])


def test_an_interrupt_ends_the_job_and_frees_its_memory_and_the_next_job_is_unaffected(run):
    run(f"""
import gc, megac
from megac.examples import pretrain_gpt as gpt

def job(*flags):
    functions = gpt.train_valid_test_datasets_provider, gpt.model_provider, gpt.forward_step
    return megac.training.pretrain(*functions, argv=[*{TINY}, *flags]).history

def report():
    gc.collect()
    print(megac.memory_stats()["allocated"], megac.is_grad_enabled(), [record["lm loss"] for record in job()])
""")
    before = run("report()")[0].splitlines()[-1]
    printed, shown = run("job('--train-iters=1000000', '--log-interval=1000000')", interrupt_at="memory (MB)")
    bar, plot = shown.values()
    assert "after training is done" not in printed and "/1000000" in bar["text/plain"] and is_picture(plot)
    assert run("report()")[0].splitlines()[-1] == before
