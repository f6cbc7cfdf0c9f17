"""A fine-tune may drop a checkpoint's depths of multi-token prediction, or add new ones."""

import numpy as np
import pytest
from support.jobs import train
from support.ranks import needs_mpi, on_ranks

GPT = "--position-embedding-type rope --num-experts 4 --moe-router-score-function sigmoid"
GPT += " --moe-router-enable-expert-bias"
HYBRID = "--position-embedding-type none --mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2"
SPARSE_DEPTH = f"{HYBRID} --hybrid-layer-pattern M-/*-/E --mtp-num-layers 2 --num-experts 4"
STILL = "--train-iters 1 --lr 0 --min-lr 0 --moe-router-bias-update-rate 0"
INHERIT = "--use-checkpoint-args"


def depths_of(weights):
    return len({name.split(".")[2] for name in weights if name.startswith("mtp.")})


@pytest.mark.parametrize(
    "family, first, second, kept, depths",
    [
        ("gpt", f"{GPT} --mtp-num-layers 2", f"{INHERIT} --mtp-num-layers 0", 0, 0),
        ("gpt", f"{GPT} --mtp-num-layers 2", f"{GPT} --mtp-num-layers 1", 1, 1),
        ("gpt", f"{GPT} --mtp-num-layers 1", f"{INHERIT} --mtp-num-layers 2", 1, 2),
        ("mamba", SPARSE_DEPTH, f"{INHERIT} --mtp-num-layers 1", 1, 1),
        ("mamba", SPARSE_DEPTH, f"{INHERIT} --hybrid-layer-pattern M-/*-/M/M", 1, 3),
    ],
)
def test_the_common_depths_are_loaded(tmp_path, capsys, family, first, second, kept, depths):
    before = train(first, "--train-iters 1 --save", tmp_path, family=family)[0].state_dict()
    model, (step,) = train(second, STILL, "--pretrained-checkpoint", tmp_path, family=family)
    after, log = model.state_dict(), capsys.readouterr().out
    assert depths_of(after) == sum(key.startswith("mtp_") for key in step) == depths
    assert ("without its MTP" in log, "random weights for MTP" in log) == (depths_of(before) > kept, depths > kept)
    for name in before.keys() & after.keys():
        is_loaded = not name.startswith("mtp.") or int(name.split(".")[2]) < kept
        assert np.array_equal(after[name], before[name]) == is_loaded, name


@pytest.mark.parametrize("flags, message", [(GPT, r"mtp_num_layers 1 \(not 2\)"), (INHERIT, "--finetune lets them")])
def test_a_resumed_job_keeps_its_depths(tmp_path, flags, message):
    train(GPT, "--mtp-num-layers 1 --exit-interval 1 --save", tmp_path)
    with pytest.raises(ValueError, match=message):
        train(flags, "--mtp-num-layers 2 --load", tmp_path)


def first_losses(folder, flags):
    _, history = train(INHERIT, "--mtp-num-layers 2 --train-iters 2 --pretrained-checkpoint", folder, flags)
    return [step[key] for step in history for key in ("lm loss", "mtp_1 loss", "mtp_2 loss")]


@needs_mpi
@pytest.mark.long
@pytest.mark.parametrize(
    "layout", ["--pipeline-model-parallel-size 2", "--zero-stage 3", "--expert-model-parallel-size 2"]
)
def test_a_new_depth_starts_alike_on_any_layout(tmp_path, layout):
    train(GPT, "--mtp-num-layers 1 --train-iters 1 --save", tmp_path)
    found = on_ranks(2, first_losses, tmp_path, layout)
    np.testing.assert_allclose(found[-1], first_losses(tmp_path, ""), rtol=1e-4)
