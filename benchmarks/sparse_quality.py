"""Sparse models beside the dense one of equal FLOPs, each trained on the source of Python's standard library.

It fails unless each sparse model reaches a lower validation loss, with its experts in balance. Arguments are passed on
to the jobs as flags.
"""

import contextlib
import glob
import io
import sys
import sysconfig
import tempfile

import numpy as np
import report

from megac import cli
from megac.examples import pretrain_gpt as gpt
from megac.model.layer_spec import flops_per_sample
from megac.training import pretrain

JOB = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 128 --position-embedding-type rope --swiglu
    --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights --hidden-dropout 0
    --attention-dropout 0 --tokenizer-type ByteTokenizer --make-vocab-size-divisible-by 16 --split 90,10,0
    --micro-batch-size 16 --train-iters 3000 --lr 6e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05
    --adam-beta2 0.95 --weight-decay 0.1 --log-interval 1 --eval-interval 100000 --eval-iters 100"""
SPARSE = "--num-experts 16 --moe-router-topk 2 --moe-ffn-hidden-size 64"
MODELS = {
    "dense, 128 wide": "--ffn-hidden-size 128",
    "2 of 16 experts, softmax and `aux_loss`": f"{SPARSE} --moe-aux-loss-coeff 0.02",
    "2 of 16 experts, sigmoid and the bias": (
        f"{SPARSE} --moe-router-score-function sigmoid --moe-router-enable-expert-bias"
    ),
}
LAST_STEPS, MAX_IMBALANCE = 100, 1.5


def train(flags: str, data: str) -> tuple[int, float, float, np.ndarray]:
    """Returns the parameters, the FLOPs of a token, the validation loss, and each expert's load over the mean."""
    functions = gpt.train_valid_test_datasets_provider, gpt.model_provider, gpt.forward_step
    with contextlib.redirect_stdout(io.StringIO()):
        model, history = pretrain(*functions, argv=[*JOB.split(), *flags.split(), "--data-path", data, *sys.argv[1:]])
    loads = np.sum([list(record.get("expert load", {0: [1]}).values()) for record in history[-LAST_STEPS:]], 0)
    parameters = sum(parameter.whole_size for parameter in model.parameters())
    flops, loss = flops_per_sample(model.config, 128) / 128, history.evaluations[-1]["lm loss"]
    return parameters, flops, loss, loads / loads.mean(1, keepdims=True)


def main() -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        sources = glob.escape(sysconfig.get_path("stdlib")) + "/*.py"
        options = "--input-format whole --tokenizer-type ByteTokenizer --append-eod"
        with contextlib.redirect_stdout(io.StringIO()):
            cli.main(["preprocess", "--input", sources, "--output-prefix", f"{folder}/stdlib", *options.split()])
        runs = {name: train(flags, f"{folder}/stdlib_text_document") for name, flags in MODELS.items()}
    print(report.table(("Model", "Parameters", "FLOPs a token", "Validation loss", "Load over the mean"), []))
    failures, (dense, (_, _, dense_loss, _)) = [], next(iter(runs.items()))
    for name, (parameters, flops, loss, loads) in runs.items():
        spread = f"{loads.min():.2f} to {loads.max():.2f}" if loads.shape[1] > 1 else ""
        print(report.row([name, f"{parameters:,}", f"{flops:,.0f}", f"{loss:.3f}", spread]))
        if name != dense and not loss < dense_loss:
            failures.append(f"{name}: the loss is not below the dense model's")
        if not 1 / MAX_IMBALANCE < loads.min() <= loads.max() < MAX_IMBALANCE:
            failures.append(f"{name}: the experts are out of balance")
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(main())
