"""Context parallelism with each other feature gives the one-process losses, gradient norm and gradients, with dropout.

The gradient norm shows a loss that is scaled by the number of ranks, which Adam would hide.
"""

from pathlib import Path

import pytest
from support.chat import conversation, write_lines
from support.jobs import MODEL, RUN, TINY, words
from support.ranks import needs_mpi
from support.simulator import needs_gpu_ranks

from megac.commands.pretrain import script_of
from megac.testing.layouts import Comparison, compare_layouts

OWN_SCRIPT = Path(__file__).with_name("own_script.py")
COMMON = "--adam-eps 1e-2 --clip-grad 0.5 --init-method-std 0.1 --hidden-dropout 0.2 --attention-dropout 0.2"
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --group-query-attention --num-query-groups 1"
GLM = """--seq-length 64 --max-position-embeddings 64 --length-per-sample 48 --gpt-prob 0.4 --mask-prob 0.2 --deepnorm
    --position-embedding-type rotary"""
HYBRID = "--mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2 --hybrid-layer-pattern M*"
MLA = """--multi-latent-attention --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 8
    --v-head-dim 8 --position-embedding-type rope"""
ROUTED = "--num-experts 4 --moe-router-topk 2 --disable-bias-linear"
EXPERTS = f"""{ROUTED} --moe-z-loss-coeff 0.1 --moe-router-load-balancing-type aux_loss seq_aux_loss global_aux_loss
    --moe-aux-loss-coeff 0.5 0.5 0.5"""
MTP, PER_TOKEN = "--mtp-num-layers 2 --position-embedding-type rope", "--calculate-per-token-loss"
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
TENSOR, PIPELINE = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SEQUENCE, EXPERT = f"{TENSOR} --sequence-parallel", "--expert-model-parallel-size 2"

# Each case is a script, the flags of both runs, and those of the parallel one.
FEATURES = {
    "gpt": ("gpt", "--qk-layernorm", "--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 1"),
    "one key head and an odd length": ("gpt", f"{LLAMA} --seq-length 15", "--zero-stage 1"),
    "window": ("gpt", "--window-size 3,0", "--zero-stage 3"),
    "glm": ("glm", GLM, "--zero-stage 2"),
    "hybrid with one group": ("mamba", f"{HYBRID} --mamba-num-groups 1 {PACKED}", RECOMPUTE),
    "latent attention": ("gpt", MLA, ""),
    "experts": ("gpt", EXPERTS, EXPERT),
    "experts' capacity": ("gpt", f"{ROUTED} --moe-expert-capacity-factor 0.7", ""),
    "experts' bias": (
        "gpt",
        f"{ROUTED} --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-input-jitter-eps 0.1",
        f"{EXPERT} --moe-token-dispatcher-type alltoall",
    ),
    "muon": ("gpt", "--optimizer muon --muon-fp32-matmul-prec high", "--zero-stage 1"),
    "lora": ("gpt", f"{LLAMA} --lora-rank 4 --lora-dropout 0.2", "--zero-stage 1"),
    "sft": ("sft", "", ""),
    "sft of a hybrid": ("sft mamba", f"{HYBRID} --position-embedding-type none", ""),
}
FORMS = {
    "a sum and a count": ("own", "--form packed", ""),
    "a mean over the rank's part": ("own", "--form mean", ""),
    "a mean over the ranks": ("own", "--form summed mean", ""),
    "a mean over the ranks of whole rows": ("own", "--form whole summed mean", ""),
    "a sum over the ranks": ("own", f"{EXPERTS} {PER_TOKEN} --form summed", ""),
    "per token, with padding": ("own", f"{EXPERTS} {PER_TOKEN} --form padded", ""),
    "labels shift before the cut": ("own", f"{MTP} {PER_TOKEN} --form packed", ""),
    "logits": ("own", "--form logits", ""),
    "logits of documents": ("own", "--form logits packed", ""),
    "a cut of the script's own": ("own", "--form own-cut", ""),
    "Mamba's state ends with its document": ("own", f"{HYBRID} --form packed", ""),
    "a hook on Mamba's convolution": ("own", f"{HYBRID} --form packed hook", ""),
    "a layer that mixes tokens": ("own", "--form whole padded layer", ""),
    "a rank without tokens": ("own", f"{HYBRID}E --num-layers 3 {EXPERTS} --form whole one-token", ""),
}
ON_FOUR_RANKS = {
    "tensor": ("gpt", PACKED, TENSOR),
    "sequence": ("gpt", f"{LLAMA} --seq-length 15", SEQUENCE),
    "pipeline": ("gpt", f"{PACKED} {MTP}", PIPELINE),
    "interleaved": ("glm", f"{GLM} --num-layers 4", f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1"),
    "a later stage without tokens": ("own", "--form sparing packed", PIPELINE),
    "data": ("own", "--form mean", "--zero-stage 2"),
    "data, per token": (
        "own",
        f"{ROUTED} --moe-aux-loss-coeff 0.5 {PER_TOKEN} --form padded",
        f"{EXPERT} --zero-stage 1",
    ),
    "hybrid with sequence": ("mamba", f"{HYBRID} {PACKED}", f"{SEQUENCE} {RECOMPUTE}"),
    "latent attention with sequence": ("gpt", f"{MLA} {MTP}", SEQUENCE),
    "experts with sequence": ("gpt", EXPERTS, f"{SEQUENCE} {EXPERT} --moe-token-dispatcher-type alltoall"),
    "more ranks than heads": ("gpt", f"{LLAMA} --num-attention-heads 2", "--context-parallel-size 4"),
    "more ranks than Mamba's groups": ("mamba", HYBRID, "--context-parallel-size 4"),
    "sft on four": ("sft", "", "--context-parallel-size 4"),
}


def comparison(script, flags, layout, folder, extra):
    if script == "own":
        path, base = OWN_SCRIPT, words(MODEL, RUN, "--tokenizer-type NullTokenizer --vocab-size 64 --device cpu")
    elif script.startswith("sft"):
        chats = write_lines(folder / "chat.jsonl", map(conversation, range(12)))
        sft = (
            "--sft --tokenizer-type ByteTokenizer --chat-template basic --seq-length 127 --max-position-embeddings 127"
        )
        path, base = script_of(script[4:] or "gpt"), words(MODEL, RUN, sft, "--device cpu --data-path", chats)
    else:
        path, base = script_of(script), TINY
    return Comparison(path, words(base, COMMON, extra, flags), f"--context-parallel-size 2 {layout}")


def assert_all_match(cases, ranks, folder, extra="", steps=2):
    comparisons = [comparison(*case, folder, extra) for case in cases.values()]
    found = compare_layouts(comparisons, ranks, steps=steps)
    assert {name: differences[:3] for name, differences in zip(cases, found, strict=True) if differences} == {}


@needs_mpi
def test_each_feature_and_each_form_of_script_matches_one_process(tmp_path):
    assert_all_match(FEATURES | FORMS, 2, tmp_path)


@needs_mpi
@pytest.mark.long
def test_each_other_layout_matches_one_process(tmp_path):
    assert_all_match(ON_FOUR_RANKS, 4, tmp_path)


@needs_mpi
@pytest.mark.long
def test_fp8_has_the_loss_and_the_gradient_norm_of_one_process(tmp_path):
    """Each rank scales its own tokens, so single elements of the gradient round differently."""
    fp8, recipes = "--bf16 --fp8-format hybrid --hidden-size 128", ("delayed", "tensorwise", "blockwise")
    comparisons = [comparison("gpt", f"--fp8-recipe {name}", "--zero-stage 1", tmp_path, fp8) for name in recipes]
    for differences in compare_layouts(comparisons, 2, tolerance=2e-3):
        assert [line for line in differences if "the gradient of" not in line] == []


@needs_mpi
@pytest.mark.long
def test_a_loss_multiplied_by_the_number_of_ranks_is_refused(tmp_path):
    with pytest.raises(AssertionError, match="loss_func returns 2 times the loss that it reports"):
        assert_all_match({"": ("own", "--form summed mean multiplied", "")}, 2, tmp_path)


@needs_gpu_ranks
@pytest.mark.cuda
@pytest.mark.long
def test_gpu_ranks_match_one_process(tmp_path):
    names = "one key head and an odd length", "glm", "hybrid with one group", "experts", "a rank without tokens"
    assert_all_match({name: (FEATURES | FORMS)[name] for name in names}, 2, tmp_path, "--device cuda", steps=1)
