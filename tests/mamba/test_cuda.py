"""Mamba's CUDA kernels: which one runs, padding, the order of sums, and GPUs with less shared memory.

Run as a script, this file prints what the function that it is given returns.
"""

import hashlib
import sys

import numpy as np
import pytest
from support import recurrence
from support.mixers import (
    CHUNK,
    assert_small,
    config_of,
    errors,
    mixer_of,
    packed,
    scan,
    scan_errors,
    starts_of,
    stored,
)
from support.simulator import needs_simulator, run_python, take_counts

import megac
from megac.training.logging import slow_kernels

TILED = {"heads": 2, "groups": 1, "size": 64, "state": 128, "dtype": "bfloat16"}
ON_TENSOR_CORES = {"scan": 1, "scan's states": 1, "scan's gradients": 1, "scan's dB and dC": 1}
PLAIN = {"plain scan": 2, "plain scan's gradients": 1, "scan's dB and dC": 1}


def launches(name):
    return {kernel: count for kernel, count in take_counts().items() if name in kernel}


@needs_simulator
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ON_TENSOR_CORES),
        ({"size": 80, "dtype": "float16"}, ON_TENSOR_CORES),
        ({"size": 8, "state": 16}, ON_TENSOR_CORES),
        ({"size": 88, "state": 8}, PLAIN),
        ({"size": 8, "state": 136}, PLAIN),
        ({"size": 12, "state": 8}, PLAIN),
        ({"heads": 4, "size": 8, "state": 8, "dtype": "float32"}, PLAIN),
    ],
    ids=str,
)
def test_the_sizes_and_dtype_select_the_kernel(cuda, rng, settings, expected):
    config = config_of(**TILED | settings)
    take_counts()
    assert_small(scan_errors(config, [CHUNK + 1], rng), config)
    assert launches("scan") == expected
    assert bool(slow_kernels(config)) == (expected == PLAIN)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"dtype": "float32"}, ["float32", "--bf16"]),
        ({"size": 128}, ["head size of 128", "--mamba-head-dim up to 80"]),
        ({"state": 256, "dtype": "float32"}, ["state size of 256", "--bf16", "--mamba-state-dim up to 128", "of 8"]),
    ],
    ids=str,
)
def test_the_slow_scan_message_names_the_cause_and_the_fix(cuda, settings, words):
    (sentence,) = slow_kernels(config_of(**TILED | settings))
    assert [word for word in words if word not in sentence] == []


def test_no_state_reaches_memory_in_the_forward_pass_or_stays_after_the_backward_pass(cuda, rng):
    config, tokens = config_of(**TILED), 4 * CHUNK
    inner, b_and_c = TILED["heads"] * TILED["size"], 2 * TILED["state"]
    one_state = 2 * TILED["size"] * TILED["state"]
    mixer, weights = mixer_of(config, rng)
    projected = rng.normal(size=(tokens, len(weights["in_proj.weight"])))
    given, batch = megac.Tensor(projected, config.params_dtype, requires_grad=True), packed([tokens])

    def bytes_over_the_start():
        megac.reset_peak_memory()
        start = megac.memory_stats()["allocated"]
        y = mixer._scan(given, batch)
        peak = megac.memory_stats()["max_allocated"]
        y.backward(y.detach())
        del y
        return peak - start, megac.memory_stats()["allocated"] - start

    bytes_over_the_start()  # makes the gradients
    forward_peak, left = bytes_over_the_start()
    convolved_and_output = 2 * tokens * (inner + b_and_c + inner)
    assert 0 <= forward_peak - convolved_and_output < one_state
    assert left == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 72, "state": 40},
        {"heads": 18, "groups": 2, "size": 24, "state": 24, "mamba_step_min": 0.05, "mamba_step_max": 0.2},
        {"heads": 17, "size": 3, "state": 17, "dtype": "float32"},
    ],
    ids=str,
)
def test_padded_tiles_and_groups_of_several_splits(cuda, rng, settings):
    """Eight heads make a split of a group. The groups of 9 and 17 heads leave one over."""
    config = config_of(**TILED | settings)
    assert_small(scan_errors(config, [3, CHUNK + 17], rng), config)


@pytest.mark.parametrize("size", [64, 80])
@pytest.mark.parametrize(
    "decay", [{"dt": (0.001, 0.002), "rate": (1, 1)}, {}, {"dt": (0.1, 0.5), "rate": (16, 16)}], ids=str
)
def test_rounded_operands_at_most_double_the_error_of_rounded_results(cuda, size, decay):
    """The CPU reads and writes bf16 too, but multiplies in fp32."""

    def errors_on(device):
        megac.set_device(device)
        config = config_of(**TILED | {"size": size})
        return scan_errors(config, [2 * CHUNK + 1, 2 * CHUNK - 1], np.random.default_rng(0), spread=0.1, **decay)

    found, plain = errors_on("cuda"), errors_on("cpu")
    assert all(found[name] < 2 * plain[name] for name in ("output", "input", "dt")), (found, plain)
    assert_small(found, config_of(**TILED))


@pytest.mark.parametrize("settings", [{"heads": 8, "size": 16, "state": 16}, {"dtype": "float32", "size": 4}], ids=str)
def test_nans_in_one_document_do_not_reach_another(cuda, settings):
    """Tiles reach past a document's end, and the convolution slides from one document to the next."""
    config, lengths = config_of(**TILED | settings), [CHUNK + 2, 9, 5]
    with_nans = slice(lengths[0], -lengths[-1])
    clean, found = (np.delete(scan(config, lengths, rows)[0], with_nans, axis=0) for rows in (None, with_nans))
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(found, clean)


@needs_simulator
@pytest.mark.parametrize(("heads", "kernel"), [(8, "gated norm"), (16, "plain gated norm")])
def test_the_widest_groups_of_the_norm(cuda, rng, heads, kernel):
    config = config_of(heads=heads, size=1024, groups=1, state=4, dtype="bfloat16")
    mixer, weights = mixer_of(config, rng)

    def definition(x):
        return recurrence.mixer(config, weights, x, starts_of([5]))

    take_counts()
    found = errors(
        mixer, lambda x: mixer(x, packed([5])), definition, stored(rng.normal(size=(5, 16)), config), config, rng
    )
    assert_small(found, config, 2)
    assert launches("gated norm") == {kernel: 2}


def digest():
    shapes = TILED, TILED | {"size": 80}, TILED | {"size": 5, "state": 3}
    results = (array for shape in shapes for array in scan(config_of(**shape), [2 * CHUNK + 9, 4]))
    return hashlib.sha256(b"".join(array.tobytes() for array in results)).hexdigest()


@needs_simulator
@pytest.mark.parametrize(
    "environment",
    [
        {"CUDASIM_ORDER": "reverse"},
        {"CUDASIM_ORDER": "random"},
        {"CUDASIM_ORDER": "random", "CUDASIM_SHARED_KB": "163"},
        {"CUDASIM_SHARED_KB": "99"},
        {"CUDASIM_ORDER": "reverse", "CUDASIM_SHARED_KB": "99"},
    ],
    ids=["reverse", "random", "an A100's 163 KB", "99 KB", "99 KB in reverse"],
)
def test_the_order_of_warps_and_the_layout_of_shared_memory_change_no_bit(cuda, environment):
    assert run_python(__file__, "digest", **environment).stdout.strip() == digest()


def kernels_of_checked_scans():
    for settings in {}, {"size": 80, "dtype": "float16"}:
        config = config_of(**TILED | settings)
        assert_small(scan_errors(config, [2 * CHUNK + 1], np.random.default_rng(0)), config)
    return sorted(launches("scan"))


@needs_simulator
def test_a_gpu_with_99_kb_of_shared_memory_still_uses_tensor_cores():
    printed = run_python(__file__, "kernels_of_checked_scans", CUDASIM_SHARED_KB="99", CUDASIM_MAJOR="8").stdout
    assert printed.strip() == str(sorted(ON_TENSOR_CORES))


if __name__ == "__main__":
    megac.set_device("cuda")
    print(globals()[sys.argv[1]]())
