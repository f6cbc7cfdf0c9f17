"""Adds each flag to a small job. It must change the job, be refused, or be logged as having no effect."""

import re
from argparse import ArgumentTypeError
from pathlib import Path

import pytest
from support.jobs import DATA, train, words

import megac
from megac.flags import build_parser, parse_args, refused, unsupported

COMMON = """--num-layers 1 --hidden-size 16 --seq-length 16 --micro-batch-size 1 --lr 1e-2
    --train-iters 4 --eval-iters 1 --log-interval 1 --device cpu --tokenizer-type NullTokenizer --vocab-size 330"""
JOBS = {
    "gpt": "--num-attention-heads 4 --max-position-embeddings 16",
    "gpt llama": """--position-embedding-type rope --swiglu --normalization RMSNorm --disable-bias-linear --fp16
        --loss-scale 8 --optimizer sgd --lr-decay-style constant --tensorboard-dir board --save saved
        --num-attention-heads 4""",
    "glm": """--position-embedding-type rope --length-per-sample 96 --gpt-prob 0.3 --deepnorm --glu-activation geglu
        --num-attention-heads 4 --rotary-base 1e9 --seq-length 128 --split 60,20,20""",
    "mamba": """--position-embedding-type none --hybrid-layer-pattern M --mamba-head-dim 4 --mamba-state-dim 4
        --mamba-num-groups 4""",
}
VALUES = {
    "--window-size": "2,0",
    "--moe-router-norm-topk-prob": "false",
    "--softmax-scale": "2",
    "--no-rope-freq": "1",
    "--split": "50,25,25",
    "--hybrid-layer-pattern": "-",
    "--hybrid-override-pattern": "-",
    "--hybrid-attention-ratio": "1",
    "--hybrid-mlp-ratio": "1",
    "--mamba-step-max": "1e-4",
    "--clip-grad": "1e-3",
    "--exit-duration-in-mins": "1e-9",
    "--skip-train-iteration-range": "1-2",
    "--vocab-size": "400",
    "--padded-vocab-size": "1024",
    "--make-vocab-size-divisible-by": "1024",
    "--min-lr": "1e-3",
    "--lr-warmup-init": "1e-3",
    "--tokenizer-type": "ByteTokenizer",
    "--single-span-prob": "1",
    "--gpt-prob": "1",
    "--fim-rate": "1",
    "--fim-spm-rate": "1",
    "--short-seq-prob": "1",
    "--min-gmask-ratio": "0.9",
}
# A short job on one rank cannot show the effect of these flags. Other tests do.
TESTED_ELSEWHERE = {
    "when something fails": "--distributed-timeout-minutes --no-check-for-nan-in-loss-and-grad --rerun-mode",
    "after 100 steps": "--check-for-spiky-loss --check-for-large-grads",
    "in the stored weights": "--apply-layernorm-1p",
    "in a checkpoint's manifest": "--verify-integrity",
    "on a signal": "--exit-signal-handler",
    "in a later job": "--overwrite --no-save-rng",
    "in time or memory": """--async-save --recompute-granularity --recompute-activations --checkpoint-activations
        --activations-checkpoint-method --deepspeed-activation-checkpointing --device""",
    "as a check of the other flags": "--max-position-embeddings --no-position-embedding",
    "in a script": "--deepspeed",
    "at the end of a document": """--reset-position-ids --eod-mask-loss --null-tokenizer-eod-id --null-tokenizer-pad-id
        --reset-attention-mask --dataloader-inter-document-masking""",
    "on the command line": "--no-print-args",
    "in Weights & Biases": "--wandb-project",
    "in a blend": "--mid-level-dataset-surplus",
}
ALREADY_IN_EFFECT = {
    "gpt": ["--openai-gelu"],
    "gpt llama": ["--use-rotary-position-embeddings"],
    "glm": ["--use-rotary-position-embeddings", "--glm"],
}
TIMES = re.compile(r"\d+-\d+-\d+ [\d:.]+|\(ms\): [\d.]+|memory \(MB\).*")


def run_and_observe(family, flags, folder, monkeypatch, capsys):
    folder.mkdir()
    monkeypatch.chdir(folder)
    capsys.readouterr()
    _, history = train(flags, family=family.split()[0], base=words(COMMON, DATA, JOBS[family]))
    records = [{key: value for key, value in r.items() if key not in ("step ms", "peak bytes")} for r in history]
    files = sorted((path.parent, path.stat().st_size) for path in Path().rglob("*") if path.is_file())
    return records, history.evaluations, TIMES.sub("", capsys.readouterr().out), files


def is_accepted(action, text):
    try:
        return (action.type or str)(text) is not None
    except (ArgumentTypeError, ValueError):
        return False


def variations(action, base):
    """Returns the ways to give a flag that differ from the base job."""
    name, now = action.option_strings[0], getattr(base, action.dest)
    if action.nargs == 0:
        return [[name]] * (now == action.default)
    if name in VALUES:
        return [words(name, VALUES[name])]
    if action.choices:
        skipped = now, "rotary", "absolute", "cuda", "yarn"  # without a scaling factor, YaRN is RoPE
        return [[name, choice] for choice in action.choices if choice not in skipped]
    text = next(text for text in ("0.5", "2", "3") if is_accepted(action, text) and text != str(now))
    return [[name, *[text] * (action.nargs if isinstance(action.nargs, int) else 1)]]


@pytest.mark.parametrize("family", [pytest.param(f, marks=[] if f == "gpt" else pytest.mark.long) for f in JOBS])
def test_no_implemented_flag_is_silently_ignored(family, tmp_path, monkeypatch, capsys):
    base, silent = parse_args(words(COMMON, DATA, JOBS[family])), []
    plain = run_and_observe(family, [], tmp_path / "plain", monkeypatch, capsys)
    assert plain == run_and_observe(family, [], tmp_path / "again", monkeypatch, capsys)
    exempt = {"-h", *" ".join(TESTED_ELSEWHERE.values()).split(), *ALREADY_IN_EFFECT.get(family, ())}
    actions = [
        flag.action
        for name, flag in build_parser().flags.items()
        if name == flag.action.option_strings[0] and not flag.is_hidden and name not in exempt
    ]
    for number, flags in enumerate(flags for action in actions for flags in variations(action, base)):
        try:
            if run_and_observe(family, flags, tmp_path / str(number), monkeypatch, capsys) == plain:
                silent.append(flags)
        except (megac.InputError, OSError):
            pass
    assert len(actions) > 170
    assert not silent, [" ".join(map(str, flags)) for flags in silent]


def test_ignored_flags_do_not_change_the_job(tmp_path, monkeypatch, capsys):
    entries = " ".join(unsupported.IGNORED.values()).split()
    names = [*map(refused.flag_of, entries)]
    flags = [word for name, entry in zip(names, entries, strict=True) for word in [name, "3"][: 1 + ("=" in entry)]]
    plain = run_and_observe("gpt", [], tmp_path / "plain", monkeypatch, capsys)
    found = run_and_observe("gpt", flags, tmp_path / "all", monkeypatch, capsys)
    assert found[:2] == plain[:2]
    assert f"have no effect in megac: {', '.join(names)}\n" in found[2]
