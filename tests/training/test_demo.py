import json
import subprocess
import sys

import pytest

from megac import checkpoint
from megac.commands.pretrain import script_of


def losses_of_the_demo(folder, *flags):
    script = script_of("gpt").with_name("demo.py")
    command = [sys.executable, script, "--device", "cpu", *flags]
    said = subprocess.run(command, cwd=folder, check=True, timeout=1200, stdout=subprocess.PIPE).stdout.decode()
    sample = said.partition("$ megac generate")[2].partition("\n")[2]
    assert sample.startswith("def ")
    assert len(sample) > 20
    out = folder / "out" / "demo"
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert checkpoint.find(out / "checkpoint").iteration == records[-1]["iteration"]
    return [record["lm loss"] for record in records]


def test_a_short_demo_produces_a_checkpoint_a_plot_and_a_sample(tmp_path):
    first, last = losses_of_the_demo(tmp_path, "--train-iters=20", "--micro-batch-size=2", "--eval-iters=1")
    assert last < first - 1


@pytest.mark.long
def test_the_demo_learns(tmp_path):
    assert losses_of_the_demo(tmp_path)[-1] < 2.4
