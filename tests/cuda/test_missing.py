"""A job on a machine that lacks a driver, a supported GPU, a launcher or NCCL stops with the cause."""

import shutil
import subprocess
import sys

import pytest
from support.jobs import TINY, words
from support.ranks import with_support
from support.simulator import LIBRARY, needs_simulator

pytestmark = needs_simulator

TWO_RANKS = {"WORLD_SIZE": "2", "RANK": "0"}


@pytest.mark.parametrize(
    "variables, cause",
    [
        ({"MEGAC_CUDA_LIBRARY": "absent.so"}, "built without CUDA"),
        ({"CUDASIM_DRIVER": "0"}, "no NVIDIA driver is installed"),
        ({"CUDASIM_DRIVER": "12080"}, "the NVIDIA driver serves CUDA 12.8, and megac was built for CUDA 13"),
        ({"CUDASIM_MAJOR": "7"}, "has compute capability 7.0, and megac needs 8.0 or later"),
        ({"CUDASIM_MAJOR": "13"}, "unsupported toolchain. Build megac for this GPU"),
        (TWO_RANKS, "2 GPU ranks cannot find each other: set MASTER_ADDR"),
        (TWO_RANKS | {"MASTER_ADDR": "127.0.0.1", "MEGAC_CUDA_LIBRARY": "./cuda.so"}, "GPU ranks need NCCL"),
    ],
    ids=["build", "driver", "old driver", "old GPU", "new GPU", "launcher", "nccl"],
)
def test_what_is_missing_is_named_before_step_1(tmp_path, variables, cause):
    shutil.copy(LIBRARY, tmp_path)  # away from NCCL's stand-in
    command = [sys.executable, "-m", "megac", "pretrain", "gpt", *words(TINY, "--device cuda")]
    ended = subprocess.run(command, cwd=tmp_path, env=with_support(**variables), capture_output=True, text=True)
    assert ended.returncode == 1
    assert len(ended.stderr.splitlines()) == 1
    assert cause in ended.stderr
    assert "iteration" not in ended.stdout
