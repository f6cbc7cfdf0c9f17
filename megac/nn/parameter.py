"""A parameter and its one description, from which initialisation, gradient sums and checkpoints derive."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megac import _C, mpu
from megac._C import Tensor
from megac.core import random
from megac.core.dtypes import DType, float32
from megac.nn.init import Initializer
from megac.nn.split import Split

STATES = ("master", "exp_avg", "exp_avg_sq", "grad", "weight")  # as a unit numbers them


class Parameter(Tensor):
    """A tensor that is trained. `Parameter(data)` holds its values at once; `Parameter.described` only on first use.

    As a Tensor it is this rank's shard. The description can be read without making the storage.
    """

    name: str  # global: the same on every layout
    whole_shape: tuple[int, ...]
    stored_dtype: DType
    split: Split | None = None  # None: every tensor rank holds all of it
    decays: bool
    partial: bool | None = None  # whether tensor ranks each get a part of its gradient; None: if they split the tokens
    home: tuple[_C.Bucket, int] | None = None  # its unit and slot, if ZeRO shards its gradient or more
    _init: Initializer
    _seed: int
    _device: str

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad=requires_grad)
        self._describe(self.shape, self.dtype)
        self._device = self.device

    @classmethod
    def described(
        cls,
        whole_shape: tuple[int, ...],
        init: Initializer,
        dtype: DTypeLike = float32,
        split: Split | None = None,
        partial: bool | None = None,
    ) -> "Parameter":
        """`init` fills the whole tensor, with draws that depend on the seed and the name but not on the layout."""
        self = cls.__new__(cls)
        self._describe(whole_shape, np.dtype(dtype))
        self._init, self._seed, self._device = init, random.initial_seed(), _C.get_device()
        self.split, self.partial = split, partial
        return self

    def _describe(self, whole_shape: tuple[int, ...], dtype: DType) -> None:
        self.name, self.whole_shape, self.stored_dtype = random.next_label(), whole_shape, dtype
        self.decays = len(whole_shape) > 1
        self._tensor_rank = mpu.get_tensor_model_parallel_rank()

    def _materialize(self) -> None:
        """Called by the core on first use."""
        whole = _C.full(self.whole_shape, 0, float32, self._device)
        with random.keyed_by(self._seed, self.name):
            self._init(whole)
        self.assign(whole)

    @property
    def local_shape(self) -> tuple[int, ...]:
        split = self.split
        return tuple(split.width if split and split.axis == axis else n for axis, n in enumerate(self.whole_shape))

    @property
    def local_size(self) -> int:
        return math.prod(self.local_shape)

    @property
    def whole_size(self) -> int:
        return math.prod(self.whole_shape)

    def unique_size(self, tensor_rank: int) -> int:
        """How many of that rank's first elements are neither padding nor held by a lower rank."""
        if self.split is None:
            return 0 if tensor_rank else self.local_size
        return self.local_size // self.split.width * self.split.owned(tensor_rank)

    @property
    def trainable(self) -> bool:
        return not self._is_materialized or self.requires_grad

    def shard(self, whole: Any) -> Tensor:
        """This rank's part of a whole value: a Tensor, an array, or anything else that can be sliced."""
        if self.split is None:
            return whole if isinstance(whole, Tensor) else Tensor(whole[...], device="cpu")
        axis, ranges = self.split.axis, self.split.ranges[self._tensor_rank]
        slices = (whole[(*[slice(None)] * axis, slice(first, end))] for first, end in ranges if end > first)
        pieces = [piece if isinstance(piece, Tensor) else Tensor(piece, device="cpu") for piece in slices]
        if padding := self.split.width - self.split.held(self._tensor_rank):
            shape = (*self.whole_shape[:axis], padding, *self.whole_shape[axis + 1 :])
            dtype, device = (pieces[0].dtype, pieces[0].device) if pieces else (float32, "cpu")
            pieces.append(_C.full(shape, 0, dtype, device))
        return _C.cat(pieces, axis) if len(pieces) > 1 else pieces[0]

    def gather(self, local: Tensor | None = None) -> NDArray[Any]:
        """The whole value of this parameter, or of something sharded like it.

        The whole tensor group must call, and under ZeRO-3 the data group too.
        """
        local = (self._read_shard() if local is None else local).detach()
        if self.split is None:
            return local.numpy()
        shards = mpu.get_tensor_model_parallel_group().all_gather(local.unsqueeze(0)).numpy()
        whole = np.empty(self.whole_shape, shards.dtype)
        for shard, ranges in zip(shards, self.split.ranges, strict=True):
            places = np.concatenate([np.arange(first, end) for first, end in ranges])
            np.moveaxis(whole, self.split.axis, 0)[places] = np.moveaxis(shard, self.split.axis, 0)[: len(places)]
        return whole

    def assign(self, whole: Any) -> None:
        """Takes this rank's part of a whole value, without initialising first."""
        shape = tuple(getattr(whole, "shape", self.whole_shape))
        if shape != self.whole_shape:
            raise ValueError(f"{self.name} has shape {list(self.whole_shape)}, but was given {list(shape)}")
        self._write_shard(self.shard(whole))

    def _read_shard(self) -> Tensor:
        """From ZeRO-2 on, the whole data group must call."""
        return self.home[0].read(self.home[1], STATES.index("weight")) if self.home else self

    def _write_shard(self, local: Tensor) -> None:
        if self.home:
            self.home[0].write(self.home[1], STATES.index("weight"), local.to(self.dtype))
        elif self._is_materialized:
            self.copy_(local)
        else:
            Tensor.__init__(self, local, self.stored_dtype, self._device, True)

    def convert(self, dtype: DTypeLike) -> None:
        """Changes the stored type. Do so before making an optimizer."""
        if self._is_materialized and self.dtype != np.dtype(dtype):
            grad = None if self._has_optimizer else self.grad
            Tensor.__init__(self, self.detach(), dtype, self.device, self.requires_grad)
            self.home = None
            if grad is not None:
                self.grad = grad
        self.stored_dtype = np.dtype(dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has this rank's values and the description, but no gradient and no optimizer."""
        description = {name: value for name, value in vars(self).items() if name not in ("_init", "home")}
        return _rebuilt, (self.numpy(), self.requires_grad, description)

    def __repr__(self) -> str:
        """With the values if they are at hand: printing neither initialises nor gathers."""
        head = f"Parameter({self.name!r}, shape={list(self.whole_shape)}, dtype={self.stored_dtype.name})"
        return f"{head}\n{super().__repr__()}" if self._is_materialized and not self.home else head


def _rebuilt(values: NDArray[Any], requires_grad: bool, description: dict[str, Any]) -> Parameter:
    parameter = Parameter.__new__(Parameter)
    Tensor.__init__(parameter, values, None, description["_device"], requires_grad)
    vars(parameter).update(description)
    return parameter
