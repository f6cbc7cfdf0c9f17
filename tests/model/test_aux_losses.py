"""Losses that layers add with `batch.add_loss`, against one process in which the script adds the same terms by hand."""

import json

import numpy as np
import pytest
from support.jobs import example, train
from support.models import TINY
from support.ranks import needs_mpi, on_ranks

import megac
from megac import nn
from megac.model import GPTModel, ModelConfig
from megac.testing import check_gradients

TOKENS = np.random.default_rng(0).integers(50, size=(2, 7))
KEEP = np.arange(7) < [[7], [4]]
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}


class Penalized(nn.Module):
    """Adds one loss for each token, and layer 0 also adds a scalar. `gain` gets a gradient from nothing else."""

    def __init__(self, layer, config, number, by_hand):
        self.layer, self.number, self.by_hand = layer, number, by_hand
        self.gain = nn.Parameter.described((config.hidden_size,), nn.init.normal(3.0), config.params_dtype)

    def forward(self, hidden, batch):
        hidden = self.layer(hidden, batch)
        terms = {"activation": (hidden.float() * self.gain.float()).square().mean(-1)}
        if self.number == 0:
            terms["gain"] = self.gain.float().square().mean() / 10
        for name, value in terms.items():
            if self.by_hand is None:
                batch.add_loss(name, value)
            else:
                self.by_hand[name] = self.by_hand.get(name, 0) + value.mean()
        return hidden


class Model(GPTModel):
    def __init__(self, *args, by_hand=None, **keywords):
        self.by_hand = by_hand
        super().__init__(*args, **keywords)

    def make_layer(self, number, rotary):
        return Penalized(super().make_layer(number, rotary), self.config, number, self.by_hand)


def small_model(by_hand=None, **settings):
    megac.manual_seed(0)
    return Model(ModelConfig(**TINY | {"num_layers": 3} | settings), by_hand=by_hand)


def gradients(model):
    return {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}


def assert_close(found, expected, tolerance):
    for name, value in found.items():
        assert np.abs(value - expected[name]).max() <= tolerance * np.abs(expected[name]).max() + 1e-7, name


@pytest.mark.parametrize("settings", [{}, RECOMPUTED], ids=["plain", "recomputed"])
def test_a_hand_written_loop_scales_them_as_it_scales_the_mean_loss(device, settings):
    reference = small_model(terms := {})
    ((reference(TOKENS, None, KEEP, TOKENS).mean() + sum(terms.values())) * 0.25).backward()

    model = small_model(**settings)
    (model(TOKENS, None, KEEP, TOKENS).mean() * 0.25).backward()
    assert_close(gradients(model), gradients(reference), 1e-5)

    model = small_model(**settings)
    with megac.collect_aux_losses() as aux:
        losses = model(TOKENS, None, KEEP, TOKENS)
    ((losses.mean() + aux.total()) * 0.25).backward()
    assert_close(gradients(model), gradients(reference), 1e-5)
    assert {k: v.item() for k, v in aux.by_name().items()} == pytest.approx({k: v.item() for k, v in terms.items()})


def test_recomputation_changes_no_bit_and_keeps_no_activations_for_them():
    found = []
    for settings in ({}, RECOMPUTED | {"recompute_num_layers": 3}):
        model, tokens = small_model(**settings), np.tile(TOKENS, (8, 9))
        model(tokens[:1, :1], labels=tokens[:1, :1]).sum().backward()  # allocates the weights and gradients
        before = megac.memory_stats()["allocated"]
        with megac.collect_aux_losses() as aux:
            loss = model(tokens, labels=tokens).mean() + aux.total()
        kept = megac.memory_stats()["allocated"] - before
        loss.backward()
        found.append((kept, [(each.name, each.value.item()) for each in aux], gradients(model)))
        del loss, aux
    np.testing.assert_equal(found[1][1:], found[0][1:])
    assert found[1][0] < found[0][0] / 4


@pytest.mark.parametrize("pack", [lambda y: y, lambda y: (y,), lambda y: [y, None]])
def test_a_checkpointed_function_adds_its_loss_once_and_returns_its_own_result(pack):
    x, batch = megac.tensor([1.0, 3.0], requires_grad=True), megac.Batch(1, 2)

    def function(x):
        batch.add_loss("square", x.square())
        return pack(2 * x)

    with megac.collect_aux_losses() as aux:
        result = megac.tensor_parallel.checkpoint(function, x)
        assert repr(result) == repr(pack(2 * x))
        aux.total().backward()
    assert (aux.total().item(), x.grad.tolist()) == (5, [1, 3])


def test_a_loss_is_never_dropped_silently():
    model, batch = small_model(), megac.Batch(2, 3)
    logits = model(TOKENS)
    with pytest.raises(RuntimeError, match=r"'activation', but the model has no labels.*collect_aux_losses"):
        logits.sum().backward()
    with pytest.raises(RuntimeError, match="'activation', but nothing collects it"):
        model.decoder.layers[0](megac.randn(6, 32), batch)
    with pytest.raises(ValueError, match=r"'z' has shape \[2, 3\], expected a scalar or \[6\]"):
        batch.add_loss("z", megac.ones(2, 3))
    with pytest.raises(TypeError, match="got str and float"):
        batch.add_loss("z", 1.0)


def test_such_a_model_generates_and_its_layer_passes_the_gradient_check():
    model = small_model()
    assert len(megac.generate(model, [[1, 2]], 3)[0]) == len(megac.generate(GPTModel(model.config), [[1, 2]], 3)[0])
    check_gradients(
        Penalized(lambda hidden, batch: hidden, model.config, 0, None), megac.randn(6, 32), megac.Batch(2, 3)
    )


def test_a_batch_of_nothing_but_padding_adds_zero():
    with megac.collect_aux_losses() as aux:
        small_model()(TOKENS, None, KEEP & False, TOKENS)
    assert aux.by_name()["activation"].item() == 0


JOB = "--num-layers 4 --seq-length 15 --micro-batch-size 1 --train-iters 2 --optimizer sgd --clip-grad 0"
JOB += " --eval-iters 1 --eval-interval 100"
PIPELINE, TENSOR = "--pipeline-model-parallel-size 2", "--tensor-model-parallel-size 2"
INTERLEAVED = f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
CONTRACTS = {"mean": "", "sum": "", "per token": "--calculate-per-token-loss", "fp16": "--fp16 --loss-scale 256"}
CASES = [
    *(("mean", layout) for layout in (PIPELINE, f"{INTERLEAVED} {RECOMPUTE}", TENSOR, f"--zero-stage 3 {RECOMPUTE}")),
    *(("sum", layout) for layout in (INTERLEAVED, f"{TENSOR} --sequence-parallel {RECOMPUTE}")),
    *(("per token", layout) for layout in (PIPELINE, "--zero-stage 1", f"{TENSOR} --sequence-parallel")),
    ("fp16", PIPELINE),
]


def run_job(contract, flags, by_hand=None):
    """Returns each step's losses and gradient norm, and then the losses of the last evaluation."""
    get_batch = example()["get_batch"]

    def forward_step(batches, model):
        tokens, labels, _, mask, positions = get_batch(batches)
        losses = model(tokens, positions, mask, labels=labels)
        terms = {name: by_hand.pop(name) for name in sorted(by_hand or ())}

        def loss_func(losses):
            count = 4 + int(labels[0, 0]) % 8  # the loss mask keeps a varying number of tokens
            total, aux = losses[:, :count].sum(), sum(terms.values())
            report = {"lm loss": total / count, **terms}
            if contract in ("mean", "fp16"):
                return total / count + aux, report
            return total + aux * (tokens.numel() if contract == "per token" else count), count, report

        return losses, loss_func

    def model_provider(**ends):
        return Model(by_hand=by_hand, **ends)

    history = train(JOB, CONTRACTS[contract], flags, forward_step=forward_step, model_provider=model_provider).history
    keys = "lm loss", "activation", "gain"
    logged = [record[key] for record in history for key in (*keys, "grad norm")]
    return logged + [history.evaluations[-1][key] for key in keys]


def run_cases(folder):
    return [run_job(contract, f"{flags} --metrics-file {folder}/{i}") for i, (contract, flags) in enumerate(CASES)]


@needs_mpi
def test_every_layout_trains_and_logs_what_one_process_does_by_hand(tmp_path):
    expected = {contract: run_job(contract, "", by_hand={}) for contract in CONTRACTS}
    first, second = on_ranks(2, run_cases, tmp_path)
    assert first == second
    for number, ((contract, layout), found) in enumerate(zip(CASES, first, strict=True)):
        assert found == pytest.approx(expected[contract], rel=2e-3 if contract == "fp16" else 2e-5), (contract, layout)
        record = json.loads((tmp_path / str(number)).read_text().splitlines()[0])
        assert [record["activation"], record["gain"]] == found[1:3]


def test_a_name_that_loss_func_reports_too_is_refused():
    def forward_step(batches, model):
        return example()["forward_step"](batches, model)[0], lambda losses: (losses.mean(), {"gain": 0.0})

    with pytest.raises(ValueError, match="'gain', which loss_func reports too"):
        train(model_provider=Model, forward_step=forward_step)
