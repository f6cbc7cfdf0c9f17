"""Collectives on real ranks: MPI on the CPU, and NCCL in the simulator."""

from collections import Counter

import numpy as np
import pytest
from support.ranks import needs_mpi, on_ranks
from support.simulator import needs_gpu_ranks

import megac
from megac import mpu, tensor_parallel
from megac.distributed.comm import Collective, ProcessGroup, TensorMapping
from megac.training.dry_run import FakeCommunicator

DTYPES = (megac.float32, megac.bfloat16, megac.float16, megac.int64)


def run_collectives():
    mpu.initialize_model_parallel(2, 2)
    world, found = mpu.get_world_group(), {}
    groups = mpu.get_tensor_model_parallel_group(), mpu.get_pipeline_model_parallel_group(), mpu.get_embedding_group()
    found["groups"] = [group.ranks for group in groups]
    for dtype in DTYPES:
        x = megac.tensor([world.rank, 1]).to(dtype)
        results = world.all_reduce(x), world.all_reduce(x, "max"), world.all_gather(x), world.broadcast(x, 2)
        assert all(result.dtype == dtype for result in results)
        found[np.dtype(dtype).name] = [result.tolist() for result in results]
    found["objects"] = world.all_gather_object("é" * world.rank * 5)
    data = {"text": np.full((2, 3), world.rank)} if groups[0].rank == 0 else None
    found["data"] = mpu.broadcast_data(["text"], data, megac.int64)["text"].tolist()
    with tensor_parallel.get_cuda_rng_tracker().fork():
        found["forked"] = megac.randn(1).item()
    found["common"] = megac.randn(1).item()

    mpu.initialize_model_parallel(context_parallel_size=2, expert_model_parallel_size=2)
    groups = mpu.get_context_parallel_group(), mpu.get_data_parallel_group(True), mpu.get_expert_data_parallel_group()
    found["context and experts"] = [group.all_gather_object(world.rank) for group in groups]
    return found


@needs_mpi
def test_collectives_on_four_ranks():
    results = on_ranks(4, run_collectives)
    for rank, found in enumerate(results):
        first = rank // 2 * 2
        neighbors, strided = [first, first + 1], [rank % 2, rank % 2 + 2]
        assert found["groups"] == [neighbors, strided, strided]
        for dtype in ("float32", "bfloat16", "float16", "int64"):
            assert found[dtype] == [[6, 4], [3, 1], [0, 1, 1, 1, 2, 1, 3, 1], [2, 1]]
        assert found["objects"] == ["é" * 5 * n for n in range(4)]
        assert found["data"] == [[first] * 3] * 2
        assert found["context and experts"] == [neighbors, [0, 1, 2, 3], strided]
    assert results[0]["forked"] != results[1]["forked"]
    assert results[0]["common"] == results[1]["common"]


def all_inputs(ranks):
    """Indexed by [sender, receiver, row, column]. The values are small enough to be exact in bf16."""
    return np.arange(ranks * ranks * 6).reshape(ranks, ranks, 2, 3)


def all_to_all_results(group, device):
    values = all_inputs(group.size)[group.rank].reshape(-1, 3)
    results = [group.all_to_all(megac.tensor(values).to(dtype).to(device)) for dtype in DTYPES]
    assert [result.dtype for result in results] == list(DTYPES)
    results.append(group.host_group().all_to_all(megac.tensor(values).to("cpu")))

    x = megac.tensor(values).float().to(device).requires_grad_()
    results.append(y := tensor_parallel.all_to_all(group, x))
    (y * y * (group.rank + 1)).sum().backward()

    with pytest.raises(ValueError, match=f"got 7 rows, expected a multiple of the {group.size} ranks"):
        tensor_parallel.all_to_all(group, megac.zeros(7, 6))
    assert group.all_to_all(megac.zeros(0, 3)).shape == (0, 3)
    return group.rank, group.size, [result.tolist() for result in results], x.grad.tolist()


def run_all_to_all(device):
    """In the world of three ranks, and in the group of its first and last."""
    megac.set_device(device)
    mpu.initialize_model_parallel()
    world = mpu.get_world_group()
    return [all_to_all_results(group, device) for group in (world, world.split([0, 1, 0])) if group.size > 1]


@pytest.mark.parametrize(
    "backend_device",
    [pytest.param("cpu", marks=needs_mpi), pytest.param("cuda", marks=[needs_gpu_ranks, pytest.mark.cuda])],
)
def test_all_to_all_and_its_gradient_on_two_and_three_ranks(backend_device):
    cases = [case for cases in on_ranks(3, run_all_to_all, backend_device) for case in cases]
    assert [case[:2] for case in cases] == [(0, 3), (0, 2), (1, 3), (2, 3), (1, 2)]
    for rank, size, results, gradient in cases:
        inputs, receivers_factor = all_inputs(size), np.arange(1, size + 1)[:, None, None]
        assert results == [inputs[:, rank].reshape(-1, 3).tolist()] * 6
        assert gradient == (2 * inputs[rank] * receivers_factor).reshape(-1, 3).tolist()


def test_all_to_all_in_one_process_returns_its_input():
    world, x = mpu.get_world_group(), megac.randn(3, 2)
    assert world.all_to_all(x).tolist() == tensor_parallel.all_to_all(world, x).tolist() == x.tolist()


class HostFakeCommunicator(FakeCommunicator):
    def info(self):
        return self.rank, self.size, False


def test_a_fake_all_to_all_counts_the_chunks_for_other_ranks():
    sent = Counter()
    ProcessGroup.from_communicator(HostFakeCommunicator(1, 4, sent, "expert"), 0).all_to_all(megac.zeros(8, 5))
    assert sent == {"expert": 6 * 5 * 4}


def test_bad_arguments_are_refused_before_anything_is_sent():
    sent, x = Counter(), megac.zeros(3)
    group = ProcessGroup.from_communicator(HostFakeCommunicator(0, 2, sent), 0)
    with pytest.raises(ValueError, match=r"cannot turn float32 \[3\] into float32 \[2\]"):
        group.start(Collective.ALL_REDUCE_SUM, megac.zeros(2), x)
    with pytest.raises(ValueError, match=r"2 ranks cannot turn float32 \[3\] into float32 \[3\]"):
        group.start(Collective.ALL_TO_ALL, megac.zeros(3), x)
    with pytest.raises(ValueError, match=r"got shape \(3, 2\), expected a first axis that 2 ranks divide"):
        group.all_to_all(megac.zeros(3, 2))
    with pytest.raises(ValueError, match="all-to-all must not overlap"):
        group.start(Collective.ALL_TO_ALL, both := megac.zeros(4), both)
    with pytest.raises(ValueError, match="cannot be the backward of"):
        group.apply_mapping(x, TensorMapping.ALL_GATHER, TensorMapping.ALL_TO_ALL)
    assert not sent
