"""The scan on many threads, on long sequences, and past 32-bit offsets."""

import subprocess
import sys

import numpy as np
import pytest
from support.mixers import CHUNK, config_of, hybrid, mixer_of, packed
from support.ranks import with_support

import megac

DIGESTS = f"""
import hashlib, numpy, megac
from support.mixers import config_of, mixer_of, packed

for heads, groups, dtype in (4, 1, "float32"), (6, 1, "bfloat16"), (2, 2, "float32"):
    for lengths in [{7 * CHUNK + 5}], [3, {5 * CHUNK}, {4 * CHUNK + 1}], [{2 * CHUNK}]:
        rng, config = numpy.random.default_rng(0), config_of(heads=heads, groups=groups, dtype=dtype)
        mixer = mixer_of(config, rng, dt=(0.001, 0.01))[0]
        given = megac.Tensor(rng.normal(size=(sum(lengths), 16)), config.params_dtype, requires_grad=True)
        out = mixer(given, packed(lengths))
        out.backward(out.detach())
        found = out, given.grad, *(parameter.grad for parameter in mixer.parameters())
        print(hashlib.sha256(b"".join(each.numpy().tobytes() for each in found)).hexdigest())
"""


def test_splitting_sequences_among_threads_changes_no_bit():
    """With 3 and 16 threads the backward pass splits them into segments of several chunks, and of one."""

    def digests(threads):
        environment = with_support(MEGAC_NUM_THREADS=str(threads))
        return subprocess.check_output([sys.executable, "-c", DIGESTS], env=environment, text=True).split()

    alone = digests(1)
    assert len(set(alone)) == 9
    assert digests(3) == digests(16) == alone


def test_a_mamba_models_memory_is_linear_in_the_length(rng):
    model, peaks = hybrid("MM"), []
    for length in (4096, 4096, 40960):  # the first allocates the weights and their gradients
        tokens, before = rng.integers(50, size=(1, length)), megac.memory_stats()["allocated"]
        megac.reset_peak_memory()
        model(tokens, labels=tokens).mean().backward()
        peaks.append(megac.memory_stats()["max_allocated"] - before)
    assert peaks[1] < peaks[2] <= 10.1 * peaks[1], peaks


@pytest.mark.long
def test_rows_past_two_to_the_31_elements_match_the_same_rows_alone(rng):
    """The scan's input and the convolution's output are both that large. Needs 13 GiB."""
    config = config_of(heads=8, size=16, groups=8, state=1024, dtype="bfloat16")
    mixer, weights = mixer_of(config, rng)
    width, inner, length = len(weights["in_proj.weight"]), config.mamba_inner_size, 2 * CHUNK + 7
    documents = [16] * (2**31 // (width - inner - config.mamba_heads) // 16 + 1)
    rows, dy = rng.normal(size=(length, width)), megac.Tensor(rng.normal(size=(length, inner)), megac.bfloat16)

    def last_rows(earlier):
        mixer.zero_grad()
        given = megac.Tensor(rows, megac.bfloat16, requires_grad=True)
        projected = megac.cat([megac.zeros(1, width, dtype=megac.bfloat16).expand(sum(earlier), width), given])
        y = mixer._scan(projected, packed([*earlier, length]))[-length:]
        del projected
        y.backward(dy)
        gradients = (each.grad for each in (given, mixer.conv1d.weight, mixer.A_log, mixer.dt_bias, mixer.D))
        return [each.float().numpy() for each in (y, *gradients)]

    for found, expected in zip(last_rows(documents), last_rows([]), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
        assert expected.any()
