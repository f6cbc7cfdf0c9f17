"""LoRA from the command line: starting, resuming, parallel layouts, planning, generating and exporting."""

import json

import numpy as np
import pytest
from support.chat import write_lines
from support.checkpoints import run, tensors_in
from support.jobs import DATA, MODEL, RUN, TINY, curve, train, words
from support.ranks import needs_mpi
from support.simulator import run_python

import megac
from megac.commands.pretrain import script_of
from megac.testing.layouts import Comparison, compare_layouts

LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --ffn-hidden-size 32"
LORA = "--lora-rank 3 --lora-alpha 12 --lora-dropout 0.2"
FROM_CHECKPOINT = words(DATA, RUN, "--use-checkpoint-args --seq-length 16 --device cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`base` is a finished run without adapters, and `tuned` a run with LoRA that was given it as --load."""
    folder = tmp_path_factory.mktemp("lora")
    train(LLAMA, "--train-iters 1 --save", folder / "base")
    _, history = train(
        LORA, "--save-interval 2 --load", folder / "base", "--save", folder / "tuned", base=FROM_CHECKPOINT
    )
    (folder / "curve").write_text(json.dumps(curve(history)))
    return folder


def test_only_the_adapters_train_and_have_optimizer_states(folder):
    base, tuned = tensors_in(folder / "base"), tensors_in(folder / "tuned" / "iter_0000004")
    for name, value in tuned.items():
        assert (".lora_" in name and value.any()) or ("/" not in name and np.array_equal(value, base[name])), name
    assert sum(name.startswith("exp_avg/") for name in tuned) == 2 * 4 * 2


def test_a_resumed_run_repeats_bit_for_bit(folder):
    _, history = train("--ckpt-step 2 --load", folder / "tuned", base=FROM_CHECKPOINT)
    assert json.loads(json.dumps(curve(history))) == json.loads((folder / "curve").read_text())[2:]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", r"lora_rank 3 \(not None\)"),
        ("--lora-rank 3", r"lora_alpha 12.0 \(not 3.0\)"),
        (f"{LORA} --lora-targets q_proj", "lora_targets"),
        ("--lora-alpha 3", "--lora-alpha needs --lora-rank"),
    ],
)
def test_other_adapters_than_the_checkpoints_are_refused(folder, flags, message):
    with pytest.raises(megac.InputError, match=message):
        train(LLAMA, flags, "--finetune --load", folder / "tuned")


def test_generation_and_the_export_use_the_adapters(folder, tmp_path, capsys):
    run("export", folder / "tuned", tmp_path / "hf")
    run("import", tmp_path / "hf", tmp_path / "merged")
    tokens = np.arange(9)[None]
    base, tuned, merged = (
        megac.load(each)(tokens).numpy() for each in (folder / "base", folder / "tuned", tmp_path / "merged")
    )
    np.testing.assert_allclose(merged, tuned, atol=1e-5)
    assert np.abs(tuned - base).max() > 0.01
    texts = []
    for each in (folder / "base", folder / "tuned", tmp_path / "merged"):
        capsys.readouterr()
        run(
            "generate",
            "--load",
            each,
            *words("--prompt a --tokens-to-generate 30 --temperature 0.1 --seed 1 --device cpu"),
        )
        texts.append(capsys.readouterr().out)
    assert texts[0] != texts[1] == texts[2]


def test_the_export_takes_a_dtype(folder, tmp_path):
    run("export", folder / "tuned", tmp_path / "32")
    run("export", folder / "tuned", tmp_path / "16", "--dtype", "float16")
    assert json.loads((tmp_path / "16" / "config.json").read_text())["dtype"] == "float16"
    expected = {name: value.astype(np.float16).tobytes() for name, value in tensors_in(tmp_path / "32").items()}
    assert {name: value.tobytes() for name, value in tensors_in(tmp_path / "16").items()} == expected

    model = megac.load(folder / "base")
    model.decoder.final_layernorm.weight.assign(np.full(32, 1e6))
    megac.checkpoint.save(tmp_path / "large", 1, model)
    with pytest.raises(SystemExit, match=r"final_layernorm\.weight has values that are too large for float16"):
        run("export", tmp_path / "large", tmp_path / "out", "--dtype", "float16")
    with pytest.raises(SystemExit, match="has no adapters"):
        run("export", folder / "base", tmp_path / "out", "--adapter")


@pytest.mark.parametrize("optimizer", ["adam", "muon --bf16"])
def test_adapters_learn_a_conversation_and_a_requeued_job_resumes(tmp_path, capsys, optimizer):
    talk = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    job = words(RUN, "--sft --data-path", write_lines(tmp_path / "chat.jsonl", [talk]), "--seq-length 32 --device cpu")
    sizes = "--tokenizer-type ByteTokenizer --chat-template basic --init-method-std 0.2 --hidden-dropout 0"
    train(MODEL, LLAMA, sizes, job, "--train-iters 1 --lr 0 --save", tmp_path / "base", base=[])
    job += words("--use-checkpoint-args --pretrained-checkpoint", tmp_path / "base", "--train-iters 30 --lr 3e-2")
    job += words("--lora-rank 4 --optimizer", optimizer)
    expected = curve(train(base=job).history)
    train("--exit-interval 20 --save", tmp_path / "tuned", base=job)
    assert curve(train("--save", tmp_path / "tuned", base=job).history) == expected[20:]
    capsys.readouterr()
    run("generate", "--load", tmp_path / "tuned", *words("--chat --prompt Who? --temperature 0 --device cpu"))
    assert capsys.readouterr().out == "Me.\n"


def test_a_plan_counts_frozen_weights_without_states_and_zero_3_shards_them():
    job = words("plan gpt --json", TINY, "--hidden-size 256 --num-layers 4 --lora-rank 1 --world-size 2")
    program = "import sys; from megac import cli; [cli.main([*sys.argv[1:], '--zero-stage', n]) for n in '03']"
    whole, sharded = (
        json.loads(line)["job"]["stages"]["0"] for line in run_python("-c", program, *job).stdout.splitlines()
    )
    assert whole["state"] == pytest.approx(4 * whole["parameters"], rel=0.03)
    assert sharded["state"] == pytest.approx(whole["state"] / 2, rel=0.03)


COMMON = words(TINY, LORA, "--adam-eps 1e-2 --lr 0.3 --init-method-std 0.2 --hidden-dropout 0.1")
ONE_GROUP = f"{LLAMA} --group-query-attention --num-query-groups 1"  # whose key and value two ranks share
MLA = "--multi-latent-attention --q-lora-rank 9 --kv-lora-rank 7 --qk-head-dim 4 --qk-pos-emb-head-dim 4 --v-head-dim 6"
EXPERTS = "--num-experts 4 --moe-shared-expert-intermediate-size 16 --disable-bias-linear"
GLM = """--seq-length 64 --max-position-embeddings 64 --length-per-sample 48 --gpt-prob 0.4 --deepnorm
    --position-embedding-type rotary --glu-activation geglu"""
HYBRID = "--mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 4 --hybrid-layer-pattern M*"
TENSOR, PIPELINE = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SEQUENCE = f"{TENSOR} --sequence-parallel"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
MUON = "--optimizer muon --muon-fp32-matmul-prec high --lr 0.01"
ODD = "--seq-length 15 --micro-batch-size 1"  # so that sequence parallelism pads a shard
LAYOUTS = [
    ("gpt", "--lora-targets c_attn c_proj c_fc", TENSOR),
    ("gpt", f"{ONE_GROUP} {ODD}", SEQUENCE),
    ("gpt", f"{ONE_GROUP} --lora-targets v_proj up_proj", TENSOR),
    ("gpt", f"{MLA} {EXPERTS} {ODD}", SEQUENCE),
    ("gpt", EXPERTS, "--expert-model-parallel-size 2 --zero-stage 1"),
    ("gpt", LLAMA, "--zero-stage 2"),
    ("gpt", LLAMA, "--zero-stage 3"),
    ("gpt", "--lora-targets linear_fc2", f"--zero-stage 3 {RECOMPUTED}"),
    ("gpt", f"{LLAMA} --num-layers 4 --mtp-num-layers 1", f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1"),
    ("gpt", f"{LLAMA} {MUON}", "--context-parallel-size 2 --zero-stage 3"),
    ("gpt", f"{ONE_GROUP} {MUON} --lora-rank 16 --kv-channels 12", TENSOR),  # A has the rows of a shard of the weight
    ("glm", GLM, SEQUENCE),
    ("mamba", f"{HYBRID} --lora-targets in_proj out_proj", SEQUENCE),
    ("mamba", f"{HYBRID} --lora-targets q_proj", PIPELINE),  # the first stage trains nothing
]


@needs_mpi
def test_each_layout_gives_the_gradients_of_one_process():
    """B starts at zero, so only the second step has a gradient for A."""
    comparisons = [Comparison(script_of(family), words(COMMON, flags), layout) for family, flags, layout in LAYOUTS]
    assert compare_layouts(comparisons, 2, steps=2) == [[]] * len(LAYOUTS)
