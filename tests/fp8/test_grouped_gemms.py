"""The experts' six GEMMs in FP8, against float64 products of operands that ml_dtypes has cast."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn as e4m3
from ml_dtypes import float8_e5m2 as e5m2
from support import definitions as define
from support.experts_op import TOLERANCES, Problem
from support.fp8_casts import BLOCKS_1D, BLOCKS_2D, PER_TENSOR, amax_of, reference, scale_of
from support.simulator import take_counts

import megac
from megac import _C
from megac.model import GPTModel, ModelConfig
from megac.training.profiler import record_spans

DELAYED_SCALES = {"fc1": np.float32([32, 256, 4]), "fc2": np.float32([8, 128, 64])}  # for X, W and dY


def rounded(x):
    return x.astype(megac.bfloat16).astype(np.float64)


class EmulatedLayer:
    """One of the two linear layers, on the rows of all experts. Notes the amaxes of X, W and dY."""

    def __init__(self, name, weight, experts, recipe, hybrid, wgrad):
        self.experts, self.blockwise, self.has_fp8_wgrad = experts, recipe == "blockwise", wgrad
        self.formats, self.amaxes = [e4m3, e4m3, e5m2 if hybrid else e4m3], np.zeros(3, np.float32)
        self.scales = DELAYED_SCALES[name][:, None] if recipe == "delayed" else [None] * 3
        self.weight = self.cast(1, weight.reshape(-1, weight.shape[-1])).reshape(weight.shape)

    def cast(self, role, x):
        self.amaxes[role] = amax_of(x)[0]
        return self.cast_again(role, x)

    def cast_again(self, role, x):
        scale = scale_of(self.amaxes[[role]], self.formats[role]) if self.scales[role] is None else self.scales[role]
        scaling = PER_TENSOR if not self.blockwise else BLOCKS_2D if role == 1 else BLOCKS_1D
        return reference(x, self.formats[role], scaling, scale).values.astype(np.float64)

    def forward(self, x, rows=slice(None)):
        return np.einsum("rk,rnk->rn", self.cast(0, x)[rows], self.weight[self.experts])

    def dgrad(self, dy, rows=slice(None)):
        return np.einsum("rn,rnk->rk", self.cast(2, dy)[rows], self.weight[self.experts])

    def wgrad(self, dy, x):
        gradient = np.zeros_like(self.weight)
        for e in np.unique(self.experts):
            a, b = dy[self.experts == e].T, x[self.experts == e].T
            gradient[e] = self.cast_again(2, a) @ self.cast_again(0, b).T if self.has_fp8_wgrad else a @ b.T
        return gradient


def emulate(problem, ids, arrays, dy, *settings):
    tokens, slots = np.nonzero((ids >= 0) & (ids < problem.experts))
    experts, w = ids[tokens, slots], arrays["weights"][tokens, slots, None]
    fc1, fc2 = (EmulatedLayer(name, arrays[name], experts, *settings) for name in ("fc1", "fc2"))
    out = {"y": np.zeros_like(dy), "x": np.zeros_like(dy), "weights": np.zeros_like(arrays["weights"])}
    hidden = rounded(fc1.forward(arrays["x"], tokens) + arrays["fc1_bias"][experts])
    activated = define.activate(hidden, problem.activation, problem.gate)
    np.add.at(out["y"], tokens, rounded(fc2.forward(rounded(w * activated))) + w * arrays["fc2_bias"][experts])
    product = rounded(fc2.dgrad(dy, tokens))
    d_hidden = rounded(problem.activation_gradient(hidden, w * product))
    np.add.at(out["x"], tokens, rounded(fc1.dgrad(d_hidden)))
    out["weights"][tokens, slots] = (product * activated).sum(1) + (dy[tokens] * arrays["fc2_bias"][experts]).sum(1)
    out |= {"fc1": fc1.wgrad(d_hidden, arrays["x"][tokens]), "fc2": fc2.wgrad(dy[tokens], rounded(w * activated))}
    return out, {"fc1": fc1.amaxes, "fc2": fc2.amaxes}


def check(rng, problem, recipe, hybrid, wgrad=True, frozen=()):
    arrays, states, amaxes = problem.draw(rng, megac.bfloat16), {}, {}
    # Rows of different sizes show a scale that comes from the wrong block. The last expert but one has no rows.
    arrays["x"] *= 2.0 ** rng.integers(-3, 2, (problem.tokens, 1))
    dy = rounded(rng.normal(size=arrays["x"].shape) * 2.0 ** rng.integers(-6, 1, (problem.tokens, 1)))
    ids = rng.choice(np.int32([-1, 0, problem.experts - 1]), arrays["weights"].shape, p=[0.1, 0.1, 0.8])
    for name, scales in DELAYED_SCALES.items():
        states[f"{name}_fp8"], amaxes[name] = _C.FP8State(recipe == "blockwise", hybrid, wgrad), megac.zeros(3)
        if recipe == "delayed":
            states[f"{name}_fp8"].set_scales(amaxes[name], megac.tensor(scales))
    found = problem.results(ids, arrays, dy, megac.bfloat16, frozen, max_rows=(ids >= 0).sum() + 3, **states)
    expected, expected_amaxes = emulate(problem, ids, arrays, dy, recipe, hybrid, wgrad)
    for name in expected.keys() - frozen:  # FP8's own rounding errors are five times this tolerance
        error = np.linalg.norm(found[name] - expected[name])
        assert error <= TOLERANCES[megac.bfloat16] * np.linalg.norm(expected[name]), name
    assert not found["fc1"][-2].any()
    for name in amaxes if recipe == "delayed" else ():
        np.testing.assert_allclose(amaxes[name].numpy(), expected_amaxes[name], rtol=2**-7)


def problem_for(recipe, tokens=90):
    return Problem(tokens, *((256, 128) if recipe == "blockwise" else (144, 48)), 3, 2, bias=True)


@pytest.mark.parametrize("hybrid", [False, True], ids=["e4m3", "hybrid"])
@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise"])
def test_the_cpu_matches_the_emulation(rng, recipe, hybrid):
    check(rng, problem_for(recipe), recipe, hybrid)


def test_a_16_bit_wgrad_and_a_frozen_input_match_the_emulation(rng):
    check(rng, problem_for("tensorwise"), "tensorwise", True, wgrad=False)
    check(rng, problem_for("tensorwise"), "tensorwise", True, frozen=["x"])


def cuda_cases():
    for kernel in "hopper", "mma", "plain":
        for recipe in "delayed", "tensorwise", "blockwise":
            for hybrid in False, True:
                is_quick = (kernel, recipe, hybrid) == ("hopper", "blockwise", True)
                yield pytest.param(kernel, recipe, hybrid, marks=() if is_quick else pytest.mark.long)


@pytest.mark.parametrize(("kernel", "recipe", "hybrid"), [*cuda_cases()])
def test_cuda_matches_the_emulation(cuda, rng, monkeypatch, capfd, kernel, recipe, hybrid):
    if reason := _C.why_no_fp8("cuda", recipe == "blockwise"):
        pytest.skip(reason)
    monkeypatch.setenv("MEGAC_CUDA_EXPERTS", kernel)
    take_counts()
    check(rng, problem_for(recipe), recipe, hybrid)
    launched = {name.split()[0].lower() for name in take_counts() if "grouped" in name}
    assert not launched or launched | {"plain"} == {kernel, "plain"}
    assert not capfd.readouterr().err


def sparse_model(**settings):
    sizes = {"num_layers": 1, "hidden_size": 128, "num_attention_heads": 2, "vocab_size": 32, "num_experts": 3}
    common = {"params_dtype": "bfloat16", "max_position_embeddings": 8, "hidden_dropout": 0, "attention_dropout": 0}
    return GPTModel(ModelConfig(**sizes, **common, **{"moe_ffn_hidden_size": 128} | settings))


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise"])
def test_a_model_trains_its_experts_in_fp8_and_evaluates_them_in_bf16(recipe):
    model, tokens = sparse_model(fp8="hybrid", fp8_recipe=recipe), [[*range(8)]]
    optimizer, losses = megac.optim.AdamW(model, 1e-3), []
    for _ in range(3):
        with record_spans() as spans:
            (loss := model(tokens, labels=tokens).mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert [span.name for span in spans if "grouped" in span.name] == ["FP8 grouped GEMM"] * 6
    assert losses[2] < losses[0]
    with record_spans() as spans:
        model.eval()(tokens)
    assert not any("FP8" in span.name for span in spans)


def test_blockwise_refuses_experts_that_its_blocks_would_span():
    with pytest.raises(megac.InputError, match="multiples of 128, not 128 inputs and 64 outputs"):
        sparse_model(fp8="e4m3", fp8_recipe="blockwise", moe_ffn_hidden_size=64)
