"""Trains a small Llama on real text in bf16 and under each FP8 recipe, and compares the losses. See docs/fp8.md.

The text is the source of Python's standard library, byte by byte. Flags go to every job. The plot is written to the
folder that MEGAC_BENCH_CHARTS names, if any.
"""

import contextlib
import glob
import io
import os
import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import report

from megac import cli
from megac.commands.pretrain import script_of
from megac.training import pretrain

JOB = """--bf16 --num-layers 2 --hidden-size 128 --num-attention-heads 4 --seq-length 64 --swiglu
    --normalization RMSNorm
    --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights --hidden-dropout 0
    --attention-dropout 0 --tokenizer-type ByteTokenizer --split 90,10,0 --micro-batch-size 16 --train-iters 1000
    --lr 2e-3 --min-lr 1e-4 --lr-decay-style cosine --lr-warmup-fraction 0.1 --adam-beta2 0.95 --weight-decay 0.1
    --log-interval 20 --eval-interval 100000 --eval-iters 100"""
RUNS = {
    "bf16": "",
    "delayed": "--fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max",
    "tensorwise": "--fp8-format hybrid --fp8-recipe tensorwise",
    "blockwise": "--fp8-format e4m3 --fp8-recipe blockwise",
}
LAST_RECORDS, TOLERANCE = 5, 0.01


def preprocess(folder: str) -> list[str]:
    """Returns the flags that name the data."""
    sources = glob.escape(sysconfig.get_path("stdlib")) + "/*.py"
    options = ["--input-format", "whole", "--tokenizer-type", "ByteTokenizer", "--append-eod"]
    with contextlib.redirect_stdout(io.StringIO()):
        cli.main(["preprocess", "--input", sources, *options, "--output-prefix", f"{folder}/text"])
    return ["--data-path", f"{folder}/text_text_document"]


def train(flags: list[str]) -> Any:
    gpt = runpy.run_path(str(script_of("gpt")))
    functions = gpt["train_valid_test_datasets_provider"], gpt["model_provider"], gpt["forward_step"]
    with contextlib.redirect_stdout(io.StringIO()):
        return pretrain(*functions, argv=[*JOB.split(), *flags]).history


def plot(steps: list[int], losses: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "fp8",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    right.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="#eef1f4")
    for name, curve in losses.items():
        left.plot(steps, curve, label=name, linewidth=1)
        right.plot(steps, 100 * (curve / losses["bf16"] - 1), linewidth=1)
    for axes, title in ((left, "Training loss, nats a byte"), (right, "Difference from bf16, %")):
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xlabel("step")
    left.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None}, facecolor="white")


def main() -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        data = preprocess(folder)
        histories = {name: train([*data, *fp8.split(), *sys.argv[1:]]) for name, fp8 in RUNS.items()}
    losses = {name: np.array([record["lm loss"] for record in history]) for name, history in histories.items()}
    ends = {
        name: np.array([losses[name][-LAST_RECORDS:].mean(), history.evaluations[-1]["lm loss"]])
        for name, history in histories.items()
    }
    gaps = {name: end / ends["bf16"] - 1 for name, end in ends.items()}
    rows = ([name, *(f"{x:.4f} ({gap:+.2%})" for x, gap in zip(ends[name], gaps[name], strict=True))] for name in RUNS)
    print(report.table(["Recipe", "Training loss at the end", "Validation loss"], rows))
    if folder := os.environ.get(report.CHARTS, ""):
        plot([record["iteration"] for record in histories["bf16"]], losses, Path(folder, "fp8-losses.svg"))
    far = [name for name, gap in gaps.items() if not (abs(gap) <= TOLERANCE).all()]
    return f"more than {TOLERANCE:.0%} from bf16: {', '.join(far)}" if far else None


if __name__ == "__main__":
    sys.exit(main())
