"""Parameters whose shard and replica groups are not the default ones, against one process."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.jobs import TINY, words
from support.models import tiny_gpt
from support.ranks import needs_mpi, on_ranks

import megac
from megac import checkpoint, mpu, nn, optim, zero
from megac.flags import parse_args
from megac.mpu import GroupName, get_group
from megac.training.trainer import Trainer

pytestmark = needs_mpi

EXPERTS, SIZE = 4, 12
SAMPLES = np.random.default_rng(0).normal(size=(4, 4, 3, SIZE)).astype(np.float32)  # by step, and then by rank


def matrix(*shape, **groups):
    return nn.Parameter.described((*shape, SIZE), nn.init.normal(0.3), **groups)


class Layer(nn.Module):
    """A dense matrix, and the two ways to hold experts: stacked in one sharded parameter, and one parameter each."""

    def __init__(self):
        ranks, replicas = get_group(GroupName.EXPERT), {"replica_group": GroupName.EXPERT_DATA}
        self.dense = matrix(SIZE)
        split = nn.Split.evenly(0, (EXPERTS * SIZE,), ranks.size)
        self.stacked = matrix(EXPERTS * SIZE, split=split, shard_group=GroupName.EXPERT, **replicas)
        for number in range(ranks.rank, EXPERTS, ranks.size):
            setattr(self, f"expert{number}", matrix(SIZE, shard_group=GroupName.EXPERT_TENSOR, **replicas))

    def forward(self, x):
        """As if the router sent every token to every expert."""
        routed = get_group(GroupName.EXPERT).all_gather(x)
        inputs = ((x if parameter is self.dense else routed, parameter) for parameter in self.parameters())
        return sum(nn.functional.linear(*pair).tanh().square().sum() for pair in inputs)


def make(zero_stage):
    megac.manual_seed(0)
    model = nn.ModuleList([Layer(), Layer()])
    model.name_parameters()
    return model, optim.AdamW(model, lr=0.01, eps=0.01, clip_grad=1, zero_stage=zero_stage)


def train(model, optimizer, steps, samples):
    """Returns the norms and counts of each step, and the weights. Each rank takes its part of the samples."""
    world, figures = mpu.get_world_group(), []
    for step in steps:
        optimizer.zero_grad()
        for x in SAMPLES[step, world.rank : samples : world.size]:
            sum(layer(megac.tensor(x)) for layer in model).backward()
        figures.append([optimizer.step(1 / samples), optimizer.parameter_norm(), optimizer.count_zero_gradients()])
    return figures, model.state_dict()


def resume(folder, zero_stage, samples):
    model, optimizer = make(zero_stage)
    checkpoint.find(folder).load_weights(model)
    checkpoint.find(folder).load_optimizer(optimizer)
    return train(model, optimizer, (2, 3), samples)


def refusal(folder, name="weight", **description):
    """A save refuses it too, since a checkpoint would lose one rank's values."""
    model = nn.Module()
    setattr(model, name, matrix(SIZE, **description))
    model.name_parameters()
    with pytest.raises(ValueError) as caught:
        optim.SGD(model)
    with pytest.raises(ValueError, match=re.escape(str(caught.value))):
        checkpoint.save(folder, 3, model)
    return str(caught.value)


def assert_memory_is_counted_by_replica_group():
    """At ZeRO-3 in fp32, a rank has its shard of 16 bytes for each element."""
    layer, ranks = Layer(), mpu.get_world_group().size
    trainer = SimpleNamespace(args=parse_args(words(TINY, "--zero-stage 3")), optimizer_provider=None)
    assert Trainer._training_bytes(trainer, layer.dense) == 16 * SIZE * SIZE // ranks
    assert Trainer._training_bytes(trainer, layer.stacked) == 16 * EXPERTS * SIZE * SIZE // ranks


def with_expert_parallelism(folder):
    mpu.initialize_model_parallel(expert_model_parallel_size=2)
    world, results = mpu.get_world_group(), []
    for stage in range(4):
        model, optimizer = make(stage)
        first, _ = train(model, optimizer, (0, 1), world.size)
        checkpoint.save(folder, 2, model, optimizer)
        second, weights = resume(folder, 3 - stage, world.size)
        results.append((first + second, weights))
    with zero.GatheredParameters(model[0].stacked, modifier_rank=0):
        model[0].stacked.fill_(world.rank)
    assert model[0].stacked.gather()[:: 2 * SIZE, 0].tolist() == [0, 1]
    assert_memory_is_counted_by_replica_group()
    assert "more than this rank in common" in refusal(folder, shard_group=GroupName.DATA)
    assert "ranks 0 and 1 both hold weight" in refusal(folder, replica_group=GroupName.EXPERT_DATA)
    assert "both hold weight" in refusal(folder, replica_group=GroupName.EXPERT_DATA, requires_grad=False)
    assert "ranks 0 and 1 holds expert0" in refusal(folder, f"expert{world.rank % 2}")
    return results


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.long)])
def test_experts_train_save_and_load_like_one_process_at_every_zero_stage(ranks, tmp_path):
    expected_figures, expected = train(*make(0), range(4), ranks)
    results = [result for of_rank in on_ranks(ranks, with_expert_parallelism, tmp_path) for result in of_rank]
    figures, weights = resume(tmp_path, 0, ranks)
    assert {name for _, found in results for name in found} == set(expected)
    for found_figures, found in [*results, (expected_figures[:2] + figures, weights)]:
        assert_allclose(found_figures, expected_figures, rtol=1e-5)
        for name, value in found.items():
            assert_allclose(value, expected[name], rtol=0, atol=1e-6, err_msg=name)


class Routed(nn.Module):
    """Buckets of equal size, so that mixing them up would go unnoticed by the backend."""

    def __init__(self):
        groups = {"shard_group": GroupName.EXPERT_TENSOR, "replica_group": GroupName.EXPERT_DATA}
        self.dense, self.expert = matrix(SIZE), matrix(SIZE, **groups)
        self.frozen, self.fp16 = matrix(SIZE, requires_grad=False), matrix(SIZE, dtype=megac.float16)

    def forward(self, x, has_tokens):
        x = (x @ self.dense).tanh()
        return x + (x @ self.frozen @ self.expert @ self.fp16.float()).tanh() if has_tokens else x


def step_with_idle_experts(zero_stage, skips_layers=False):
    """Sample i does not reach the experts of layer i, or with `skips_layers`, any of that layer."""
    megac.manual_seed(0)
    world, model = mpu.get_world_group(), nn.ModuleList(Routed() for _ in range(3))
    model.name_parameters()
    optimizer = optim.SGD(model, lr=0.1, zero_stage=zero_stage)
    optimizer.set_is_last_micro_batch(True)
    for sample in range(world.rank, 2, world.size):
        x = megac.tensor(SAMPLES[0, sample])
        for number, layer in enumerate(model):
            x = x if skips_layers and number == sample else layer(x, number != sample)
        x.square().sum().backward()
    optimizer.set_is_last_micro_batch(False)
    if not skips_layers:
        return optimizer.step(), model.state_dict()
    before = model.state_dict()
    with pytest.raises(RuntimeError, match="ranks ran different layers"):
        optimizer.step()
    np.testing.assert_equal((optimizer.steps, model.state_dict()), (0, before))


def with_different_graphs():
    mpu.initialize_model_parallel()
    for stage in range(3):
        step_with_idle_experts(stage, skips_layers=True)
    results = [step_with_idle_experts(stage) for stage in range(4)]
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(2, expert_tensor_parallel_size=1)
    with pytest.raises(ValueError, match="run the same tokens"):
        optim.SGD(Routed())
    (layer := Routed()).is_sequence_parallel_region = True
    optim.SGD(layer)
    return results


def test_a_rank_may_skip_part_of_a_layer_and_wrong_reductions_are_refused():
    expected_norm, expected = step_with_idle_experts(0)
    for norm, weights in (result for of_rank in on_ranks(2, with_different_graphs) for result in of_rank):
        assert_allclose(norm, expected_norm, rtol=1e-5)
        for name, value in weights.items():
            assert_allclose(value, expected[name], rtol=0, atol=1e-3 if "fp16" in name else 1e-6, err_msg=name)


def gradient_norms(sequence_parallel):
    """With the optimizer given the model, a list of its parameters, and a parameter group."""
    if sequence_parallel:
        mpu.initialize_model_parallel(2)
    norms, tokens = [], np.arange(16).reshape(2, 8)
    for params in (lambda m: m, lambda m: m.parameters(), lambda m: [{"params": m.parameters()}]):
        megac.manual_seed(0)
        model = tiny_gpt(sequence_parallel=sequence_parallel, hidden_dropout=0, attention_dropout=0)
        optimizer = optim.SGD(params(model))
        model(tokens, labels=tokens).mean().backward()
        norms.append(optimizer.step())
    return norms


def test_sequence_parallel_gradients_are_reduced_however_the_optimizer_gets_the_parameters():
    assert_allclose(on_ranks(2, gradient_norms, True), [gradient_norms(False)] * 2, rtol=1e-5)
