import ast
import json
import re
import subprocess
import sys

import pytest

from megac import checkpoint
from megac.commands.pretrain import script_of


def run_the_demo(folder, *flags):
    """Returns the logged losses, and the functions that the model wrote."""
    script = script_of("gpt").with_name("demo.py")
    command = [sys.executable, script, "--device", "cpu", *flags]
    said = subprocess.run(command, cwd=folder, check=True, timeout=1200, stdout=subprocess.PIPE).stdout.decode()
    samples = re.split(r"\$ megac generate.*\n", said)[1:]
    assert len(samples) == 4 and all(sample.startswith("def ") for sample in samples)
    out = folder / "out" / "demo"
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert checkpoint.find(out / "checkpoint").iteration == records[-1]["iteration"]
    return [record["lm loss"] for record in records], samples


def is_a_function(text):
    try:
        return len(ast.parse(text).body) == 1
    except SyntaxError:
        return False


def test_a_short_demo_produces_a_checkpoint_a_plot_and_a_sample(tmp_path):
    flags = "--train-iters=20 --log-interval=10 --micro-batch-size=2 --num-layers=1 --eval-iters=1"
    (first, _, last), _ = run_the_demo(tmp_path, *flags.split())
    assert last < first - 1


@pytest.mark.long
def test_the_demo_learns_to_write_functions(tmp_path):
    """The corpus is this Python's library, so the text depends on its version."""
    losses, samples = run_the_demo(tmp_path)
    assert losses[-1] < 2.6
    assert sum(map(is_a_function, samples)) >= 2, samples
