"""Sharing memory with NumPy, PyTorch and whatever else speaks DLPack."""

from typing import Any

from megac import _C
from megac._C import Tensor

_HOST, _CUDA = (1, 0), 2


def from_dlpack(source: Any) -> Tensor:
    """A tensor on the memory of another library's array, outside the graph. One that is read-only, or whose elements
    do not lie in order, is copied."""
    if isinstance(source, Tensor):
        return source.detach()
    if not hasattr(source, "__dlpack__"):
        return _C.from_capsule(source)
    if source.__dlpack_device__()[0] == _CUDA:
        _C.describe_device("cuda")  # opens it
    try:
        capsule = source.__dlpack__(max_version=(1, 0))
    except TypeError:  # the protocol's way to find a library that is older than its version 1
        capsule = source.__dlpack__()
    return _C.from_capsule(capsule)


def _export(
    x: Tensor,
    *,
    stream: object = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    """The values are ready on return, whatever the stream."""
    if dl_device is not None and tuple(dl_device) != x.__dlpack_device__():
        if tuple(dl_device) != _HOST or copy is False:
            raise BufferError(f"a tensor on {x.device} cannot be shared on DLPack's device {tuple(dl_device)}")
        x, copy = x.detach().cpu(), True
    return x._to_capsule(max_version is not None and max_version[0] >= 1, None if copy is None else bool(copy))


METHODS: dict[str, Any] = {"__dlpack__": _export}
