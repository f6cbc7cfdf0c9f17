"""Trains a small Llama on the short functions of Python's standard library, and lets it write some.

`make demo` runs this. Flags on the command line go to the training job, and override those below.
"""

import ast
import json
import os
import re
import runpy
import shlex
import sys
import sysconfig
import textwrap
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer, Regex, pre_tokenizers

import megac
from megac import cli
from megac.errors import reported
from megac.training import pretrain

OUT = Path("out/demo")
TOKENIZER = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {OUT}/tokenizer"
FLAGS = f"""
    --num-layers 3 --hidden-size 128 --num-attention-heads 4 --seq-length 128 --swiglu --normalization RMSNorm
    --position-embedding-type rope --disable-bias-linear --hidden-dropout 0 --attention-dropout 0
    {TOKENIZER} --data-path {OUT}/functions_text_document --split 96,4,0
    --reset-attention-mask --reset-position-ids --micro-batch-size 16 --train-iters 400
    --optimizer muon --muon-nesterov --muon-extra-scale-factor 0.2 --adam-beta2 0.95 --weight-decay 0.1
    --lr 1.2e-2 --lr-decay-style linear --lr-warmup-fraction 0.05 --log-interval 25 --eval-interval 200 --eval-iters 5
    --save {OUT}/checkpoint --metrics-file {OUT}/metrics.jsonl --overwrite
"""
PROMPTS = "def __len__(self):", "def __repr__(self):", "def __eq__(self, other):", "def read(self, size):"
SAMPLING = "--repetition-penalty 1.2"  # Without it, so small a model tends to repeat a line for ever.
VOCAB_SIZE, END, MAX_CHARACTERS = 2048, "<|endoftext|>", 400
SKIPPED_FOLDERS = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
FUNCTION = re.compile(r"^( *)def .*\n(?:\1 .*\n|\n)+", re.MULTILINE)  # a `def`, and the lines that are indented further


def sources() -> Iterator[str]:
    for folder, children, files in os.walk(sysconfig.get_path("stdlib")):
        children[:] = set(children) - SKIPPED_FOLDERS
        yield from (Path(folder, name).read_text("utf-8", "replace") for name in files if name.endswith(".py"))


def short_functions() -> set[str]:
    """The model is tiny, so it gets a narrow task: one layout, no comments, and only each docstring's first line."""
    texts = set()
    for source in (match[0] for text in sources() for match in FUNCTION.finditer(text)):
        if len(source) > 4 * MAX_CHARACTERS:
            continue
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            function = ast.parse(textwrap.dedent(source)).body[0]
            assert isinstance(function, ast.FunctionDef)
            if docstring := ast.get_docstring(function):
                function.body[0] = ast.Expr(ast.Constant(docstring.partition("\n")[0]))
            texts.add(ast.unparse(function))
    return {text for text in texts if len(text) <= MAX_CHARACTERS}


def train_tokenizer(texts: list[str]) -> None:
    """Byte-level BPE, in which a word is spelled alike wherever it stands, so that the model can learn to copy it."""
    tokenizer = ByteLevelBPETokenizer()
    words = pre_tokenizers.Split(Regex(r"\n *|[A-Z]?[a-z]+|[A-Z]+|\d|[^\w\n]+|_+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.train_from_iterator(texts, VOCAB_SIZE, show_progress=False, special_tokens=[END])
    (OUT / "tokenizer").mkdir(parents=True, exist_ok=True)
    tokenizer.save(f"{OUT}/tokenizer/tokenizer.json")
    (OUT / "tokenizer/tokenizer_config.json").write_text(json.dumps({"eos_token": END}))


def prepare_data() -> None:
    texts = sorted(short_functions(), key=lambda text: zlib.crc32(text.encode()))  # mixed, for a fair validation split
    train_tokenizer(texts)
    (OUT / "functions.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = f"--input {OUT}/functions.jsonl --output-prefix {OUT}/functions {TOKENIZER} --append-eod --overwrite"
    cli.main(["preprocess", *options.split(), "--workers", "1"])


def main() -> None:
    prepare_data()
    gpt = runpy.run_path(str(Path(__file__).with_name("pretrain_gpt.py")))
    functions = gpt["train_valid_test_datasets_provider"], gpt["model_provider"], gpt["forward_step"]
    _, history = pretrain(*functions, argv=[*FLAGS.split(), *sys.argv[1:]])
    history.plot().savefig(OUT / "loss.png")
    print(f"\nThe loss fell from {history[0]['lm loss']:.2f} to {history[-1]['lm loss']:.2f} nats a token.")
    print(f"The plot is {OUT}/loss.png, and the model is in {OUT}/checkpoint. Given a first line, it writes the rest:")

    for prompt in PROMPTS:
        command = ["generate", "--load", f"{OUT}/checkpoint", "--prompt", prompt, *SAMPLING.split()]
        print(f"\n$ megac {shlex.join(command)}")
        cli.main([*command, "--device", megac.get_device()])


if __name__ == "__main__":
    with reported():
        main()
