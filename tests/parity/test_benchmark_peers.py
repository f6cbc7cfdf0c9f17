"""Each peer of the training benchmarks trains the model that megac does. Here they run on the CPU, at a small size."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import megac_side
import torch_mamba
import torch_model
import torch_side
import transformers_model
from workload import FP8_PEER, GPU_WORKLOADS, VARIANTS, workload_named

WITHOUT_DROPOUT = [name for name in GPU_WORKLOADS if not workload_named(name).has_dropout]


@pytest.fixture(autouse=True)
def _several_chunks_and_a_partial_one(monkeypatch):
    monkeypatch.setattr(torch_mamba, "CHUNK", 12)


def sides_of(name, length=40, learning_rate=1e-4, **config):
    """Large weights make the loss depend on every layer."""
    small = workload_named(name).small(length)
    workload = replace(small, learning_rate=learning_rate, config=small.config | {"init_method_std": 0.1} | config)
    ours, theirs = megac_side.build_model(workload, "cpu"), torch_model.Model(workload.config)
    theirs.load_megac_weights(megac_side.weights_of(ours))
    return workload, ours, theirs


def curve(step, batches):
    losses, norms = zip(*map(step, batches), strict=True)
    return {"losses": losses, "grad_norms": norms}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", WITHOUT_DROPOUT)
def test_a_peer_has_the_losses_and_gradient_norms_of_megac(name, variant, dtype):
    """A repeated batch shows the updates. In bf16, it would also show that autocast reads embeddings in fp32."""
    workload, ours, theirs = sides_of(name, params_dtype=dtype)
    batches = [0, 0, 0] if dtype == "float32" else [0, 1, 2]
    expected = curve(megac_side.step_of(workload, ours), batches)
    found = curve(torch_side.step_of(workload, theirs, variant), batches)
    assert list(workload.disagreements(expected, found)) == []


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", GPU_WORKLOADS)
def test_a_peer_compiles_without_a_graph_break(name, variant):
    torch.compiler.reset()
    workload, _, theirs = sides_of(name, length=32)
    theirs.compile_parts(backend="eager", fullgraph=True)
    assert np.isfinite(torch_side.step_of(workload, theirs, variant)(0)).all()


def test_the_fp8_peer_compiles_and_has_the_losses_and_gradient_norms_of_megac():
    torch.compiler.reset()
    workload, ours, theirs = sides_of(FP8_PEER, length=32)
    theirs.compile_parts(backend="aot_eager", fullgraph=True)
    expected = curve(megac_side.step_of(workload, ours), [0, 1, 2])
    assert (
        list(workload.disagreements(expected, curve(torch_side.step_of(workload, theirs, "masters"), [0, 1, 2]))) == []
    )


@pytest.mark.parametrize("name", ["hybrid-cpu", "mamba-cpu", "moe-cpu"])
def test_transformers_has_the_losses_and_gradient_norms_of_megac(name):
    workload = workload_named(name, {"seq_length": 80, "micro_batch_size": 1, "global_batch_size": 1})
    ours, theirs = megac_side.build_model(workload), transformers_model.Model(workload.config)
    theirs.load_megac_weights(megac_side.weights_of(ours))
    expected = curve(megac_side.step_of(workload, ours), [0, 1])
    assert list(workload.disagreements(expected, curve(torch_side.step_of(workload, theirs, "autocast"), [0, 1]))) == []


def test_flex_attention_has_the_loss_of_glm():
    workload, ours, theirs = sides_of("glm-1b", params_dtype="float32")
    mask = torch_side.block_mask_of(workload)
    with torch.no_grad():
        losses = [theirs(tokens, labels, mask) for tokens, labels in torch.tensor(workload.batches(0))]
    assert np.mean(losses) == pytest.approx(megac_side.step_of(workload, ours)(0)[0], rel=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("site", ["hidden_dropout", "attention_dropout"])
def test_dropout_raises_the_loss_of_a_peer_as_it_does_that_of_megac(site, variant):
    """Each side draws its own masks, so their mean losses are compared, on a batch that the model has memorized."""
    none = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": "float32"}
    workload, trained, _ = sides_of("gpt2-124m-dropout", 16, 1e-3, **none)
    batch = workload.batches(0)
    without = curve(megac_side.step_of(workload, trained), [0] * 20)["losses"][-1]
    workload, ours, theirs = sides_of("gpt2-124m-dropout", 16, 0, **none | {site: 0.3})
    ours.load_state_dict(trained.state_dict())
    theirs.load_megac_weights(megac_side.weights_of(trained))
    workload.batches = lambda step: batch
    torch.manual_seed(0)
    steps = megac_side.step_of(workload, ours), torch_side.step_of(workload, theirs, variant)
    expected, found = (np.mean(curve(step, range(40))["losses"]) - without for step in steps)
    assert found == pytest.approx(expected, rel=0.1)
