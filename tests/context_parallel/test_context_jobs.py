"""What a context-parallel job does besides its steps: evaluation, checkpoints, generation, errors and `megac plan`."""

import io
import json
import re
import subprocess
import sys
from contextlib import redirect_stdout

import numpy as np
import pytest
from support.jobs import TINY, curve, train, words
from support.ranks import needs_mpi, on_ranks

import megac
from megac import mpu
from megac.flags import parse_args
from megac.model import GPTModel, ModelConfig
from megac.utils import get_batch_on_this_cp_rank

JOB = (
    "--adam-eps 1e-2 --lr-decay-iters 4 --eod-mask-loss --eval-iters 2 --eval-interval 2 --position-embedding-type rope"
)
CONTEXT = "--context-parallel-size 2"
LONG = "--seq-length 512 --position-embedding-type rope --max-position-embeddings 512 --train-iters 2"
KEYS = "iteration", "lm loss", "grad norm"


def validation_losses(*flags):
    with redirect_stdout(io.StringIO()) as log:
        train(JOB, *flags)
    return [float(loss) for loss in re.findall(r"lm loss value: (\S+)", log.getvalue())]


def message_of(function):
    with pytest.raises((ValueError, RuntimeError)) as raised:
        function()
    return str(raised.value)


def on_each_of_two_ranks(folder):
    found = {"validation": validation_losses(CONTEXT, "--zero-stage 1 --save-interval 2 --save", folder)}
    found["resumed"] = train(JOB, CONTEXT, "--ckpt-step 2 --load", folder / "alone").history
    found["peak"] = train(LONG, CONTEXT).history[-1]["peak bytes"]
    mpu.initialize_model_parallel(context_parallel_size=2)
    found["text"] = generated(folder)
    columns = np.arange(8)[None]
    batch = {"tokens": columns, "position_ids": np.stack([columns, 10 + columns], 1), "attention_mask": None}
    found["part"] = {key: np.asarray(x).tolist() for key, x in get_batch_on_this_cp_rank(batch).items()}
    model = GPTModel(
        ModelConfig(num_layers=1, hidden_size=8, num_attention_heads=1, vocab_size=32, max_position_embeddings=8)
    )
    found["samples"] = message_of(lambda: model(columns + mpu.get_context_parallel_rank(), None, np.ones((1, 8))))
    model.decoder.layers[0].register_forward_pre_hook(lambda layer, inputs: inputs[1].starts)
    found["starts"] = message_of(lambda: model(columns))
    return found


def generated(folder):
    return megac.generate(megac.load(folder), [[1, 2, 3]], 5)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    alone = train(JOB, "--save-interval 2 --save", folder / "alone").history
    return folder, alone, on_ranks(2, on_each_of_two_ranks, folder)


@needs_mpi
def test_evaluation_gives_the_losses_of_one_process(runs):
    expected = validation_losses()
    assert len(expected) == 4
    np.testing.assert_allclose(runs[2][-1]["validation"], expected, rtol=1e-5)


@needs_mpi
def test_a_job_resumes_under_another_context_size(runs):
    folder, alone, (first, _) = runs
    for resumed in first["resumed"], train(JOB, "--ckpt-step 2 --load", folder).history:
        np.testing.assert_allclose(curve(resumed, KEYS), curve(alone, KEYS)[2:], rtol=1e-5)


@needs_mpi
def test_its_checkpoint_generates_the_same_text_with_and_without_the_ranks(runs):
    folder, _, ranks = runs
    assert ranks[0]["text"] == ranks[1]["text"] == generated(folder)


@needs_mpi
def test_get_batch_on_this_cp_rank_takes_a_chunk_from_each_end(runs):
    for found, own in zip(runs[2], ([0, 1, 6, 7], [2, 3, 4, 5]), strict=True):
        positions = [[own, [10 + column for column in own]]]
        assert found["part"] == {"tokens": [own], "position_ids": positions, "attention_mask": None}


@needs_mpi
def test_what_would_train_wrongly_is_refused(runs):
    for found in runs[2]:
        assert "give all ranks the same samples" in found["samples"]
        assert "batch.starts needs all the tokens" in found["starts"]


@needs_mpi
def test_the_plan_has_the_peak_and_the_traffic(runs):
    command = [sys.executable, "-m", "megac", "plan", "gpt", "--json", *words(TINY, LONG, CONTEXT)]
    job = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["job"]
    assert (job["context"], job["data"]) == (2, 1)
    assert job["stages"]["0"]["peak"] == pytest.approx(runs[2][0]["peak"], rel=0.1)
    # Rank 0 sends a quarter of the keys and values twice, and the gradients of half. The rest is the tokens' losses.
    samples, layers, row_bytes = 4, 2, 2 * 32 * 4
    assert job["stages"]["0"]["sent"]["context"] == pytest.approx(samples * layers * 512 * row_bytes, rel=0.02)


def test_mamba_needs_a_head_for_each_rank():
    flags = words(TINY, "--hybrid-layer-pattern M* --mamba-head-dim 32 --mamba-num-groups 1 --context-parallel-size 4")
    with pytest.raises(megac.InputError, match=r"Mamba's 2 heads do not divide .* --context-parallel-size 4"):
        parse_args(flags, args_defaults={"hybrid_stack": True}, world_size=4)
