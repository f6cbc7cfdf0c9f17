"""cudaFree and a kernel's first launch wait for every pending transfer. No pipeline may deadlock on that."""

import pytest
from support.jobs import curve, example, train
from support.ranks import on_ranks
from support.simulator import needs_gpu_ranks, needs_simulator

import megac
from megac.distributed import backends

pytestmark = [pytest.mark.cuda, needs_gpu_ranks]

WAITS = {
    "free": megac.empty_cache,
    "first launch": lambda: megac.ones(4).sum(),
    "new GEMM": lambda: megac.ones(64, 16) @ megac.ones(16, 64),
}


def send_before_receiving(wait):
    """Both ranks send, and would receive after the wait."""
    megac.set_device("cuda")
    pair = backends.init_world(120)
    x = megac.ones(4)
    megac.ones(1 << 20)  # leaves a segment in the cache
    with pair.with_timeout(1):
        request = pair.isend(x, 1 - pair.rank)
    WAITS[wait]()
    pair.recv(megac.ones(4), 1 - pair.rank)
    pair.wait(request)


@needs_simulator
@pytest.mark.parametrize("wait", ["free", "first launch", pytest.param("new GEMM", marks=pytest.mark.long)])
def test_the_simulator_shows_the_deadlock_and_the_deadline_ends_it(monkeypatch, wait):
    """Nothing has waited for the send yet, and cudaEventQuery blocks for as long as the main thread does."""
    monkeypatch.setenv("MEGAC_CUDA_UNCACHED", "0")
    with pytest.raises(AssertionError, match="no answer within 1 s in send among ranks 0, 1"):
        on_ranks(2, send_before_receiving, wait)


def with_new_shapes(ranks, chunks, micro_batches, flags):
    """Each forward pass runs a GEMM of a new shape, as unpadded batches do."""
    forward_step, rows = example()["forward_step"], iter(range(64, 1000))

    def forward_step_with_new_gemm(*args):
        results = forward_step(*args)
        megac.ones(next(rows), 16) @ megac.ones(16, 16)
        return results

    job = f"--num-layers {ranks * chunks} --pipeline-model-parallel-size {ranks} --hidden-size 16 --seq-length 8"
    job += f" --device cuda --train-iters 2 --eval-iters 1 --micro-batch-size 1 --global-batch-size {micro_batches}"
    job += " --distributed-timeout-minutes 1" + (flags or " --num-layers-per-virtual-pipeline-stage 1" * (chunks > 1))
    return curve(train(job, forward_step=forward_step_with_new_gemm).history)


LONG_SHAPES = [
    *((*shape, "") for shape in [(2, 1, 4), (3, 2, 6), (4, 1, 6), (3, 2, 7)]),
    (2, 2, 5, " --num-virtual-stages-per-pipeline-rank 2 --microbatch-group-size-per-virtual-pipeline-stage 3"),
    (3, 2, 4, " --pipeline-model-parallel-layout Ett|tt||tt|m|L --mtp-num-layers 1 --position-embedding-type rope"),
]


@pytest.mark.parametrize(
    "ranks, chunks, micro_batches, flags",
    [(2, 2, 5, ""), *(pytest.param(*shape, marks=pytest.mark.long) for shape in LONG_SHAPES)],
)
def test_a_pipeline_may_wait_for_the_whole_gpu_at_any_moment(monkeypatch, ranks, chunks, micro_batches, flags):
    """Without the caching allocator, and with NCCL running one transfer at a time, the results stay the same."""
    found = []
    for setting in "01":
        for name in ("MEGAC_CUDA_UNCACHED", "NCCL_LAUNCH_ORDER_IMPLICIT"):
            monkeypatch.setenv(name, setting)
        found += on_ranks(ranks, with_new_shapes, ranks, chunks, micro_batches, flags)
    assert len(found[0]) == 2
    assert all(other == found[0] for other in found)
