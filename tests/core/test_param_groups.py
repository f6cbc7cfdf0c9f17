"""Parameter groups and named optimizer states, against a NumPy definition and through checkpoints."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from support.checkpoints import tensors_in
from support.ranks import needs_mpi, on_ranks

import megac
from megac import checkpoint, mpu, nn, optim

DEFAULTS = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}
# Each layer has parameters in two groups, and the second group's lie in two layers.
GROUPS = [
    {"params": ["0.weight", "1.bias"], "lr": 0.1, "eps": 0.1},
    {"params": ["1.weight", "0.bias", "2.bias"], "betas": (0.5, 0.8), "weight_decay": 0.7},
    {"params": ["2.weight"]},
    {"params": []},
]
CHANGES = {1: (0, "lr", 0.03), 2: (1, "betas", (0.2, 0.6)), 3: (2, "eps", 0.5), 4: (2, "weight_decay", 0.9)}


class Probe(nn.Linear):
    """Its gradients are `x`, whatever its weights are."""

    def forward(self, x):
        return (self.weight * x).sum() + (self.bias * x[:, 0]).sum()


def make(zero_stage=0, groups=GROUPS):
    megac.manual_seed(0)
    model = nn.ModuleList(Probe(20, 30) for _ in range(3))
    model.name_parameters()
    by_name = dict(model.named_parameters())
    groups = [group | {"params": (by_name[name] for name in group["params"])} for group in groups]
    return model, optim.AdamW(groups, **DEFAULTS, zero_stage=zero_stage)


def gradients(step):
    return np.random.default_rng(step).integers(-64, 64, (3, 30, 20)) / 16


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        sum(layer(megac.tensor(x)) for layer, x in zip(model, gradients(step), strict=True)).backward()
        optimizer.step(1 / mpu.get_data_parallel_world_size())
        if step in CHANGES:
            number, option, value = CHANGES[step]
            optimizer.param_groups[number][option] = value
    return model.state_dict()


def definition(steps):
    weights, result = make()[0].state_dict(), {}
    for number, group in enumerate(GROUPS):
        for name in group["params"]:
            options, weight, first, second = DEFAULTS | group, weights[name].astype(np.float64), 0, 0
            for step in range(1, steps + 1):
                grad, (beta1, beta2) = gradients(step)[int(name[0])], options["betas"]
                grad = grad if weight.ndim > 1 else grad[:, 0]
                first, second = beta1 * first + (1 - beta1) * grad, beta2 * second + (1 - beta2) * grad**2
                direction = first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + options["eps"])
                weight = weight - options["lr"] * (direction + options["weight_decay"] * (weight.ndim > 1) * weight)
                if step in CHANGES and CHANGES[step][0] == number:
                    options[CHANGES[step][1]] = CHANGES[step][2]
            result[name] = weight
    return result


def assert_matches_definition(found, steps):
    for name, expected in definition(steps).items():
        assert_allclose(found[name], expected, rtol=0, atol=3e-7, err_msg=name)


def resume(folder, zero_stage=0, groups=GROUPS):
    model, optimizer = make(zero_stage, groups)
    checkpoint.find(folder).load_weights(model)
    checkpoint.find(folder).load_optimizer(optimizer)
    return model, optimizer


def test_each_group_follows_its_own_changing_options(device):
    assert_matches_definition(train(*make(), range(1, 6)), 5)


def train_at_each_zero_stage(folder):
    mpu.initialize_model_parallel()
    results = []
    for stage in range(4):
        model, optimizer = make(stage)
        assert [layer.weight.zero_bucket is not None for layer in model] == [stage >= 2] * 3
        train(model, optimizer, range(1, 4))
        checkpoint.save(folder, 3, model, optimizer)
        results.append(train(*resume(folder, 3 - stage), (4, 5)))
    return results


@needs_mpi
def test_groups_work_at_every_zero_stage_and_resume_with_their_changed_options(tmp_path):
    first, second = on_ranks(2, train_at_each_zero_stage, tmp_path)
    for found in (*first, *second, train(*resume(tmp_path, groups=GROUPS), (4, 5))):
        assert_matches_definition(found, 5)
    merged = [{"params": [name for group in GROUPS for name in group["params"]]}]
    with pytest.raises(megac.InputError, match=r"different options for 0\.weight than for 1\.weight"):
        resume(tmp_path, groups=merged)


def test_setting_lr_sets_every_group_and_reading_it_needs_them_to_agree():
    _, optimizer = make()
    with pytest.raises(ValueError, match="groups differ in lr"):
        optimizer.lr *= 0.5
    optimizer.lr = 0.2
    assert [group["lr"] for group in optimizer.param_groups] == [optimizer.lr] * 4 == [0.2] * 4


def test_sgd_groups_have_their_own_momentum_and_the_checkpoint_keeps_its_key(tmp_path):
    model = nn.Linear(1, 1)
    model.name_parameters()
    optimizer = optim.SGD([{"params": model.weight, "momentum": 0.5}, {"params": model.bias}], momentum=0.25)
    for _ in range(2):
        optimizer.zero_grad()
        model(megac.ones(1, 1)).sum().backward()
        optimizer.step()
    assert [optimizer.read(p, "momentum_buffer").item() for p in model.parameters()] == [1.5, 1.25]
    checkpoint.save(tmp_path, 2, model, optimizer)
    assert sorted(tensors_in(tmp_path)) == ["bias", "exp_avg/bias", "exp_avg/weight", "weight"]


class AveragingAdamW(optim.AdamW):
    state_names = (*optim.AdamW.state_names, "average")


def test_a_state_that_a_subclass_declares_is_saved_and_loaded(tmp_path):
    model = nn.Linear(2, 1)
    optimizer = AveragingAdamW(model)
    optimizer.write(model.weight, "average", megac.tensor([[1.0, 2.0]]))
    checkpoint.save(tmp_path, 0, model, optimizer)
    optimizer = AveragingAdamW(model)
    checkpoint.find(tmp_path).load_optimizer(optimizer)
    assert_equal(optimizer.read(model.weight, "average").numpy(), [[1, 2]])
    with pytest.raises(ValueError, match="no state named 'variance'"):
        optimizer.read(model.weight, "variance")


@pytest.mark.parametrize(
    "groups, error, message",
    [
        (lambda p: [{"params": p}, {"params": p[1]}], ValueError, "is in parameter groups 0 and 1"),
        (lambda p: [{"params": p[0]}, p[1]], TypeError, "group 1 must be a dict"),
        (lambda p: [{"params": set(p)}], TypeError, "got a set"),
        (lambda p: [{"params": p, "amsgrad": True}], ValueError, "sets amsgrad"),
        (lambda p: [{"params": p, "betas": (0.9, 1)}], ValueError, r"must lie in \[0, 1\)"),
        (lambda p: [{"params": p[0]}, {"params": p[1], "lr": -1}], ValueError, "lr is -1"),
    ],
)
def test_invalid_groups_are_refused(groups, error, message):
    with pytest.raises(error, match=message):
        optim.AdamW(groups(list(nn.Linear(2, 2).parameters()))).step()


def test_a_group_cannot_be_added_later():
    _, optimizer = make()
    optimizer.param_groups.append(DEFAULTS | {"params": [nn.Parameter([1.0])]})
    with pytest.raises(RuntimeError, match="only the options of param_groups can change"):
        optimizer.step()


def test_the_options_are_restored_for_a_model_that_never_named_its_parameters(tmp_path):
    def build(lr):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        return model, optim.AdamW([{"params": model[0]}, {"params": model[1], "lr": lr}], lr=0.1)

    checkpoint.save(tmp_path, 1, *build(0.003))
    (model, optimizer), saved = build(0.1), checkpoint.find(tmp_path)
    saved.load_weights(model)
    saved.load_optimizer(optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.003]
