"""Trains a small Llama on the source of Python's standard library, byte by byte, and lets it write some.

`make demo` runs this. Flags on the command line go to the training job, and override those below.
"""

import glob
import runpy
import shlex
import sys
import sysconfig
from pathlib import Path

import megac
from megac import cli
from megac.errors import reported
from megac.training import pretrain

OUT = Path("out/demo")
FLAGS = f"""
    --num-layers 3 --hidden-size 128 --num-attention-heads 4 --seq-length 128 --swiglu --normalization RMSNorm
    --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights
    --make-vocab-size-divisible-by 16 --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type ByteTokenizer --data-path {OUT}/stdlib_text_document --split 90,10,0
    --micro-batch-size 16 --train-iters 600 --lr 4e-3 --min-lr 2e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05
    --adam-beta2 0.95 --weight-decay 0.1 --log-interval 20 --eval-interval 200 --eval-iters 10
    --save {OUT}/checkpoint --metrics-file {OUT}/metrics.jsonl --overwrite
"""
SAMPLING = "--tokens-to-generate 124 --temperature 0.6 --seed 1"


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    sources = glob.escape(sysconfig.get_path("stdlib")) + "/*.py"
    options = f"--input-format whole --tokenizer-type ByteTokenizer --append-eod --output-prefix {OUT}/stdlib"
    cli.main(["preprocess", "--input", sources, "--overwrite", *options.split()])

    gpt = runpy.run_path(str(Path(__file__).with_name("pretrain_gpt.py")))
    functions = gpt["train_valid_test_datasets_provider"], gpt["model_provider"], gpt["forward_step"]
    _, history = pretrain(*functions, argv=[*FLAGS.split(), *sys.argv[1:]])
    history.plot().savefig(OUT / "loss.png")
    print(f"\nThe loss fell from {history[0]['lm loss']:.2f} to {history[-1]['lm loss']:.2f} nats a byte.")
    print(f"The plot is {OUT}/loss.png, and the model is in {OUT}/checkpoint.")

    command = ["generate", "--load", f"{OUT}/checkpoint", "--prompt", "def ", *SAMPLING.split()]
    print(f"\n$ megac {shlex.join(command)}")
    cli.main([*command, "--device", megac.get_device()])


if __name__ == "__main__":
    with reported():
        main()
