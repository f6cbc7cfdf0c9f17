"""Two pipeline stages whose messages are 32 MiB, beside one process. Fails if their losses differ.

A message this large does not fit NCCL's buffers, so a send ends only when it is received. Tests' small ones hide that.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import report
from workload import REHEARSAL, TOLERANCES, gap

from megac.commands.pretrain import script_of

LENGTH, HIDDEN = (16, 64) if REHEARSAL else (2048, 2048)
JOB = f"""--num-layers 4 --hidden-size {HIDDEN} --num-attention-heads {max(HIDDEN // 128, 1)} --seq-length {LENGTH}
    --max-position-embeddings {LENGTH} --tokenizer-type NullTokenizer --vocab-size 1024 --mock-data --device cuda --bf16
    --micro-batch-size 4 --global-batch-size 16 --train-iters 3 --lr 1e-5 --eval-iters 0 --log-interval 1"""
STAGES = "--pipeline-model-parallel-size 2"
LAYOUTS = {"1F1B": STAGES, "interleaved": f"{STAGES} --num-layers-per-virtual-pipeline-stage 1"}


def train(ranks: int, layout: str) -> dict[str, list[Any]]:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        launch = [sys.executable, "-m", "megac", "launch", "--nproc-per-node", str(ranks), script_of("gpt")]
        flags = [*JOB.split(), *layout.split(), "--metrics-file", metrics]
        subprocess.run([*launch, *flags], stdout=subprocess.DEVNULL, check=True)
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    return {key: [step[key] for step in steps] for key in ("lm loss", "step ms")}


def main() -> str | None:
    report.need_gpu()
    print(f"A message has {4 * LENGTH * HIDDEN * 2:,} bytes.\n")
    print(report.table(["Schedule", "Last step, ms", "Last loss", "Losses differ by"], []))
    alone, faults = None, []
    for name, layout in ({"one process": ""} | LAYOUTS).items():
        found = train(2 if layout else 1, layout)
        difference = gap(found, alone := alone or found, "lm loss")
        print(report.row([name, f"{found['step ms'][-1]:.0f}", f"{found['lm loss'][-1]:.5f}", f"{difference:.0e}"]))
        if not difference <= TOLERANCES["bfloat16"]["losses"]:
            faults.append(f"under {name} the losses are {found['lm loss']}, and in one process {alone['lm loss']}")
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
