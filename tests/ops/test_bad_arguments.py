"""A wrong shape, dtype or index from Python raises an exception that says what was wrong, and leaks nothing."""

import numpy as np
import pytest
from support.models import tiny_gpt

import megac
from megac import nn, ones
from megac.nn import functional

IDS = np.ones((2, 3), int)
CASES = [
    (lambda: ones(2, 3) + ones(4), ValueError, r"\[2, 3\] and \[4\] do not broadcast"),
    (lambda: ones(2, 3) @ ones(2, 3), ValueError, "matmul: shapes"),
    (lambda: ones(2, 2, 3) @ ones(3, 3, 2), ValueError, "does not broadcast"),
    (lambda: ones(2, 2) @ ones(2, 2).bfloat16(), TypeError, "bfloat16, expected float32"),
    (lambda: ones(2) & ones(2), TypeError, "take bool tensors"),
    (lambda: ones(2) + "1", TypeError, "str"),
    (lambda: megac.where(ones(2), 1, 0), TypeError, "expected bool"),
    (lambda: ones(6).reshape(4, -1), ValueError, "cannot reshape"),
    (lambda: ones(6).reshape(-1, -1), ValueError, "cannot reshape"),
    (lambda: ones(2, 3).permute(0, 0), ValueError, "named twice"),
    (lambda: ones(2, 3).permute(0), ValueError, "axes"),
    (lambda: ones(2, 3).sum(2), IndexError, "no axis 2"),
    (lambda: ones(2, 3).expand(2, 4), ValueError, "does not broadcast"),
    (lambda: ones(2, 3).narrow(1, 2, 2), IndexError, "narrow"),
    (lambda: ones(2, 3)[2], IndexError, "2"),
    (lambda: ones(2, 3)[0, 0, 0], IndexError, r"\[2, 3\]"),
    (lambda: ones(2, 3)[np.array([2])], IndexError, r"outside \[0, 2\)"),
    (lambda: megac.gather(ones(2, 3), 1, IDS * 3), IndexError, r"gather: index 3 is outside \[0, 3\)"),
    (lambda: megac.split(ones(2, 3), [1, 1], 1), ValueError, "do not make up axis 1"),
    (lambda: ones(0).max(), ValueError, "no maximum or minimum"),
    (lambda: ones(2).item(), ValueError, "not one number"),
    (lambda: ones(-1), ValueError, "negative size"),
    (lambda: ones(*[1] * 7), ValueError, "more than 6 axes"),
    (lambda: ones(2, dtype=np.complex64), TypeError, "complex64"),
    (lambda: ones(2, device="tpu"), ValueError, "expected 'cpu' or 'cuda'"),
    (lambda: ones(2).copy_(ones(3)), ValueError, "does not broadcast"),
    (lambda: megac.tensor(["a"]), TypeError, "array of numbers"),
    (lambda: megac.cat([ones(2, 3), ones(2, 4)]), ValueError, "cat: a part has shape"),
    (lambda: megac.cat([]), ValueError, "cat"),
    (lambda: megac.arange(2).requires_grad_(), TypeError, "floating-point"),
    (lambda: ones(2, requires_grad=True).backward(), ValueError, "needs a gradient"),
    (lambda: ones(2, requires_grad=True).backward(ones(3)), ValueError, r"shape \[3\], expected \[2\]"),
    (lambda: (ones(2, requires_grad=True) * 2).zero_(), RuntimeError, "in place"),
    (lambda: nn.Linear(3, 4)(ones(2, 4)), ValueError, r"input has shape \[2, 4\], expected \[2, 3\]"),
    (lambda: nn.Linear(3, 4)(ones(2, 3).half()), TypeError, "float16, expected float32"),
    (lambda: nn.Linear(3, 4)(np.ones((2, 3))), TypeError, "expected a megac.Tensor"),
    (lambda: functional.linear(ones(2, 3), ones(4, 3), ones(3)), ValueError, "the bias has shape"),
    (lambda: nn.LayerNorm(3)(ones(2, 4)), ValueError, "norm: the input has shape"),
    (lambda: functional.dropout(ones(2), 1.5), ValueError, "probability is 1.5"),
    (lambda: functional.cross_entropy(ones(2, 3), [0, 3]), IndexError, r"3 at position 1 is outside \[0, 3\)"),
    (lambda: functional.cross_entropy(ones(2, 3), [0]), ValueError, "labels has shape"),
    (lambda: tiny_gpt()(IDS * 50), IndexError, r"token id 50 at position 0 is outside \[0, 50\)"),
    (lambda: tiny_gpt()(-IDS), IndexError, "token id -1"),
    (lambda: tiny_gpt()(IDS * 1.0), TypeError, "token id must be an int64"),
    (lambda: tiny_gpt()(IDS[0]), ValueError, r"expected \[batch, sequence\]"),
    (lambda: tiny_gpt()(IDS[:, :0]), ValueError, "2 x 0 tokens"),
    (lambda: tiny_gpt()(IDS, IDS * 64), IndexError, "position id 64"),
    (lambda: tiny_gpt()(IDS, IDS[:, :2]), ValueError, "position ids have shape"),
    (lambda: tiny_gpt()(IDS, attention_mask=IDS.T), ValueError, "does not fit"),
    (lambda: tiny_gpt()(IDS, labels=IDS * 50), IndexError, "label 50"),
    (lambda: tiny_gpt()(IDS, labels=IDS.T), ValueError, "does not start with the batch's"),
]


@pytest.mark.parametrize("call, error, message", CASES, ids=[case[2] for case in CASES])
def test_a_wrong_argument_raises(call, error, message):
    before = megac.memory_stats()["allocations"]
    with pytest.raises(error, match=message):
        call()
    assert megac.memory_stats()["allocations"] <= before


def test_tensors_on_two_devices_do_not_mix(cuda):
    with pytest.raises(ValueError, match="on cuda and another on cpu"):
        ones(2) + ones(2, device="cpu")
    with pytest.raises(ValueError, match="on cpu, expected cuda"):
        nn.Linear(2, 2)(ones(1, 2, device="cpu"))
