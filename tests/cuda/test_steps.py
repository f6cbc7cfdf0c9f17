"""Whole training steps on CUDA: against the CPU, against themselves, and by what they ask of the driver.

Run as a script, this file prints what three steps did in the simulator.
"""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
from support.ranks import with_support
from support.simulator import ON_A_CARD, needs_simulator, take_counts

import megac
from megac import optim
from megac.model import GPTModel, ModelConfig
from megac.training.micro_batches import run_micro_batches

SIZES = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "vocab_size": 90, "ffn_hidden_size": 96}
GPT = {"max_position_embeddings": 40}
LLAMA = {"normalization": "RMSNorm", "activation": "silu", "gate": "first", "position_embedding_type": "rope"}
LLAMA |= {"add_bias_linear": False, "num_query_groups": 1, "untie_embeddings_and_output_weights": True}
QK_NORM = LLAMA | {"qk_layernorm": True, "normalization": "LayerNorm", "rotary_interleaved": True}
ODD = QK_NORM | {"hidden_size": 18, "kv_channels": 34, "rotary_percent": 0.5, "rotary_interleaved": False}
MICRO_BATCHES = 2


def forward_step(batches, model):
    tokens = megac.tensor(next(batches))
    return model(tokens[:, :-1], labels=tokens[:, 1:]), lambda losses: (losses.mean(), {"loss": losses.mean()})


class Run:
    """A model with dropout on, and its optimizer."""

    def __init__(self, device, **settings):
        megac.set_device(device)
        megac.manual_seed(1)
        self.model = GPTModel(ModelConfig(**SIZES | settings))
        self.optimizer = optim.AdamW(self.model, clip_grad=1.0)
        self.batches = iter(np.random.default_rng(0).integers(0, 90, (99, 2, 38)))

    def gradients(self):
        options = {"count": MICRO_BATCHES, "size": 2, "seed": 1, "step": self.optimizer.steps}
        return run_micro_batches(forward_step, [self.model], [self.batches], optimizer=self.optimizer, **options)

    def curve(self, steps):
        return [(self.gradients().report()["loss"], self.optimizer.step()) for _ in range(steps)]

    def digest(self):
        masters = (self.optimizer.read(parameter, "master").numpy() for parameter in self.model.parameters())
        return hashlib.sha256(b"".join(master.tobytes() for master in masters)).hexdigest()


@pytest.mark.parametrize("settings", [GPT, LLAMA, QK_NORM, ODD], ids=["gpt", "llama", "qk-norm", "odd"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(megac.float32, 2e-5), (megac.bfloat16, 2**-5)], ids=["f32", "bf16"])
def test_every_gradient_matches_the_cpu(cuda, settings, dtype, tolerance):
    def gradients(device):
        run = Run(device, **settings, params_dtype=dtype)
        run.gradients()
        return {name: run.optimizer.read(p, "grad").numpy() for name, p in run.model.named_parameters()}

    want, got = gradients("cpu"), gradients(cuda)
    for name in want:
        assert np.linalg.norm(got[name] - want[name]) <= tolerance * np.linalg.norm(want[name]), name


def test_three_steps_follow_the_cpu(cuda):
    np.testing.assert_allclose(Run(cuda, **GPT).curve(3), Run("cpu", **GPT).curve(3), rtol=1e-5)


@pytest.mark.parametrize("settings", [GPT, QK_NORM], ids=["gpt", "qk-norm"])
def test_a_rerun_and_every_kind_of_recompute_give_the_same_bits(cuda, settings):
    full = {"recompute_granularity": "full", "recompute_num_layers": 1}
    kinds = [{}, {}, {"recompute_granularity": "selective"}]
    kinds += [full | {"recompute_method": "uniform"}, full | {"recompute_method": "block"}]
    results = set()
    for kind in kinds:
        run = Run(cuda, **settings, **kind, params_dtype=megac.bfloat16)
        results.add((*run.curve(1), run.digest()))
    assert len(results) == 1


@pytest.mark.parametrize("tokens, width, passes", [(40, 24, 0), (40, 25, 1), (3, 24, 1)])
def test_a_bias_gradient_comes_from_the_weights_product_where_it_can(cuda, rng, tokens, width, passes):
    """The stand-in has no epilogue for an odd width. Two backward passes add up."""
    x, dy = (rng.integers(-8, 9, (tokens, cols)).astype(np.float32) for cols in (width, 16))
    layer = megac.nn.Linear(width, 16, dtype=megac.bfloat16)
    take_counts()
    for _ in range(2):
        layer(megac.tensor(x, megac.bfloat16)).backward(megac.tensor(dy, megac.bfloat16))
    np.testing.assert_array_equal(layer.bias.grad.numpy(), 2 * dy.sum(0))
    np.testing.assert_array_equal(layer.weight.grad.numpy(), 2 * dy.T @ x)
    assert ON_A_CARD or take_counts().get("column_sums", 0) == 2 * passes


def observe():
    run = Run("cuda", **LLAMA, params_dtype=megac.bfloat16)
    run.curve(2)
    take_counts()
    run.gradients()
    passes = take_counts()
    run.optimizer.step()
    return {"passes": passes, "update": take_counts(), "digest": run.digest()}


@pytest.fixture(scope="module")
def observed():
    """With the caching allocator, under each of the simulator's orders of blocks, warps and lanes."""
    orders = [with_support(CUDASIM_ORDER=o, MEGAC_CUDA_UNCACHED="0") for o in ("forward", "reverse", "random")]
    return [json.loads(subprocess.check_output([sys.executable, __file__], env=order)) for order in orders]


@needs_simulator
def test_the_order_in_which_threads_run_changes_no_bit(observed):
    assert observed[0] == observed[1] == observed[2]


@needs_simulator
def test_a_warm_step_waits_once_at_its_end_and_allocates_and_plans_nothing(observed):
    def driver_calls(counts):
        queued = ("cudaMemcpyAsync", "cudaMemsetAsync", "cublasLtMatmul")
        return {
            name: count for name, count in counts.items() if name.startswith(("cu", "waits")) and name not in queued
        }

    assert driver_calls(observed[0]["passes"]) == {}
    assert driver_calls(observed[0]["update"]) == {"waits for kernels": 1}


@needs_simulator
def test_a_micro_batch_launches_one_kernel_for_each_fused_op(observed):
    counts = {name: count / MICRO_BATCHES for name, count in observed[0]["passes"].items() if "bytes" not in name}
    layers = SIZES["num_layers"]
    assert counts["cublasLtMatmul"] == 3 * (4 * layers + 1)
    assert counts["add_norm_backward"] == 2 * layers + 1
    assert counts["add_norm_forward"] == 4 * layers + 1  # a layer's run again, since their outputs are not kept
    assert counts["activation"] == counts["rotary"] == 2 * layers
    assert sum(counts.values()) <= 32 * layers + 25, counts


@needs_simulator
def test_of_the_gradients_only_gains_and_the_embedding_are_zeroed(observed):
    assert observed[0]["passes"]["map_packs"] == 2 * SIZES["num_layers"] + 1 + 1


if __name__ == "__main__":
    print(json.dumps(observe()))
