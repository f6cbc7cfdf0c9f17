"""examples/tour.ipynb, and an interrupt, in a real Jupyter kernel."""

import base64
import os
import re

import pytest
from support.jobs import TINY

from megac.commands.pretrain import script_of

nbformat = pytest.importorskip("nbformat", reason="running a notebook needs the [test] extra")
jupyter_client = pytest.importorskip("jupyter_client", reason="a kernel needs the [notebook] extra")
JOBS = ("gpt", "glm", "mamba", "experts", "own-model")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs code in the kernel, and returns the printed text and the final state of each display."""
    folder = tmp_path_factory.mktemp("kernel")
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(folder / "socket"))
    no_simulator = {"MEGAC_CUDA_LIBRARY": str(folder / "none")} if "MEGAC_CUDA_LIBRARY" in os.environ else {}
    manager.start_kernel(cwd=folder, env=os.environ | no_simulator, extra_arguments=["--HistoryManager.enabled=False"])
    client = manager.blocking_client()

    def run(code, interrupt_at=None):
        shown, printed = {}, []

        def note(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                printed.append(content["text"])
                if interrupt_at and interrupt_at in content["text"]:
                    manager.interrupt_kernel()
            elif "data" in content:
                shown[content.get("transient", {}).get("display_id", "result")] = content["data"]

        reply = client.execute_interactive(code, output_hook=note, timeout=180, stop_on_error=False)["content"]
        assert reply.get("ename") == (interrupt_at and "KeyboardInterrupt"), "\n".join(reply.get("traceback", []))
        return "".join(printed), shown

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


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
