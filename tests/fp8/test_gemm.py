"""The FP8 GEMM against float64 and against the CPU's, the GPUs that can run it, and what cuBLASLt would refuse."""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.fp8_casts import BLOCKS_1D, BLOCKS_2D, F32, PER_TENSOR, reference, varied
from support.kernels import BF16, E4M3, E5M2, TOP, Backend, KernelError, backend_of
from support.simulator import LIBRARY, ON_A_GPU, needs_simulator, run_python

ROUNDING = {F32: 2**-23, BF16: 2**-8}
# Relative to the sum of the products' sizes. Hopper's tensor cores keep about 14 bits of a sum of FP8 products.
SUMMING = {"cpu": 2**-20, "cuda": 2**-11 if ON_A_GPU else 2**-20}
# The formats and scalings of a and b.
FORWARD, DGRAD = (E4M3, E4M3, PER_TENSOR, PER_TENSOR), (E5M2, E4M3, PER_TENSOR, PER_TENSOR)
BLOCKS_FORWARD, BLOCKS_WGRAD = (E4M3, E4M3, BLOCKS_1D, BLOCKS_2D), (E5M2, E4M3, BLOCKS_1D, BLOCKS_1D)


def problem(rng, operands, m, n, k):
    """A GEMM's arguments, and its operands' values."""
    arguments, values = {"m": m, "n": n, "k": k, "alpha": 1}, []
    for name, rows, format, scaling in zip("ab", (m, n), operands[:2], operands[2:], strict=True):
        cast = reference(varied(rng, (rows, k), F32) / 32, format, scaling)
        arguments[name] = {"format": format, "scaling": scaling, "data": cast.q, "scale_inv": cast.scale_inv}
        values.append(cast.values.astype(float))
    return arguments, *values


def skip_unless_able(device, scaling):
    if device == "cuda" and ON_A_GPU and (reason := backend_of(device).why_no_fp8(scaling)):
        pytest.skip(reason)


@pytest.mark.parametrize("operands", [FORWARD, DGRAD, BLOCKS_FORWARD, BLOCKS_WGRAD])
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "extras"),
    [
        (1, 16, 16, BF16, ""),
        (37, 144, 272, BF16, "bias addend"),
        (48, 32, 656, BF16, "bias"),
        (19, 32, 48, BF16, "addend"),
        (144, 48, 144, F32, "accumulate"),
        (21, 16, 32, F32, "accumulate"),
    ],
)
def test_the_gemm_multiplies_the_scaled_values(device, rng, operands, m, n, k, dtype, extras):
    skip_unless_able(device, operands[2])
    arguments, a, b = problem(rng, operands, m, n, k)
    c, bias, addend = (rng.normal(size=shape).astype(dtype) for shape in ((m, n), n, (m, n)))
    terms = [0.5 * a @ b.T]
    if "bias" in extras:
        arguments["bias"], terms = bias, [*terms, bias.astype(float)]
    if "accumulate" in extras:
        arguments["accumulate"], terms = True, [*terms, c.astype(float)]
    if "addend" in extras and device == "cuda":
        arguments, terms = arguments | {"addend": addend, "beta": 2}, [*terms, 2 * addend.astype(float)]
    backend_of(device)("fp8_gemm", out_dtype=dtype, c=c, **arguments | {"alpha": 0.5})
    allowed = ROUNDING[dtype] * sum(map(abs, terms)) + SUMMING[device] * abs(a) @ abs(b.T)
    assert (abs(c.astype(float) - sum(terms)) <= allowed).all()


@pytest.mark.parametrize("operands", [FORWARD, DGRAD, BLOCKS_FORWARD, BLOCKS_WGRAD])
def test_cuda_agrees_with_the_cpu(cuda, rng, operands):
    """On a GPU k is a real layer's, to show what fast accumulation loses."""
    skip_unless_able(cuda, operands[2])
    m, n, k = (515, 512, 8192) if ON_A_GPU else (35, 32, 640)
    arguments, *_ = problem(rng, operands, m, n, k)
    results = {device: np.zeros((m, n), F32) for device in ("cpu", "cuda")}
    for device, c in results.items():
        backend_of(device)("fp8_gemm", out_dtype=F32, c=c, fast_accumulation=operands is FORWARD, **arguments)
    error = np.linalg.norm(results["cuda"] - results["cpu"]) / np.linalg.norm(results["cpu"])
    assert error < (1e-6 if not ON_A_GPU else 2e-2 if operands is FORWARD else 1e-3)


@needs_simulator
@pytest.mark.parametrize(
    ("major", "minor", "cublas", "per_tensor", "blockwise"),
    [
        (8, 6, 130000, "8.9 or later, and this one has 8.6", "8.9 or later"),
        (8, 9, 130000, "", "a Hopper GPU, of compute capability 9.0, and this one has 8.9"),
        (9, 0, 120803, "", "cuBLAS 12.9 or later, and 12.8 is loaded"),
        (10, 0, 130000, "", "a Hopper GPU"),
    ],
)
def test_a_gpu_says_which_recipes_it_cannot_run(cuda, rng, monkeypatch, major, minor, cublas, per_tensor, blockwise):
    for name, value in ("MAJOR", major), ("MINOR", minor), ("CUBLAS", cublas):
        monkeypatch.setenv(f"CUDASIM_{name}", str(value))
    run = Backend(cuda)
    for operands, reason in (FORWARD, per_tensor), (BLOCKS_FORWARD, blockwise):
        arguments = problem(rng, operands, 16, 16, 16)[0] | {"out_dtype": F32, "c": np.zeros((16, 16), F32)}
        if reason:
            assert reason in run.why_no_fp8(operands[2])
            with pytest.raises(KernelError, match=reason):
                run("fp8_gemm", **arguments)
        else:
            run("fp8_gemm", **arguments)
            assert not run.why_no_fp8(operands[2]) and arguments["c"].any()


@needs_simulator
def test_a_cublas_that_lays_block_scales_out_otherwise_is_refused():
    program = """import megac, megac.tensor_parallel, pytest
megac.set_device("cuda")
layer = megac.tensor_parallel.ColumnParallelLinear(16, 16)
layer.bfloat16().fp8 = megac._C.FP8State(True, False, True)
with pytest.raises(RuntimeError, match="blockwise FP8 GEMM disagrees with its bf16 GEMM"):
    layer(megac.ones(1, 16).bfloat16())"""
    run_python("-c", program, CUDASIM_FAULT="block-scales")


@needs_simulator
def test_the_simulators_cublas_refuses_what_the_manual_forbids(tmp_path):
    source, program = Path(__file__).with_name("cublas_rules.cc"), tmp_path / "rules"
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *shlex.split(os.environ.get("CXXFLAGS", "")), "-std=c++17"]
    objects = [LIBRARY.parent / f"{path.relative_to(TOP)}.o" for path in TOP.glob("tests/cudasim/*.cc")]
    subprocess.run([*compiler, f"-I{TOP}/tests/cudasim/include", source, *objects, "-ldl", "-o", program], check=True)

    def accepted(major, minor, cublas=130000):
        gpu = {"CUDASIM_MAJOR": str(major), "CUDASIM_MINOR": str(minor), "CUDASIM_CUBLAS": str(cublas)}
        return set(subprocess.check_output([program], env=os.environ | gpu, text=True).splitlines())

    per_tensor = {"E4M3 by E4M3", "E5M2 by E4M3", "E4M3 by E5M2", "any n", "m of 8", "fast accumulation", "no scales"}
    per_tensor |= {"fp32 output", "bf16 bias into fp32", "fp16 bias into fp16"}
    blocks = {"1-D by 1-D", "2-D by 1-D", "1-D by 2-D"}
    assert accepted(9, 0) == {"bf16"} | per_tensor | blocks
    assert accepted(9, 0, 120800) == accepted(8, 9) == accepted(12, 0) == {"bf16"} | per_tensor
    assert accepted(10, 0) == {"bf16", "NN", "TT", "NT"} | per_tensor
    assert accepted(8, 6) == {"bf16"}
