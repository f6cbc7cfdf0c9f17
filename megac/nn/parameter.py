"""A parameter and its description, from which initialization, gradient reduction, ZeRO and checkpoints all derive."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megac import _C
from megac._C import Tensor
from megac.core import random
from megac.core.dtypes import DType, float32
from megac.distributed.comm import GroupName, ProcessGroup, get_group
from megac.nn.init import Initializer
from megac.nn.split import Split


def _from_description(name: str, read: Callable[["Parameter"], Any]) -> Any:
    """A property of Tensor that `read` answers until the parameter is materialized."""
    in_tensor = getattr(Tensor, name)
    return property(lambda self: in_tensor.__get__(self) if self._is_materialized else read(self))


class Parameter(Tensor):
    """A tensor that is trained. `Parameter(data)` has its values at once; `Parameter.described` on first use.

    As a Tensor it is this rank's shard. The description, `requires_grad`, and the shard's shape, dtype and device can
    be used without materializing it. That matters in a constructor: initial values depend on the name, which the
    parameter gets only when the model is complete.
    """

    name: str  # global: the same under every parallel layout
    whole_shape: tuple[int, ...]  # of the full, unsharded tensor
    stored_dtype: DType
    decays: bool  # whether weight decay applies to it
    # The ranks among which `split` shards it. Without a split, each of them holds a copy.
    shard_group: GroupName = GroupName.TENSOR
    split: Split | None = None
    # Whether the gradients of those copies are partial sums, to be all-reduced. None: only under sequence parallelism.
    partial: bool | None = None
    # The ranks that hold the same shard and run other tokens. Their gradients are summed, and ZeRO shards among them.
    replica_group: GroupName = GroupName.DATA_WITH_CONTEXT
    # If set, it is a stack of tensors along its first axis, such as experts, and each of these ranks has an equal run
    # of them. `split` then shards each of those along another axis.
    stack_group: GroupName | None = None
    own_entries: range | None = None  # this rank's run, if it lacks some
    # The bucket that holds it, if that shards gradients or weights (ZeRO-2 or 3), or all-gathers in FP8.
    zero_bucket: _C.Bucket | None = None

    _shard_rank: int  # this rank's index in the shard group, which the model may outlive
    _described_groups: Mapping[GroupName, ProcessGroup] = {}  # `gather` needs these after `pretrain` has returned too
    _device: str
    _init: Initializer  # this and the next two are used to materialize it
    _seed: int
    _trainable: bool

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
        *,
        requires_grad: bool = True,
        shard_group: GroupName = GroupName.TENSOR,
        replica_group: GroupName = GroupName.DATA_WITH_CONTEXT,
        stack_group: GroupName | None = None,
    ) -> "Parameter":
        """`init` fills the full tensor, or one entry of a stack. Its random numbers depend on the seed and the name,
        but not on the layout."""
        self = cls.__new__(cls)
        self.split, self.partial, self.shard_group, self.replica_group = split, partial, shard_group, replica_group
        if split and len(split.ranges) != (ranks := get_group(shard_group).size):
            raise ValueError(f"the split has {len(split.ranges)} shards, but {shard_group.name} has {ranks} ranks")
        if stack_group is not None:
            self._describe_stack(stack_group, whole_shape[0])
        self._describe(whole_shape, np.dtype(dtype))
        groups = {name: get_group(name) for name in (shard_group, stack_group) if name is not None}
        self._described_groups = {name: group for name, group in groups.items() if group.size > 1}
        self._init, self._seed, self._device = init, random.initial_seed(), _C.get_device()
        self._trainable = requires_grad
        return self

    def _describe(self, whole_shape: tuple[int, ...], dtype: DType) -> None:
        self.name, self.whole_shape, self.stored_dtype = random.next_label(), whole_shape, dtype
        self.decays = len(whole_shape) > 1
        self._shard_rank = get_group(self.shard_group).rank

    def _describe_stack(self, name: GroupName, entries: int) -> None:
        group, self.stack_group = get_group(name), name
        if self.split and self.split.axis == 0:
            raise ValueError("the stack group divides the first axis, so the split needs another")
        if entries % group.size:
            raise ValueError(f"a stack of {entries} does not divide among the {group.size} ranks of {name.name}")
        if group.size > 1:
            self.own_entries = range(group.rank * entries // group.size, (group.rank + 1) * entries // group.size)

    def _initial_values(self, shape: tuple[int, ...], key: str) -> Tensor:
        full = _C.full(shape, 0, float32, self._device)
        with random.keyed_by(self._seed, key):
            self._init(full)
        return full

    def _materialize(self) -> None:
        """Called from C on first use."""
        if self.stack_group is None:
            self.assign(self._initial_values(self.whole_shape, self.name))
            return
        local = _C.full(self.local_shape, 0, self.stored_dtype, self._device)
        for place, entry in enumerate(self.own_entries or range(len(local))):
            full = self._initial_values(self.whole_shape[1:], f"{self.name} {entry}")
            local[place] = self._split_off(full.unsqueeze(0), range(1))[0]
        self._write_shard(local)

    shape = _from_description("shape", lambda self: self.local_shape)
    ndim = _from_description("ndim", lambda self: len(self.whole_shape))
    dtype = _from_description("dtype", lambda self: self.stored_dtype)
    device = _from_description("device", lambda self: self._device)

    def dim(self) -> int:
        return int(self.ndim)

    def numel(self) -> int:
        return math.prod(self.shape)

    def size(self, dim: int | None = None, /) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def requires_grad(self) -> bool:
        """Whether it trains. A frozen parameter has no gradient and no optimizer state."""
        return super().requires_grad if self._is_materialized else self._trainable

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True, /) -> Self:
        if self._is_materialized:
            return super().requires_grad_(requires_grad)
        self._trainable = bool(requires_grad)
        return self

    @property
    def unsplit_shape(self) -> tuple[int, ...]:
        """The shape of what this rank's shard group holds: the full tensor, or its run of a stack."""
        return (len(self.own_entries), *self.whole_shape[1:]) if self.own_entries else self.whole_shape

    @property
    def local_shape(self) -> tuple[int, ...]:
        split = self.split
        return tuple(split.width if split and split.axis == axis else n for axis, n in enumerate(self.unsplit_shape))

    @property
    def local_size(self) -> int:
        return math.prod(self.local_shape)

    @property
    def whole_size(self) -> int:
        return math.prod(self.whole_shape)

    @property
    def unique_size(self) -> int:
        """How many of the shard's leading elements are neither padding nor held by a lower rank of the shard group."""
        if self.split is None:
            return 0 if get_group(self.shard_group).rank else self.local_size
        return self.local_size // self.split.width * self.split.unique_width(self._shard_rank)

    def shard(self, whole: Any) -> Tensor:
        """This rank's shard of a full value: a Tensor, an array, or anything else that can be sliced."""
        return self._split_off(whole, self.own_entries)

    def _split_off(self, whole: Any, entries: range | None) -> Tensor:
        """Reads only this rank's slices of `whole`, within `entries` of its first axis."""
        run = [slice(entries.start, entries.stop)] if entries else []
        if self.split is None:
            part = whole[run[0]] if run else whole
            return part if isinstance(part, Tensor) else Tensor(part[...], device="cpu")
        axis, ranges = self.split.axis, self.split.ranges[self._shard_rank]
        outer = (*run, *[slice(None)] * (axis - len(run)))
        slices = (whole[(*outer, slice(start, end))] for start, end in ranges if end > start)
        tensors = [part if isinstance(part, Tensor) else Tensor(part, device="cpu") for part in slices]
        if padding := self.split.width - self.split.unpadded_width(self._shard_rank):
            sizes = (len(entries), *self.whole_shape[1:]) if entries else self.whole_shape
            shape = (*sizes[:axis], padding, *sizes[axis + 1 :])
            dtype, device = (tensors[0].dtype, tensors[0].device) if tensors else (float32, "cpu")
            tensors.append(_C.full(shape, 0, dtype, device))
        return _C.cat(tensors, axis) if len(tensors) > 1 else tensors[0]

    def gather(self, local: Tensor | None = None) -> NDArray[Any]:
        """The full value of this parameter, or of a tensor that is sharded like it.

        All ranks of the shard and stack groups must call, and from ZeRO-2 on those of the replica group too.
        """
        return self._unsplit(self._gather_stack((self._read_shard() if local is None else local).detach()))

    def _group_of(self, name: GroupName, ranks: int) -> ProcessGroup:
        """A copy of a parameter has no groups of its own, and takes the current ones."""
        group = self._described_groups.get(name, get_group(name))
        if group.size != ranks:
            raise RuntimeError(f"{self.name} is divided among {ranks} ranks, but {name.name} now has {group.size}")
        return group

    def _gather_stack(self, local: Tensor) -> Tensor:
        """The shards of all of a stack's entries."""
        if self.stack_group is None or not self.own_entries:
            return local
        return self._group_of(self.stack_group, self.whole_shape[0] // len(self.own_entries)).all_gather(local)

    def _unsplit(self, local: Tensor) -> NDArray[Any]:
        """Joins the shard group's shards."""
        if self.split is None or (self.split.is_whole and self.local_shape == self.unsplit_shape):
            return local.numpy()
        shards = self._group_of(self.shard_group, len(self.split.ranges)).all_gather(local.unsqueeze(0)).numpy()
        axis = self.split.axis
        full = np.empty((*local.shape[:axis], self.whole_shape[axis], *local.shape[axis + 1 :]), shards.dtype)
        for shard, ranges in zip(shards, self.split.ranges, strict=True):
            indices = np.concatenate([np.arange(start, end) for start, end in ranges])
            np.moveaxis(full, axis, 0)[indices] = np.moveaxis(shard, axis, 0)[: len(indices)]
        return full

    def assign(self, whole: Any) -> None:
        """Takes this rank's shard of a full value, without running the initializer."""
        shape = tuple(getattr(whole, "shape", self.whole_shape))
        if shape != self.whole_shape:
            raise ValueError(f"{self.name} has shape {list(self.whole_shape)}, but was given {list(shape)}")
        self._write_shard(self.shard(whole))

    def _read_shard(self) -> Tensor:
        """From ZeRO-2 on, all ranks of the replica group must call."""
        return self.zero_bucket.read(self, "weight") if self.zero_bucket else self

    def _write_shard(self, local: Tensor) -> None:
        if self.zero_bucket:
            self.zero_bucket.write(self, "weight", local.to(self.dtype))
        elif self._is_materialized:
            self.copy_(local)
        else:
            Tensor.__init__(self, local, self.stored_dtype, self._device, self._trainable)

    def convert(self, dtype: DTypeLike) -> None:
        """Changes the dtype. Do so before making an optimizer."""
        if self._is_materialized and self.dtype != np.dtype(dtype):
            if self.zero_bucket:
                self.zero_bucket.check_exact(self)
            grad = None if self._has_optimizer else self.grad
            Tensor.__init__(self, self.detach(), dtype, self.device, self.requires_grad)
            self.zero_bucket = None
            if grad is not None:
                self.grad = grad
        self.stored_dtype = np.dtype(dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has this rank's values and the description, but no gradient and no optimizer."""
        if self.zero_bucket:
            self.zero_bucket.check_exact(self)
        description = {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}
        description["_tensor_rank"] = description.pop("_shard_rank")
        description |= {key: description[key].name for key in _GROUPS if key in description}
        return _rebuilt, (self.numpy(), self.requires_grad, description)

    def __repr__(self) -> str:
        """Shows the values only if that needs neither initialization nor an all-gather."""
        head = f"Parameter({self.name!r}, shape={list(self.whole_shape)}, dtype={self.stored_dtype.name})"
        return f"{head}\n{super().__repr__()}" if self._is_materialized and not self.zero_bucket else head


def unmaterialized_bytes(parameters: Iterable[Parameter]) -> int:
    """The size of the weights that have no storage yet."""
    distinct = {id(parameter): parameter for parameter in parameters}.values()
    return sum(p.local_size * p.stored_dtype.itemsize for p in distinct if not p._is_materialized)


_NOT_PICKLED = ("_init", "_trainable", "_described_groups", "zero_bucket")
_GROUPS = ("shard_group", "replica_group", "stack_group")


def _rebuilt(values: NDArray[Any], requires_grad: bool, description: dict[str, Any]) -> Parameter:
    """Stored pickles name this function and the description's keys, so neither can change."""
    parameter = Parameter.__new__(Parameter)
    Tensor.__init__(parameter, values, None, description["_device"], requires_grad)
    attributes = vars(parameter)
    attributes.update(description | {key: GroupName[description[key]] for key in _GROUPS if key in description})
    parameter._shard_rank = attributes.pop("_tensor_rank")
    return parameter
