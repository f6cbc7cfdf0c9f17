"""Memory shared with NumPy through DLPack. tests/parity does the same with PyTorch."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.models import tiny_gpt

import megac

DTYPES = [np.float32, np.float16, np.int64, np.int32, np.bool_]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3)])
def test_values_are_imported_and_exported(rng, dtype, shape):
    array = np.asarray(rng.integers(0, 3, shape), dtype)
    assert_array_equal(megac.from_dlpack(array).numpy(), array, strict=True)
    assert_array_equal(np.from_dlpack(megac.tensor(array)), array, strict=True)


def test_imported_memory_is_shared_and_lives_as_long_as_the_tensor():
    array = np.zeros((2, 3), np.float32)
    tensor, alive = megac.from_dlpack(array), weakref.ref(array)
    array[0], tensor[1] = 1, 2
    assert tensor.tolist() == array.tolist() == [[1] * 3, [2] * 3]
    del array
    assert alive() is not None
    del tensor
    assert alive() is None


def test_exported_memory_is_shared_and_lives_as_long_as_the_array():
    before = megac.memory_stats()["allocations"]
    tensor = megac.zeros(3)
    array = np.from_dlpack(tensor)
    tensor.fill_(5).__dlpack__()  # a capsule that nobody takes
    del tensor
    assert array.tolist() == [5, 5, 5] and megac.memory_stats()["allocations"] == before + 1
    del array
    assert megac.memory_stats()["allocations"] == before


def test_what_cannot_be_shared_is_copied():
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    frozen = array.view()
    frozen.flags.writeable = False
    for view in (array.T, array[:, ::-1, 1::2], np.broadcast_to(array[0, 0], (3, 4)), frozen):
        tensor = megac.from_dlpack(view)
        assert_array_equal(tensor.numpy(), view)
        tensor.zero_()
        assert array.sum() == 276


def test_ops_read_unaligned_imported_memory_and_do_not_overwrite_it(rng):
    array = rng.normal(size=1 + 9 * 64).astype(np.float32)[1:].reshape(9, 64)
    kept, norm, weight = array.copy(), megac.nn.LayerNorm(64), megac.randn(64, 64)

    def results(x):
        loss = megac.nn.functional.cross_entropy(x, np.arange(9)) + (norm(x) @ weight).sum()
        loss.backward(), (x * x).backward(x.detach())
        return loss.item(), x.grad.tolist()

    assert results(megac.from_dlpack(array).requires_grad_()) == results(megac.tensor(kept, requires_grad=True))
    assert_array_equal(array, kept)


def test_an_optimizers_weights_are_exported_as_copies():
    model = tiny_gpt()
    optimizer, weight = megac.optim.AdamW(model), next(model.parameters())
    assert not np.shares_memory(np.from_dlpack(weight), np.from_dlpack(weight))
    with pytest.raises(BufferError, match="only as copies"):
        optimizer.parameters[0].__dlpack__(copy=False)


def test_a_gpu_tensor_round_trips_as_a_capsule_and_is_copied_to_the_host(cuda):
    tensor = megac.zeros(3)
    assert tensor.__dlpack_device__() == (2, 0)
    twin = megac.from_dlpack(tensor.__dlpack__(max_version=(1, 0))).fill_(4)
    assert twin.device == "cuda" and np.from_dlpack(tensor, device="cpu").tolist() == [4, 4, 4]


def test_invalid_imports_and_exports_are_refused():
    with pytest.raises(TypeError, match="64-bit elements"):
        megac.from_dlpack(np.ones(2))
    with pytest.raises(ValueError, match="7 axes"):
        megac.from_dlpack(np.ones([1] * 7, np.float32))
    with pytest.raises(TypeError, match="got list"):
        megac.from_dlpack([1.0])
    megac.from_dlpack(capsule := megac.ones(2).__dlpack__())
    with pytest.raises(TypeError, match="an unused DLPack capsule"):
        megac.from_dlpack(capsule)
