"""Printing a tensor, copying it and pickling it."""

from typing import Any

import numpy as np

from megac._C import Tensor, cat
from megac.dtypes import FLOATS


def _with_few_elements(x: Tensor, edge: int) -> Tensor:
    """Keeps what an abridged print shows, and one element for each of its gaps, so that little leaves the device."""
    for axis, length in enumerate(x.shape):
        if length > 2 * edge:
            x = cat([x.narrow(axis, 0, edge + 1), x.narrow(axis, length - edge, edge)], axis)
    return x


def _show(x: Tensor) -> str:
    """By NumPy's print options, with four digits."""
    options = np.get_printoptions()
    is_long = x.numel() > options["threshold"]
    shown = _with_few_elements(x.detach(), options["edgeitems"]) if is_long else x
    array = shown.numpy().astype(np.float32) if x.dtype in FLOATS.values() else shown.numpy()
    text = np.array2string(array, precision=4, separator=", ", prefix="tensor(", threshold=0 if is_long else None)
    notes = {
        f"shape={list(x.shape)}": is_long or (x.ndim > 1 and not x.numel()),
        f"dtype={x.dtype}": True,
        f"device={x.device!r}": x.device != "cpu",
        "requires_grad=True": x.requires_grad,
    }
    return f"tensor({', '.join([text, *(note for note, applies in notes.items() if applies)])})"


def _reduce(x: Tensor) -> tuple[Any, ...]:
    """A copy has the values, but no gradient and no place in a graph."""
    return Tensor, (x.numpy(), None, x.device, x.requires_grad and x.is_leaf)


METHODS: dict[str, Any] = {"__repr__": _show, "__reduce__": _reduce}
