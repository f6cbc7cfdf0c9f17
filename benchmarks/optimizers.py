"""Trains a small Llama on the source of Python's standard library, to compare optimizers by their validation loss.

    optimizers.py muon         the share of AdamW's steps in which Muon reaches AdamW's loss, each at its best rate
    optimizers.py precision    the bytes for each parameter and the loss, with --use-precision-aware-optimizer

Every run has a complete schedule of its own, and is validated on the same text.
"""

import gc
import glob
import io
import runpy
import sys
import sysconfig
import tempfile
from contextlib import chdir, redirect_stdout
from itertools import pairwise

import report

from megac import _C, cli
from megac.commands.pretrain import script_of
from megac.flags import parse_args
from megac.model.models import build_model
from megac.optim.schedules import LRSchedule
from megac.training import pretrain
from megac.training.optimizers import build_optimizer

JOB = """
    --num-layers 2 --hidden-size 96 --num-attention-heads 3 --seq-length 64 --swiglu --normalization RMSNorm
    --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights
    --make-vocab-size-divisible-by 16 --hidden-dropout 0 --attention-dropout 0 --device cpu
    --tokenizer-type ByteTokenizer --data-path stdlib_text_document --split 90,10,0 --micro-batch-size 32
    --lr-warmup-fraction 0.1 --weight-decay 0.1 --eval-iters 30
"""
STEPS = 300
ADAMW = "--adam-beta2 0.95"
MUON = f"{ADAMW} --optimizer muon --muon-nesterov --muon-extra-scale-factor 0.2"
RATES = {"AdamW": (0.0005, 0.001, 0.002, 0.004, 0.008), "Muon": (0.004, 0.008, 0.016, 0.032)}
SHARES = 0.2, 0.3, 0.4, 0.5, 0.7  # of AdamW's steps. Muon's rate is chosen at the last, which is the target

AWARE = "--bf16 --use-precision-aware-optimizer"
HALVED = f"{AWARE} --main-grads-dtype bf16"
PRECISIONS = {
    "fp32 throughout": "",
    "`--bf16`": "--bf16",
    "and 16-bit remainders": AWARE,
    "and bf16 gradients and moments": f"{HALVED} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16",
    "fp16 moments and masters": f"{HALVED} --exp-avg-dtype fp16 --exp-avg-sq-dtype fp16 --main-params-dtype fp16",
    "FP8 moments": f"{HALVED} --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8",
}


def validation_loss(flags: str, rate: float, steps: int) -> float:
    script = runpy.run_path(str(script_of("gpt")))
    functions = script["train_valid_test_datasets_provider"], script["model_provider"], script["forward_step"]
    with redirect_stdout(io.StringIO()):
        history = pretrain(*functions, argv=f"{JOB} {flags} --lr {rate} --train-iters {steps}").history
    return float(history.evaluations[-1]["lm loss"])


def share_that_reaches(loss: float, by_share: dict[float, float]) -> str:
    """Interpolates between the two runs that bracket the loss."""
    if by_share[min(by_share)] <= loss:
        return f"at most {min(by_share)}"
    for (fewer, above), (more, below) in pairwise(sorted(by_share.items())):
        if below <= loss:
            return f"{fewer + (more - fewer) * (above - loss) / (above - below):.2f}"
    return f"more than {max(by_share)}"


def muon() -> None:
    runs = {"AdamW": (ADAMW, STEPS), "Muon": (MUON, round(SHARES[-1] * STEPS))}
    losses = {
        name: {rate: validation_loss(flags, rate, steps) for rate in RATES[name]}
        for name, (flags, steps) in runs.items()
    }
    rates = sorted({*RATES["AdamW"], *RATES["Muon"]})
    rows = [
        [name, runs[name][1], *(f"{row[r]:.3f}" if r in row else "" for r in rates)] for name, row in losses.items()
    ]
    print(report.table(["Loss at `--lr`", "Steps", *map(str, rates)], rows))
    best = {name: min(row, key=row.__getitem__) for name, row in losses.items()}
    if unbracketed := [name for name in best if best[name] in (RATES[name][0], RATES[name][-1])]:
        sys.exit(f"{unbracketed[0]}'s best rate is at an end of its sweep, so a better one may lie beyond")
    target, best_rate = losses["AdamW"][best["AdamW"]], best["Muon"]
    by_share = {share: validation_loss(MUON, best_rate, round(share * STEPS)) for share in SHARES[:-1]}
    by_share[SHARES[-1]] = losses["Muon"][best_rate]
    steps = [round(share * STEPS) for share in by_share]
    row = [f"Muon at `--lr {best_rate}`", *(f"{loss:.3f}" for loss in by_share.values())]
    print(f"\n{report.table(['Steps', *map(str, steps)], [row])}")
    print(f"\nMuon reaches AdamW's best loss, {target:.3f}, in {share_that_reaches(target, by_share)} of its steps.")


def bytes_per_parameter(flags: str) -> float:
    args = parse_args(f"{JOB} {flags}")
    gc.collect()
    before = _C.memory_stats()["allocated"]
    optimizer = build_optimizer(args, [build_model(args.model_config)], LRSchedule.from_args(args), None)
    return (_C.memory_stats()["allocated"] - before) / sum(p.local_size for p in optimizer.parameters)


def precision() -> None:
    """At Megatron's beta2 of 0.999, whose decay is the hardest to store."""
    print(report.table(["Stored as", "Bytes for each parameter", "Validation loss"], []))
    for name, flags in PRECISIONS.items():
        print(report.row([name, f"{bytes_per_parameter(flags):.2f}", f"{validation_loss(flags, 0.001, STEPS):.4f}"]))


def main(section: str) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        options = "--input-format whole --tokenizer-type ByteTokenizer --append-eod --output-prefix stdlib"
        with redirect_stdout(io.StringIO()):
            cli.main(["preprocess", "--input", glob.escape(sysconfig.get_path("stdlib")) + "/*.py", *options.split()])
        {"muon": muon, "precision": precision}[section]()


if __name__ == "__main__":
    main(*sys.argv[1:])
