"""Every optimizer leaves the host free to run ahead of the GPU."""

import pytest
from support.optimizers import RowNormalized
from support.simulator import needs_simulator, take_counts

from megac import nn, optim

LOW = optim.Precision("bf16", "fp16", "fp8", "fp16")


@needs_simulator
@pytest.mark.parametrize("kind, precision", [(optim.Muon, LOW), (optim.Lion, None), (RowNormalized, None)])
def test_a_step_waits_for_the_device_once(cuda, kind, precision):
    optimizer = kind(nn.Linear(8, 8).bfloat16(), lr=0.1, weight_decay=0.1, clip_grad=1, precision=precision)
    optimizer.step()
    take_counts()
    optimizer.step()
    assert take_counts()["waits for kernels"] == 1
