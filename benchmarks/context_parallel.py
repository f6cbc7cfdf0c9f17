"""One sequence of 16,384 tokens on two context-parallel ranks, beside one rank. Fails if their losses differ.

Each CPU rank has one thread. Each round runs both, so that they meet the same load on the machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import report
from workload import REHEARSAL, TOLERANCES, gap

from megac.commands.pretrain import script_of

LENGTH, MIB = 64 if REHEARSAL else 16384, 2**20
JOB = f"""--seq-length {LENGTH} --position-embedding-type rope --swiglu --normalization RMSNorm --disable-bias-linear
    --tokenizer-type NullTokenizer --vocab-size 1024 --mock-data --micro-batch-size 1 --global-batch-size 1
    --hidden-dropout 0 --attention-dropout 0 --train-iters 2 --lr 1e-5 --eval-iters 0 --log-interval 1"""
SMALL = "--num-layers 2 --hidden-size 128 --num-attention-heads 2"
LARGE = "--num-layers 8 --hidden-size 4096 --num-attention-heads 32 --group-query-attention --num-query-groups 8"
MODELS = {"cpu": SMALL, "cuda": f"--bf16 {SMALL if REHEARSAL else LARGE}"}


def train(device: str, ranks: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        launch = [sys.executable, "-m", "megac", "launch", "--nproc-per-node", str(ranks), script_of("gpt")]
        flags = f"{JOB} {MODELS[device]} --device {device} --context-parallel-size {ranks}".split()
        environment = os.environ | {"MEGAC_NUM_THREADS": "1"}
        subprocess.run(
            [*launch, *flags, "--metrics-file", metrics], env=environment, stdout=subprocess.DEVNULL, check=True
        )
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    return {
        "lm loss": [step["lm loss"] for step in steps],
        "tokens_per_s": LENGTH * 1e3 / steps[-1]["step ms"],
        "peak_bytes": steps[-1]["peak bytes"],
    }


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.device == "cuda":
        report.need_gpu()
    rounds = [(train(args.device, 1), train(args.device, 2)) for _ in range(args.rounds)]
    alone, split = zip(*rounds, strict=True)
    speed = report.estimate(two["tokens_per_s"] / one["tokens_per_s"] for one, two in rounds)
    peaks = [runs[0]["peak_bytes"] / MIB for runs in (alone, split)]
    rates = [f"{median(run['tokens_per_s'] for run in runs):,.0f}" for runs in (alone, split)]
    rows = [
        ["Tokens/s", *rates, f"{speed:.2f}", "1.7x"],
        ["Peak MiB of a rank", *(f"{peak:,.0f}" for peak in peaks), f"**{peaks[1] / peaks[0]:.2f}x**", "0.6x"],
    ]
    print(report.table(["", "One rank", "Two ranks", "Ratio", "Target"], rows))
    tolerance = TOLERANCES["bfloat16" if args.device == "cuda" else "float32"]["losses"]
    if not gap(split[0], alone[0], "lm loss") <= tolerance:
        return f"on two ranks the losses are {split[0]['lm loss']}, and on one {alone[0]['lm loss']}"
    return None


if __name__ == "__main__":
    sys.exit(main())
