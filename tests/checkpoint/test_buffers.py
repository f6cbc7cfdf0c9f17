"""Buffers in checkpoints and state dicts."""

import os

import numpy as np
import pytest
from support.ranks import needs_mpi, on_ranks

import megac
from megac import InputError, checkpoint, mpu, nn


def model_with(**buffers):
    model = nn.Sequential(nn.Linear(2, 2))
    for name, value in buffers.items():
        model[0].register_buffer(name, None if value is None else megac.tensor(value), persistent=name != "scratch")
    return model


def values(model):
    return {name: buffer.tolist() for name, buffer in model.named_buffers()}


@pytest.mark.parametrize("through", ["checkpoint", "state_dict"])
def test_buffers_are_saved_by_default(tmp_path, device, through):
    model = model_with(mean=[0.0], count=0, late=None, unset=None, scratch=[5.0])
    model[0].mean, model[0].count, model[0].late = model[0].mean + 2, model[0].count + 3, megac.tensor([True])
    fresh = model_with(mean=[0.0], count=0, late=None, unset=None, scratch=[1.0])
    if through == "checkpoint":
        checkpoint.save(tmp_path, 1, model)
        checkpoint.find(tmp_path).load_weights(fresh)
    else:
        fresh.load_state_dict(model.state_dict())
    assert values(fresh) == {"0.mean": [2], "0.count": 3, "0.late": [True], "0.scratch": [1]}


def test_a_buffer_that_the_checkpoint_lacks_keeps_its_value(tmp_path):
    checkpoint.save(tmp_path, 1, model_with())
    checkpoint.find(tmp_path).load_weights(model := model_with(mean=[4.0]))
    assert values(model) == {"0.mean": [4]}


def test_a_buffer_of_another_shape_is_refused_and_nothing_changes(tmp_path):
    checkpoint.save(tmp_path, 1, model_with(first=[1.0], mask=[1.0]))
    model = model_with(first=[0.0], mask=[0.0, 0.0])
    before = model.state_dict()
    with pytest.raises(InputError, match=r"buffer/0\.mask is \[1\], but the model's is \[2\]"):
        checkpoint.find(tmp_path).load_weights(model)
    np.testing.assert_equal(model.state_dict(), before)


def save_and_load_across_layouts(folder):
    rank, found = int(os.environ["RANK"]), []
    for name, saving, loading in (("a", 1, 1), ("b", 2, 2), ("c", 1, 2), ("d", 2, 1)):
        mpu.initialize_model_parallel(saving)
        checkpoint.save(folder / name, 1, model_with(same=7, own=rank + 1))
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(loading)
        try:
            checkpoint.find(folder / name).load_weights(model := model_with(same=0, own=0))
            found.append(tuple(values(model).values()))
        except InputError as error:
            found.append("0.own was saved with different values on different ranks" in str(error))
        mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(context_parallel_size=2)
    checkpoint.save(folder / "e", 1, model_with(same=7, own=rank + 1))
    checkpoint.find(folder / "e").load_weights(model := model_with(same=0, own=0))
    assert tuple(values(model).values()) == (7, rank + 1)
    return found


@needs_mpi
def test_each_rank_gets_its_own_buffer_back(tmp_path):
    """Under another layout, all get data-parallel rank 0's buffer, and one that differs by TP rank is refused."""
    assert on_ranks(2, save_and_load_across_layouts, tmp_path) == [[(7, own), (7, own), (7, 1), True] for own in (1, 2)]
