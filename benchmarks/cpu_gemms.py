"""megac's GEMMs on the CPU beside OpenBLAS's, in fp32 on one thread, at each vector level."""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import report
import scipy_openblas32
from numpy.typing import NDArray
from sides import run_side

import megac
from megac.nn.functional import linear

# Each level, widest first, with OpenBLAS's name for its kernels.
LEVELS = {"avx512": "SkylakeX", "avx2": "Haswell", "baseline": "Nehalem"}
# The rows, inputs and outputs of a linear layer: gpt-cpu's, and GPT-2's in decoding.
STEP = [(2048, 256, 768), (2048, 256, 256), (2048, 256, 1024), (2048, 1024, 256), (2048, 256, 4096)]
DECODING = [(rows, *sides) for rows in (1, 16) for sides in [(768, 3072), (3072, 768)]]
ROUNDS, UNCACHED_BYTES = 15, 256 << 20
ROW_MAJOR, PLAIN, TRANSPOSED = 101, 111, 112

Array = NDArray[np.float32]
blas = ctypes.CDLL(str(Path(scipy_openblas32.get_lib_dir(), scipy_openblas32.get_library(fullname=True))))


def by_openblas(a: Array, b: Array, c: Array, layout: tuple[int, int]) -> None:
    """c = op(a) op(b), but a weight gradient is added to c, as megac's is.

    One row goes to sgemv, which is several times faster there.
    """
    (m, n), one, zero = c.shape, ctypes.c_float(1), ctypes.c_float(0)
    k = a.size // m
    if m == 1:
        blas.scipy_cblas_sgemv(ROW_MAJOR, PLAIN, n, k, one, b.ctypes, k, a.ctypes, 1, zero, c.ctypes, 1)
    else:
        operands = a.ctypes, a.shape[1], b.ctypes, b.shape[1]
        blas.scipy_cblas_sgemm(
            ROW_MAJOR, *layout, m, n, k, one, *operands, one if layout[0] == TRANSPOSED else zero, c.ctypes, n
        )


def seconds_of(function: Callable[..., object], *arguments: object) -> float:
    started = time.thread_time()
    function(*arguments)
    return time.thread_time() - started


def compare_rates(flops: int, ours: Callable[[], float], theirs: Callable[[], float]) -> str:
    """Each side's GFLOP/s and their ratio, as medians of alternating rounds."""
    rates = flops / 1e9 / np.array([(ours(), theirs()) for _ in range(1 + ROUNDS)][1:])
    return "{:.0f} / {:.0f} = {:.2f}".format(*np.median(rates, axis=0), report.estimate(rates[:, 0] / rates[:, 1]))


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(ours: megac.Tensor, theirs: Array) -> None:
    np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-5 * np.abs(theirs).max())


def training(rows: int, inputs: int, outputs: int) -> dict[str, str]:
    arrays = normal(rows, inputs), normal(outputs, inputs), normal(rows, outputs)
    (x, w, dy), (x_, w_, dy_) = arrays, map(megac.tensor, arrays)
    y, dx, dw, leaf = np.empty_like(dy), np.empty_like(x), np.zeros_like(w), megac.tensor(w, requires_grad=True)
    gemms = {
        "x W^T": (lambda: seconds_of(linear, x_, w_), (x, w, y, (PLAIN, TRANSPOSED))),
        "dy W": (lambda: seconds_of(megac.matmul, dy_, w_), (dy, w, dx, (PLAIN, PLAIN))),
        "dy^T x": (lambda: seconds_of(linear(x_, leaf).backward, dy_), (dy, x, dw, (TRANSPOSED, PLAIN))),
    }
    found = {
        name: compare_rates(2 * rows * inputs * outputs, ours, lambda call=call: seconds_of(by_openblas, *call))
        for name, (ours, call) in gemms.items()
    }
    for ours, theirs in (linear(x_, w_), y), (dy_ @ w_, dx), (leaf.grad, dw):
        check(ours, theirs)
    return found


def decoding(rows: int, inputs: int, outputs: int) -> dict[str, str]:
    """Over more weights than the caches hold, as in a model."""
    x, w, y = normal(rows, inputs), normal(outputs, inputs), np.empty((rows, outputs), np.float32)
    weights = np.stack([w] * (UNCACHED_BYTES // w.nbytes))
    x_, weights_ = megac.tensor(x), [megac.tensor(w) for w in weights]
    found = compare_rates(
        2 * rows * weights.size,
        lambda: sum(seconds_of(linear, x_, w) for w in weights_),
        lambda: sum(seconds_of(by_openblas, x, w, y, (PLAIN, TRANSPOSED)) for w in weights),
    )
    check(linear(x_, weights_[0]), y)
    return {"x W^T": found}


def measure(level: str) -> str:
    environment = {"MEGAC_CPU_LEVEL": level, "OPENBLAS_CORETYPE": LEVELS[level], "OMP_NUM_THREADS": "1"}
    found = run_side(sys.executable, "cpu_gemms.py", "--one-level", **environment)
    names = list(found["layers"][0])
    rows = [
        [" x ".join(map(str, shape)), *(layer.get(name, "") for name in names)]
        for shape, layer in zip(STEP + DECODING, found["layers"], strict=True)
    ]
    table = report.table(["Rows x inputs x outputs", *(f"`{name}`" for name in names)], rows)
    return f"`{level}`, beside {found['peer']}:\n\n{table}"


def main() -> None:
    if "--one-level" in sys.argv:
        layers = [training(*shape) for shape in STEP] + [decoding(*shape) for shape in DECODING]
        blas.scipy_openblas_get_corename.restype = ctypes.c_char_p
        peer = f"OpenBLAS {scipy_openblas32.__version__}, {blas.scipy_openblas_get_corename().decode()} kernels"
        print(json.dumps({"layers": layers, "peer": peer}))
        return
    widest = list(LEVELS).index(megac._C.vector_level())
    for number, level in enumerate(LEVELS):
        print(measure(level) if number >= widest else f"`{level}`: unmeasured, as this processor lacks it.", end="\n\n")


if __name__ == "__main__":
    main()
