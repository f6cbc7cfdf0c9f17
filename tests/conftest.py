"""Fixtures that all tests share.

`device` runs a test on the CPU and on CUDA. CUDA means the simulator, unless MEGAC_TEST_GPU=1 asks for a real GPU.
"""

import gc
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import megac

SIMULATOR = Path(__file__).parents[1] / "build" / "sim" / "cuda.so"
if os.environ.get("MEGAC_TEST_GPU") != "1":
    os.environ["MEGAC_CUDA_LIBRARY"] = str(SIMULATOR)
    os.environ.setdefault("MEGAC_CUDA_UNCACHED", "1")  # so that the simulator sees a write past the end of a tensor
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}  # so that no test reaches the network
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_cuda_attention = parameters.get("kernel") in ("plain", "mma", "hopper")
        if "cuda" in item.fixturenames or str(parameters.get("device")) == "cuda" or is_cuda_attention:
            item.add_marker("cuda")


def pytest_collection_finish():
    """Every job starts with a garbage collection, which need not walk through all that the tests have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_state():
    megac.set_device("cpu")
    megac.manual_seed(1234)


@pytest.fixture
def cuda():
    if os.environ.get("MEGAC_CUDA_LIBRARY") == str(SIMULATOR) and not SIMULATOR.exists():
        pytest.skip("the simulator is not built: run make sim")
    megac.set_device("cuda")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def tally(record_property):
    """Notes how a test's injected faults came out. `make test-long` ends with these counts."""
    return lambda counts: record_property("tally", str(dict(counts) if isinstance(counts, dict) else counts))


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", []):
        if "long" in report.keywords and (counts := dict(report.user_properties).get("tally")):
            terminalreporter.line(f"{report.nodeid}: {counts}")
