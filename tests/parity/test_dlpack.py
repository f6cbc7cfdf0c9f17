"""Memory shared with PyTorch through DLPack."""

import pytest
import torch

import megac


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "int64", "int32", "bool"])
def test_a_write_on_either_side_shows_on_the_other(name):
    theirs, ours = torch.zeros(2, 3, dtype=getattr(torch, name)), megac.zeros(2, 3, dtype=getattr(megac, name))
    imported, exported = megac.from_dlpack(theirs), torch.from_dlpack(ours)
    assert imported.dtype == ours.dtype and exported.dtype == theirs.dtype
    imported[0], theirs[1, 0], exported[0], ours[1, 0] = 1, 1, 1, 1
    assert imported.tolist() == theirs.tolist() == exported.tolist() == ours.tolist() == [[1, 1, 1], [1, 0, 0]]


def test_strided_tensors_and_bare_capsules_are_accepted():
    theirs = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[1::2]
    assert megac.from_dlpack(theirs).tolist() == theirs.tolist()
    assert megac.from_dlpack(torch.utils.dlpack.to_dlpack(theirs)).tolist() == theirs.tolist()


def test_pytorch_computes_a_function_inside_our_graph():
    class Softplus(megac.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return megac.from_dlpack(torch.nn.functional.softplus(torch.from_dlpack(x)))

        @staticmethod
        def backward(ctx, grad):
            return megac.from_dlpack(torch.from_dlpack(grad) * torch.from_dlpack(ctx.saved_tensors[0]).sigmoid())

    x = megac.randn(5, 7, requires_grad=True)
    Softplus.apply(x * 2).sum().backward()
    assert megac.allclose(x.grad, 2 * (2 * x).sigmoid())
