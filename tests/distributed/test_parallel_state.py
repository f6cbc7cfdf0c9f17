"""The rank grid and its groups, compared with Megatron's, on fake communicators."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from support.jobs import MEGATRON

from megac import mpu
from megac._C import ParallelState
from megac.distributed.comm import GroupName, ProcessGroup, set_parallel_state
from megac.training.dry_run import FakeCommunicator

DENSE = {
    "tp": GroupName.TENSOR,
    "cp": GroupName.CONTEXT,
    "dp": GroupName.DATA,
    "pp": GroupName.PIPELINE,
    "dp-cp": GroupName.DATA_WITH_CONTEXT,
    "tp-pp": GroupName.MODEL,
}
EXPERT = {"tp": GroupName.EXPERT_TENSOR, "ep": GroupName.EXPERT, "dp": GroupName.EXPERT_DATA}


def fake_world(rank, size):
    return ProcessGroup.from_communicator(FakeCommunicator(rank, size, Counter()), 0)


def all_states(size, **sizes):
    return [ParallelState(fake_world(rank, size), **sizes) for rank in range(size)]


def rank_lists(states, name):
    groups = [state.group(name) for state in states]
    assert [group.ranks[group.rank] for group in groups] == list(range(len(states)))
    return sorted(map(list, {tuple(group.ranks) for group in groups}))


@pytest.mark.parametrize("case", json.loads((MEGATRON / "rank_groups.json").read_text()))
def test_dense_groups_match_megatrons(case):
    size = case["tp"] * case["cp"] * case["dp"] * case["pp"]
    data_last = case["order"].endswith("dp")
    states = all_states(size, tensor=case["tp"], context=case["cp"], pipeline=case["pp"], data_last=data_last)
    for name, expected in case["groups"].items():
        assert rank_lists(states, DENSE[name]) == sorted(expected)
    pipelines = case["groups"]["pp"]
    ends = [sorted({ranks[0], ranks[-1]}) for ranks in pipelines]
    middles = [[rank] for ranks in pipelines for rank in ranks[1:-1]]
    assert rank_lists(states, GroupName.EMBEDDING) == sorted(ends + middles)


def test_expert_groups_match_megatrons():
    """Megatron lays a second grid over the world, in the order tp-ep-dp-pp or tp-ep-pp-dp, fastest first."""
    size, checked = 24, 0
    for tp, cp, pp, etp, ep, data_last in itertools.product(
        (1, 2), (1, 2), (1, 3), (1, 2, 4), (1, 2, 4), (False, True)
    ):
        if size % (etp * ep * pp) or (data_last and pp > 1 and etp * ep != tp * cp):  # Megatron refuses these
            continue
        sizes = {"tp": etp, "ep": ep, "dp": size // (etp * ep * pp), "pp": pp}
        axes = ["dp", "pp", "ep", "tp"] if data_last else ["pp", "dp", "ep", "tp"]
        grid = np.arange(size).reshape([sizes[axis] for axis in axes])
        states = all_states(size, tensor=tp, context=cp, pipeline=pp, expert=ep, expert_tensor=etp, data_last=data_last)
        for axis, name in EXPERT.items():
            expected = np.moveaxis(grid, axes.index(axis), -1).reshape(-1, sizes[axis])
            assert rank_lists(states, name) == sorted(expected.tolist())
        checked += 1
    assert checked > 100


def test_expert_groups_stay_within_a_pipeline_stage_in_an_order_that_megatron_refuses():
    for state in all_states(16, tensor=2, pipeline=2, expert=4, expert_tensor=1, data_last=True):
        stage = state.group(GroupName.PIPELINE).rank
        assert [state.group(name).size for name in EXPERT.values()] == [1, 4, 2]
        assert {rank // 2 % 2 for name in EXPERT.values() for rank in state.group(name).ranks} == {stage}


@pytest.fixture
def splits(monkeypatch):
    """The names of the communicators that are created."""
    names, split = [], FakeCommunicator.split
    monkeypatch.setattr(FakeCommunicator, "split", lambda *args: names.append(args[2]) or split(*args))
    return names


@pytest.mark.parametrize(
    "sizes, expected",
    [
        ({}, "data"),
        ({"tensor": 8}, "tensor model"),
        ({"tensor": 2, "pipeline": 2}, "tensor data pipeline model embedding"),
        ({"context": 2}, "context data data"),
        ({"tensor": 2, "expert": 2}, "tensor data model expert data expert"),
    ],
)
def test_communicators_are_created_only_where_needed_and_only_once(splits, sizes, expected):
    world = fake_world(5, 8)
    first, second = ParallelState(world, **sizes), ParallelState(world, **sizes)
    assert splits == expected.split()
    assert all(first.group(name) is second.group(name) for name in GroupName)


def test_groups_of_different_names_do_not_share_a_communicator(splits):
    world = fake_world(3, 4)
    forward, backward = (world.split([0, 0, 7, 7], name) for name in ("forward", "backward"))
    assert (forward.ranks, forward.rank, backward.ranks) == ([2, 3], 1, [2, 3])
    assert splits == ["forward", "backward"]
    with pytest.raises(ValueError, match="got 3 colors, expected one for each of 4 ranks"):
        world.split([0, 0, 1])


@pytest.mark.parametrize(
    "sizes, message",
    [
        ({"tensor": 4, "context": 2}, "12 ranks do not divide into tensor 4 x context 2 x pipeline 1"),
        ({"pipeline": 0}, "12 ranks do not divide into tensor 1 x context 1 x pipeline 0"),
        ({"tensor": 2, "expert": 4}, "12 ranks do not divide into expert-tensor 2 x expert 4 x pipeline 1"),
        ({"expert_tensor": 0}, "expert-tensor 0"),
        ({"virtual_pipeline": -1}, "virtual pipeline size is -1"),
    ],
)
def test_bad_sizes_are_refused_before_any_communicator_is_created(splits, sizes, message):
    with pytest.raises(ValueError, match=message):
        ParallelState(fake_world(0, 12), **sizes)
    assert splits == []


def test_mpu_reads_the_current_state():
    state = ParallelState(fake_world(15, 16), 2, 2, 3, context=2, expert=4, expert_tensor=1)
    set_parallel_state(state)
    try:
        assert mpu.get_data_parallel_group().ranks == [11, 15]
        assert mpu.get_data_parallel_group(with_context_parallel=True).ranks == [9, 11, 13, 15]
        assert (mpu.get_data_parallel_rank(True), mpu.get_data_parallel_world_size(True)) == (3, 4)
        assert mpu.get_context_parallel_group().ranks == [13, 15]
        assert mpu.get_expert_model_parallel_group().ranks == [12, 13, 14, 15]
        assert mpu.get_expert_tensor_parallel_group().ranks == [15]
        assert mpu.get_expert_data_parallel_group().ranks == [11, 15]
        with mpu.virtual_stage(2):
            assert state.virtual_rank == mpu.get_virtual_pipeline_model_parallel_rank() == 2
            assert mpu.is_pipeline_last_stage()
        assert not mpu.is_pipeline_last_stage()
    finally:
        mpu.destroy_model_parallel()
    assert not mpu.model_parallel_is_initialized()
    assert mpu.get_virtual_pipeline_model_parallel_rank() is None
