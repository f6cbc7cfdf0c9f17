"""Hybrids from the command line: flags, the job script, training, and what is refused before step 1."""

import subprocess
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.jobs import TINY, curve, example, train, words

from megac import InputError, cli
from megac.commands.pretrain import script_of
from megac.flags import parse_args
from megac.model import MambaModel

MIXER = "--mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2 --position-embedding-type none"
HYBRID = f"{MIXER} --num-layers 8 --hybrid-attention-ratio 0.25 --hybrid-mlp-ratio 0.25"


def config_of(flags):
    return parse_args(words(TINY, flags)).model_config


def test_the_job_script_describes_the_8b_hybrid(tmp_path):
    script = script_of("mamba").with_name("pretrain_mamba_8b.sh")
    settings = {"PATH": "/usr/bin:/bin", "LAUNCH": r"printf %s\n", "DATA": "text", "OUT": tmp_path}
    argv = subprocess.run(["bash", script], env=settings, capture_output=True, text=True, check=True).stdout.split()
    assert argv[0] == "mamba"
    args = parse_args(argv[1:], world_size=8)
    assert (args.data_parallel_size, args.zero_stage, args.bf16, args.padded_vocab_size) == (2, 1, True, 256000)
    model = MambaModel(args.model_config)
    assert model.kinds == "M-M-M--M-M*-M-M-M-M--M*-M-M-M-M-M*--M-M-M-M-M*-M--M-M-M-"
    assert round(sum(parameter.whole_size for parameter in model.parameters()) / 1e9, 2) == 8.65


@pytest.mark.parametrize("method", ["uniform", "block"])
def test_a_recomputed_job_logs_the_same_bits(method):
    """With the flags that stop MindSpeed-LLM's hybrids, and with dropout and packing."""
    flags = f"{HYBRID} --reset-attention-mask --bf16 --train-iters 2"
    flags += " --seq-length 32 --micro-batch-size 32 --global-batch-size 64"  # so activations outweigh kernel workspace
    recomputed = f"--recompute-method {method} --recompute-granularity full --recompute-num-layers 1"
    plain, again = (train(flags, more, family="mamba")[1] for more in ("", recomputed))
    assert curve(plain) == curve(again)
    assert again[-1]["peak bytes"] < plain[-1]["peak bytes"]


@pytest.mark.parametrize("flags", ["--reset-attention-mask", "--dataloader-inter-document-masking", ""])
def test_the_flags_that_pack_documents_restart_the_state(flags):
    """From the files to the logits, through the script's own get_batch."""
    script, moved = example("mamba"), []

    def forward_step(batches, model):
        tokens, _, _, mask, positions = script["get_batch"](iter([batch := next(batches)]))
        ids = tokens.numpy()
        changed = np.hstack([(ids[:, :1] + 1) % 200, ids[:, 1:]])
        before, after = (model(each, positions, mask).numpy() for each in (ids, changed))
        is_first = np.cumsum(ids == eod, 1) - (ids == eod) == 0
        moved.extend((before != after).any(2)[~is_first])
        return script["forward_step"](iter([batch]), model)

    eod = parse_args(TINY).tokenizer.eod
    steady = "--num-layers 3 --hybrid-layer-pattern M*M --hidden-dropout 0 --attention-dropout 0 --seq-length 32"
    train(MIXER, steady, flags, family="mamba", forward_step=forward_step)
    assert len(moved) > 20
    assert any(moved) == (not flags)


def test_a_hybrid_learns_more_of_real_text_than_the_bytes_frequencies(tmp_path):
    source = Path(sysconfig.get_path("stdlib"), "argparse.py")
    reading = words("--input", source, "--input-format whole --tokenizer-type ByteTokenizer")
    cli.main(["preprocess", *reading, "--output-prefix", str(tmp_path / "code")])
    data = words("--data-path", tmp_path / "code_text_document", "--split 1,0,0 --tokenizer-type ByteTokenizer")
    model = "--hybrid-layer-pattern M-M* --hidden-size 32 --num-attention-heads 2 --normalization RMSNorm"
    run = "--seq-length 96 --micro-batch-size 4 --train-iters 100 --lr 1e-2 --eval-iters 0 --log-interval 20"
    history = train(MIXER, model, run, "--device cpu", family="mamba", base=data)[1]
    frequencies = np.array(list(Counter(source.read_bytes()).values())) / source.stat().st_size
    assert history[-1]["lm loss"] < -(frequencies * np.log(frequencies)).sum() - 0.5 < history[0]["lm loss"]


@pytest.mark.parametrize(
    "flags",
    [
        "--num-layers 4 --hybrid-attention-ratio 0.25 --hybrid-mlp-ratio 0.25 --is-hybrid-model",
        "--num-layers 4 --hybrid-override-pattern MM*- --disable-mamba-mem-eff-path",
        "--num-layers 4 --hybrid-layer-pattern MM*- "
        "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec",
    ],
)
@pytest.mark.parametrize(
    "mixer",
    [
        "--mamba-state-dim 16 --mamba-head-dim 8 --mamba-num-groups 4 --mamba-training-ssm-states-dtype bf16",
        "--mamba-d-state 16 --mamba-headdim 8 --mamba-ngroups 4 --mamba-expand 2 --mamba-d-conv 4 --mamba-d-ssm 64",
    ],
)
def test_each_spelling_gives_the_same_model(flags, mixer):
    config = config_of(f"{flags} {mixer} --mamba-chunk-size 256")
    sizes = config.mamba_state_dim, config.mamba_head_dim, config.mamba_num_groups, config.mamba_heads
    assert (config.hybrid_layer_pattern, config.num_layers, sizes) == ("MM*-", 4, (16, 8, 4, 8))


@pytest.mark.parametrize(
    "spec",
    [
        "megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec",
        "mindspeed_llm.tasks.models.spec.mamba_spec layer_spec",
    ],
)
def test_a_spec_alone_asks_for_mamba_layers(spec):
    assert config_of(f"{MIXER} --spec {spec}").hybrid_layer_pattern == "MM"


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--mamba-num-heads 6 --mamba-num-groups 4", 1, "6 Mamba heads do not divide into --mamba-num-groups 4"),
        ("--mamba-head-dim 7", 1, "width of 64 does not divide into heads of --mamba-head-dim 7"),
        ("--hybrid-override-pattern M*M", 1, r"'M\*M' has 3 layers, but --num-layers is 2"),
        ("--hybrid-layer-pattern M*M", 1, r"layer-pattern 'M\*M' has 3 layers, but --num-layers is 2"),
        ("--hybrid-layer-pattern MGM", 1, "'G', stands for a gated delta net"),
        ("--hybrid-layer-pattern ''", 1, "0 layers"),
        ("--hybrid-layer-pattern MM --hybrid-override-pattern MM", 1, "--hybrid-layer-pattern .*--hybrid-override"),
        ("--spec my.layers my_spec", 1, "--spec my.layers my_spec is not a stack"),
        ("--mamba-d-ssm 32", 1, "--mamba-d-ssm 32 is not supported: all 64 channels"),
        ("--tensor-model-parallel-size 4", 4, "--mamba-num-groups 2 does not divide by .*-size 4"),
        ("--mamba-norm-groups 1 --tensor-model-parallel-size 2", 2, "--mamba-norm-groups 1 does not divide by"),
        ("--hybrid-layer-pattern M||M --pipeline-model-parallel-size 2", 2, "3 segments, for 2 pipeline stages"),
        (
            "--num-layers 3 --hybrid-layer-pattern MMM --pipeline-model-parallel-size 2",
            2,
            "3 layers do not divide among 2",
        ),
        (
            "--hybrid-layer-pattern M|M --pipeline-model-parallel-size 2 --decoder-first-pipeline-num-layers 1",
            2,
            r"the pattern M\|M already says where the stages end",
        ),
    ],
)
def test_flags_that_do_not_fit_are_refused_with_their_values(flags, ranks, message):
    with pytest.raises(InputError, match=message):
        parse_args(words(TINY, MIXER, flags), args_defaults={"hybrid_stack": True}, world_size=ranks)
