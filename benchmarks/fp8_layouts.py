"""How far the losses of two ranks are from those of one, in bf16 and under each FP8 recipe. See docs/fp8.md."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import report
from fp8_losses import RUNS, preprocess, train

from megac import launch_env

JOB = "--train-iters 20 --lr 1e-3 --log-interval 1 --eval-iters 0 --micro-batch-size 2 --global-batch-size 4"
LAYOUTS = {
    "Data parallelism": "",
    "ZeRO-3": "--zero-stage 3",
    "Pipeline": "--pipeline-model-parallel-size 2",
    "Tensor parallelism": "--tensor-model-parallel-size 2",
    "Sequence parallelism": "--tensor-model-parallel-size 2 --sequence-parallel",
}


def curves(data: list[str], layout: str) -> list[list[float]]:
    histories = (train([*data, *f"{JOB} {fp8} {layout}".split()]) for fp8 in RUNS.values())
    return [[record["lm loss"] for record in history] for history in histories]


def run_rank(results: str, data: list[str]) -> None:
    found = {name: curves(data, layout) for name, layout in LAYOUTS.items()}
    if launch_env.rank() == 0:
        Path(results).write_text(json.dumps(found))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data, results = preprocess(folder), Path(folder, "losses.json")
        launch = [sys.executable, "-m", "megac", "launch", "--nproc-per-node", "2"]
        subprocess.run([*launch, __file__, results, *data], check=True)
        alone, found = np.array(curves(data, "")), json.loads(results.read_text())
    rows = ([name, *(f"{gap:.0e}" for gap in abs(losses / alone - 1).max(1))] for name, losses in found.items())
    print(report.table(["Two ranks", *RUNS], rows))


if __name__ == "__main__":
    run_rank(sys.argv[1], sys.argv[2:]) if len(sys.argv) > 1 else main()
