import json
import math
from pydoc_data.topics import topics

import numpy as np
import pytest
from support.jobs import TINY, curve, example, train, words
from support.ranks import needs_mpi

from megac import checkpoint, get_args
from megac.commands.pretrain import script_of
from megac.glm import GLMTokenizer
from megac.testing import check_layout

TASKS = ("bert loss", "gpt loss", "sentence loss", "multitask loss")
KEYS = ("iteration", "lm loss", "grad norm", *TASKS)
JOB = """--tokenizer-type ByteTokenizer --num-layers 2 --hidden-size 32 --num-attention-heads 2 --ffn-hidden-size 32
    --deepnorm --glu-activation geglu --position-embedding-type rotary --shrink-embedding-gradient-alpha 0.5
    --seq-length 64 --length-per-sample 48 --aggregated-samples-per-sequence 2 --gpt-prob 0.3 --sent-prob 0.4
    --multitask-ratio 0.2 --split 9,1 --micro-batch-size 4 --global-batch-size 8 --train-iters 4 --lr 1e-2
    --lr-decay-style constant --eval-iters 0 --log-interval 1 --device cpu"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Flags for all four tasks, on the prose of Python's reference manual."""
    folder, text = tmp_path_factory.mktemp("glm"), topics["execmodel"] + topics["objects"] + topics["types"]
    np.frombuffer(text.encode(), np.uint8).astype(np.int32).tofile(folder / "text.bin")
    lines = (line.split() for line in text.splitlines() if len(line.split()) > 4)
    pairs = ({"prompt": " ".join(line[:2]), "answer": " ".join(line[2:4])} for line in lines)
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return words(JOB, "--data-path", folder / "text", "--multitask-data-path", folder / "pairs.jsonl")


def train_glm(job, *flags, **replaced):
    return train(*flags, family="glm", base=job, **replaced)[1]


def curriculum(folder, lengths, last_steps):
    schedule = {"schedule_type": "fixed_discrete", "schedule_config": {"difficulty": lengths, "max_step": last_steps}}
    bounds = {"enabled": True, "curriculum_type": "seqlen", "min_difficulty": 1, "max_difficulty": 64}
    (folder / "ds.json").write_text(json.dumps({"curriculum_learning": bounds | schedule}))
    return ["--deepspeed_config", folder / "ds.json"]


def test_every_tasks_loss_falls_on_real_text(job):
    history = train_glm(job, "--train-iters 120 --micro-batch-size 16 --global-batch-size 16 --log-interval 20")
    for task in TASKS:
        assert history[-1][task] < 3.5, task
        assert history[-1][task] < history[1][task], task


@pytest.mark.parametrize(
    "flags",
    [
        "--rotary-embedding-2d --greedily-aggregate-multitask --calculate-per-token-loss",
        "--position-embedding-type absolute --max-position-embeddings 64 --bf16 --shrink-embedding-gradient-steps 1 3",
    ],
)
def test_recomputed_and_resumed_runs_are_identical(job, tmp_path, flags):
    flags += " --skip-train-iteration-range 2-3"
    expected = curve(train_glm(job, flags), KEYS)
    assert curve(train_glm(job, flags, "--checkpoint-activations"), KEYS) == expected
    parts = [train_glm(job, flags, "--exit-interval 2 --save", tmp_path, "--load", tmp_path) for _ in range(2)]
    assert curve(parts[0], KEYS) + curve(parts[1], KEYS) == expected
    tokenizer = checkpoint.find(tmp_path).tokenizer()
    assert (type(tokenizer), tokenizer.ids.mask) == (GLMTokenizer, 257)


def test_cuda_matches_the_cpu_and_recomputes_identically(cuda, job):
    flags = "--train-iters 2 --global-batch-size 4 --num-layers 1 --rotary-embedding-2d"
    on_cpu, on_cuda = (curve(train_glm(job, flags, "--device", name), KEYS) for name in ("cpu", cuda))
    np.testing.assert_allclose(np.array(on_cuda, float), np.array(on_cpu, float), rtol=1e-4)
    assert curve(train_glm(job, flags, "--device cuda --checkpoint-activations"), KEYS) == on_cuda


def test_a_tasks_loss_is_the_mean_over_its_samples_at_any_micro_batch_size(job):
    alone, together = (train_glm(job, "--train-iters 1 --micro-batch-size", size)[0] for size in (1, 8))
    present = [task for task in TASKS if task in alone]
    assert len(present) > 1
    assert [together[task] for task in present] == pytest.approx([alone[task] for task in present], rel=1e-5)


def test_skipped_iteration_ranges_advance_the_data_but_not_the_iteration(job):
    frozen = "--lr 0 --hidden-dropout 0 --attention-dropout 0 --train-iters"
    losses = [record["lm loss"] for record in train_glm(job, frozen, 5)]
    skipping = train_glm(job, frozen, 3, "--skip-train-iteration-range 2-3")
    assert curve(skipping, KEYS[:2]) == [(1, losses[0]), (2, losses[3]), (3, losses[4])]


def test_a_curriculum_truncates_training_sequences_but_not_evaluation(job, tmp_path, capsys):
    script, widths = example("glm"), []

    def forward_step(iterator, model):
        losses, loss_func = script["forward_step"](iterator, model)
        widths.append((losses.size(1), get_args().curriculum_seqlen))
        return losses, loss_func

    flags = "--train-iters 3 --global-batch-size 4 --eval-iters 1 --eval-interval 2 --rotary-embedding-2d"
    history = train_glm(job, flags, curriculum(tmp_path, [1, 24, 40], [1, 2]), forward_step=forward_step)
    assert widths == [(width, width) for width in (1, 24, 64, 40, 64)]
    assert ("lm loss" in history[0], history[0]["grad norm"]) == (False, 0), "Part B never starts in column 0"
    assert math.isfinite(history[2]["lm loss"])
    assert "where GLM's scored tokens lie" in capsys.readouterr().out


def test_gpt_follows_a_curriculum_too(tmp_path):
    short, whole = (train(flags, base=TINY)[1][0]["lm loss"] for flags in (curriculum(tmp_path, [4, 16], [1]), []))
    assert short != whole == pytest.approx(short, rel=0.05)


def test_data_without_a_task_type_or_lengths_gives_the_same_losses(job):
    script = example("glm")

    def forward_step(iterator, model):
        batch = {key: value for key, value in next(iterator).items() if key not in ("task_type", "slot_lengths")}
        assert script["process_data"](batch)[5:] == (None,)
        return script["forward_step"](iter([batch]), model)

    plain, expected = train_glm(job, forward_step=forward_step), train_glm(job)
    assert curve(plain, KEYS[:3]) == [pytest.approx(step, rel=1e-4) for step in curve(expected, KEYS[:3])]
    assert not set(TASKS) & set(plain[0])


def test_a_resumed_job_warns_when_the_data_order_changes(job, tmp_path, capsys):
    for flags, has_changed in (("", False), ("", False), ("--data-shuffle-seed 1", True)):
        train_glm(job, "--exit-interval 1 --save", tmp_path, "--load", tmp_path, flags)
        assert ("order of the training data has changed" in capsys.readouterr().out) == has_changed


@needs_mpi
def test_each_pipeline_stage_uses_its_micro_batchs_own_mask(job):
    """Two stages, recomputation and four micro-batches. ZeRO's stage 3 works with a pipeline too.

    Each stage has two layers, because in the model's last layer a causal mask changes no token that has a loss.
    """
    layout = "--pipeline-model-parallel-size 2 --checkpoint-activations --zero-stage 3"
    flags = words(job, "--num-layers 4 --micro-batch-size 2 --rotary-embedding-2d")
    check_layout(script_of("glm"), flags, layout, ranks=2)
