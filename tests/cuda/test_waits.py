"""In the example scripts' steps, the host runs ahead of the GPU and synchronizes with it once."""

import pytest
from support.jobs import example, train
from support.ranks import on_ranks
from support.simulator import needs_gpu_ranks, needs_simulator, take_counts

import megac

pytestmark = [pytest.mark.cuda, needs_simulator]

FAMILIES = {
    "gpt": "--reset-attention-mask --eod-mask-loss --calculate-per-token-loss --fp16",
    "glm": "--seq-length 64 --max-position-embeddings 64 --length-per-sample 48 --position-embedding-type rotary",
    "mamba": "--mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2 --hybrid-override-pattern M*",
}


def waits_in_step_2(family, *flags):
    """The host's waits between the micro-batches of step 2, and those from its last until step 3 starts."""
    forward_step, waits = example(family)["forward_step"], {0: [], 1: [], 2: []}

    def counted(*args):
        waits[megac.get_args().curr_iteration].append(take_counts().get("waits for kernels", 0))
        return forward_step(*args)

    job = "--device cuda --train-iters 3 --micro-batch-size 1 --global-batch-size 4"
    train(job, FAMILIES[family], *flags, family=family, forward_step=counted)
    return sum(waits[1][1:]), waits[2][0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_waits_once_at_its_end(family):
    assert waits_in_step_2(family) == (0, 1)


def under_each_layout():
    layouts = "--tensor-model-parallel-size 2 --sequence-parallel", "--pipeline-model-parallel-size 2", "--zero-stage 3"
    return [waits_in_step_2("gpt", layout) for layout in layouts]


@needs_gpu_ranks
def test_a_step_on_two_ranks_waits_once_at_its_end():
    assert on_ranks(2, under_each_layout) == [[(0, 1)] * 3] * 2
