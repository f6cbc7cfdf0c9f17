"""The CPU backend with other thread counts and SIMD levels. A process fixes both, so each runs in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from megac import _C
from megac.core import devices

TESTS = Path(__file__).parents[1]
LEVELS = ["baseline", "avx2", "avx512"]
DIGEST = """
import hashlib, numpy, megac
from support.models import tiny_gpt, train_step
digest, rng = hashlib.sha256(), numpy.random.default_rng(0)
tokens = rng.integers(700, size=(3, 301))
for kind in (megac.float32, megac.bfloat16):
    model = tiny_gpt(hidden_size=96, num_query_groups=2, vocab_size=700, max_position_embeddings=300, params_dtype=kind)
    optimizer = megac.optim.AdamW(model, clip_grad=0.1)
    for step in range(2):
        digest.update(repr(train_step(model, optimizer, tokens, step)).encode())
    digest.update(b"".join(value.tobytes() for value in model.state_dict().values()))
    digest.update(model(tokens[:1, :5]).numpy().tobytes())
    for m, n, k in [(700, 130, 1100), (2300, 300, 520)]:  # threads help with each other's tiles, in several passes
        x, w, dy = (megac.tensor(rng.normal(size=shape), kind) for shape in [(m, k), (n, k), (m, n)])
        y = megac.nn.functional.linear(x.requires_grad_(), w.requires_grad_())
        y.backward(dy)
        digest.update(b"".join(value.detach().numpy().tobytes() for value in (y, x.grad, w.grad)))
print(megac.describe_device(), digest.hexdigest())
"""


def python(*arguments, **environment):
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), *sys.path])
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_results_do_not_depend_on_the_number_of_threads():
    one, five = (python("-c", DIGEST, MEGAC_NUM_THREADS=count) for count in "15")
    assert "5 threads" in five
    assert five.split()[-1] == one.split()[-1]


@pytest.mark.parametrize("level", LEVELS[: LEVELS.index(_C.vector_level())])
def test_the_kernels_are_right_at_each_lower_vector_level(level):
    files = [TESTS / "ops" / f"test_{name}.py" for name in ("definitions", "against_numpy", "cpu_gemm")]
    python("-m", "pytest", "-q", *files, TESTS / "attention", "-k", "cpu and not cuda", MEGAC_CPU_LEVEL=level)


@pytest.mark.parametrize("level", ["avx-2", *LEVELS[LEVELS.index(_C.vector_level()) + 1 :]])
def test_a_level_that_the_processor_lacks_is_refused(monkeypatch, level):
    monkeypatch.setenv("MEGAC_CPU_LEVEL", level)
    with pytest.raises(_C.DeviceError, match=f"MEGAC_CPU_LEVEL is '{level}', but this processor runs baseline"):
        devices._open("cpu")
