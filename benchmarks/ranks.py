"""Two data-parallel CPU ranks beside one, and their peak memory beside `megac plan`'s, under each ZeRO stage."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import report

from megac.commands.pretrain import script_of

SAMPLES, LENGTH, MIB = 32, 256, 2**20
JOB = f"""--num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length {LENGTH} --device cpu
    --max-position-embeddings {LENGTH} --tokenizer-type NullTokenizer --vocab-size 4096 --mock-data
    --micro-batch-size 8 --global-batch-size {SAMPLES} --hidden-dropout 0 --attention-dropout 0
    --train-iters 5 --lr 1e-4 --eval-iters 0 --log-interval 1"""


def megac(*arguments: object) -> str:
    command, one_thread = [sys.executable, "-m", "megac", *map(str, arguments)], {"MEGAC_NUM_THREADS": "1"}
    return subprocess.run(command, env=os.environ | one_thread, stdout=subprocess.PIPE, text=True, check=True).stdout


def train(ranks: int, zero_stage: int) -> tuple[float, int]:
    """Tokens a second, and the peak of the rank that uses most."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        flags = [*JOB.split(), "--zero-stage", zero_stage, "--metrics-file", metrics]
        megac("launch", "--nproc-per-node", ranks, script_of("gpt"), *flags)
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    return SAMPLES * LENGTH * 1e3 / median(step["step ms"] for step in steps[1:]), steps[-1]["peak bytes"]


def planned_peak(zero_stage: int) -> int:
    plan = json.loads(megac("plan", "gpt", "--json", "--world-size", 2, *JOB.split(), "--zero-stage", zero_stage))
    return plan["job"]["stages"]["0"]["peak"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [(train(1, 0), [train(2, stage) for stage in range(4)]) for _ in range(parser.parse_args().rounds)]
    rows = []
    for stage in range(4):
        gain = median(pairs[stage][0] / alone[0] for alone, pairs in rounds)
        peak, planned = rounds[0][1][stage][1], planned_peak(stage)
        rows.append(
            [stage, f"**{gain:.2f}x**", f"{peak / MIB:.1f}", f"{planned / MIB:.1f}", f"**{peak / planned:.3f}**"]
        )
    rows.append(["Target", "1.7x", "", "", "0.9 to 1.1"])
    print(report.table(["ZeRO stage", "Speed, over one rank's", "Peak MiB", "Planned MiB", "Peak over planned"], rows))


if __name__ == "__main__":
    main()
