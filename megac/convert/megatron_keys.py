"""Turns the keys of a `torch_dist` checkpoint into one tensor for each layer and expert.

Its tensors are global, whatever the parallel layout was. Equal layers are stacked under one key, and so are experts.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial

from megac import _C
from megac.checkpoint.tensor_files import TensorSpec
from megac.convert.architecture import Shape
from megac.convert.chunks import Chunked, concatenate
from megac.convert.megatron_names import model_tensors, renamed
from megac.convert.weights import Lazy, LazyTensor
from megac.core.dtypes import DType
from megac.errors import InputError
from megac.model.layer_spec import MAX_LAYERS
from megac.nn import Parameter

_STACKED_LAYERS = re.compile(r"^decoder\.layers\.(?![0-9])")
_STACKED_EXPERTS = re.compile(r"\.experts\.experts\.(?![0-9])")
# The endings of the keys that a fused tensor is saved under, in the order of its rows.
_PARTS = (
    (r"\.mixer\.in_proj\.weight", (".z", ".x", ".B", ".C", ".dt")),
    (r"\.mixer\.conv1d\.(weight|bias)", (".x", ".B", ".C")),
    (r"\.linear_fc1\.(weight|bias)", ("_w", "_v")),
)


def _unstacked(key: str, tensor: Chunked) -> Iterator[tuple[str, Chunked]]:
    for pattern, limit in ((_STACKED_LAYERS, MAX_LAYERS), (_STACKED_EXPERTS, _C.MAX_ROUTER_EXPERTS)):
        if match := pattern.search(key):
            for number, entry in enumerate(tensor.entries(limit)):
                yield from _unstacked(f"{key[: match.end()]}{number}.{key[match.end() :]}", entry)
            return
    yield key.replace(".experts.experts.", ".experts.local_experts."), tensor


def by_name(tensors: Mapping[str, Chunked]) -> dict[str, Chunked]:
    """Takes tensors by their keys, and returns them under megac's names."""
    found = dict(item for key, tensor in tensors.items() for item in _unstacked(key, tensor.checked()))
    for pattern, endings in _PARTS:
        for name in [key.removesuffix(endings[0]) for key in found if re.search(f"{pattern}{endings[0]}$", key)]:
            if all(name + ending in found for ending in endings):
                found[name] = concatenate([found.pop(name + ending) for ending in endings])
    return {renamed(name): tensor for name, tensor in found.items()}


def lazy_tensors(
    parameters: dict[str, Parameter], found: Mapping[str, Chunked], where: object, dtype: DType | None = None
) -> dict[str, Lazy]:
    """Checks `found` against the parameters, and stacks the experts."""

    def lazy(name: str, _: Parameter, shape: Shape) -> LazyTensor:
        if (tensor := found[name]).shape != shape:
            raise InputError(
                f"{tensor.name} gives {name} the shape {list(tensor.shape)}, but the args imply {list(shape)}"
            )
        return LazyTensor(TensorSpec(shape, dtype or tensor.dtype), partial(tensor.read, dtype))

    return model_tensors(parameters, found, lazy, where)
