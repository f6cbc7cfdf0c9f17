"""How one of Hugging Face's architectures is described. Import and export both follow from the description."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NoReturn, TypeAlias

import numpy as np

from megac.checkpoint.tensor_files import Array
from megac.core.dtypes import float32
from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.model import ModelConfig

Shape: TypeAlias = tuple[int, ...]

# Export writes the first name of each.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "squared_relu",
    "linear": "identity",
}


class Settings:
    """A config.json, or an object inside one. Every read checks the type, and an error names the key."""

    def __init__(self, record: Mapping[str, Any], where: object) -> None:
        self.record, self.where = record, where

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """Without a default the key must be there. Null counts as absent."""
        if self.record.get(key) is None and default is not ...:
            return default
        return get_field(self.record, key, kind, self.where)

    def expect(self, key: str, *supported: Any) -> Any:
        """The key's value, which must be one of these, and is the first if absent."""
        value = self.record.get(key)
        if value is not None and value not in supported:
            self.refuse(f"{key} is {value!r:.80}, and only {' or '.join(map(repr, supported))} is supported")
        return supported[0] if value is None else value

    def with_aliases(self, aliases: Mapping[str, str]) -> "Settings":
        """Each alias that is there wins over the key that it stands for."""
        given = {key: self.record[alias] for alias, key in aliases.items() if alias in self.record}
        return Settings({**self.record, **given}, self.where)

    def expect_full_attention(self, length: int) -> None:
        """For a family without windows. transformers would still cut its KV cache to one."""
        for key in ("sliding_window", "attention_chunk_size"):
            if (size := self.get(key, int, length)) < length:
                self.refuse(f"{key} is {size}, and only attention over the whole context is supported")
        if odd := [kind for kind in self.get("layer_types", list, []) if kind != "full_attention"]:
            self.refuse(f"layer_types has {odd[0]!r:.80}, and only 'full_attention' is supported")

    def activation(self, key: str, default: str) -> str:
        return _ACTIVATIONS[self.expect(key, *dict.fromkeys([default, *_ACTIVATIONS]))]

    def refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self.where}: {reason}")


def activation_name(config: ModelConfig) -> str:
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)


@dataclass(frozen=True)
class Rule:
    """One of our tensors, and the names that it has there.

    Our rows may be `groups` runs, each made of fused parts in the proportions `parts`. They keep each part together:
    as a tensor of its own, or if there is one name for all, end to end.
    """

    ours: str
    theirs: tuple[str, ...]
    parts: tuple[int, ...] = (1,)
    groups: int = 1
    transposed: bool = False

    def _rows(self, rows: int) -> list[int]:
        return [rows // sum(self.parts) * part for part in self.parts]

    def their_shapes(self, shape: Shape) -> list[Shape]:
        shapes = [(rows, *shape[1:]) for rows in self._rows(shape[0])] if len(self.theirs) > 1 else [shape]
        return [shape[::-1] if self.transposed else shape for shape in shapes]

    def join(self, arrays: Sequence[Array]) -> Array:
        if len({array.dtype for array in arrays}) > 1:
            arrays = [array.astype(float32) for array in arrays]
        arrays = [array.T if self.transposed else array for array in arrays]
        if len(self.parts) == 1:
            return arrays[0]
        if len(arrays) == 1:
            arrays = np.split(arrays[0], list(accumulate(self._rows(len(arrays[0]))))[:-1])
        rest = arrays[0].shape[1:]
        return np.concatenate([array.reshape(self.groups, -1, *rest) for array in arrays], 1).reshape(-1, *rest)

    def split(self, array: Array) -> list[Array]:
        rest, borders = array.shape[1:], list(accumulate(self._rows(len(array) // self.groups)))[:-1]
        arrays = [part.reshape(-1, *rest) for part in np.split(array.reshape(self.groups, -1, *rest), borders, 1)]
        if len(self.theirs) < len(arrays):
            arrays = [np.concatenate(arrays)]
        return [array.T if self.transposed else array for array in arrays]


def module(
    ours: str, *theirs: str, parts: tuple[int, ...] = (1,), groups: int = 1, transposed: bool = False
) -> Iterator[Rule]:
    """The rules of a module's weight and bias."""
    for leaf in ("weight", "bias"):
        yield Rule(f"{ours}.{leaf}", tuple(f"{name}.{leaf}" for name in theirs), parts, groups, transposed)


def qkv(config: ModelConfig, ours: str, *theirs: str, transposed: bool = False) -> Iterator[Rule]:
    """The same for a fused projection, from their queries, keys and values."""
    parts = (config.num_attention_heads // config.query_groups, 1, 1)
    return module(ours, *theirs, parts=parts, groups=config.query_groups, transposed=transposed)


@dataclass(frozen=True)
class Family:
    """`write_config` need refuse nothing: a model is exported only if `read_config` gives its settings back.

    A rule for a parameter that the model lacks is passed over. `rename` maps a name found in a file to the one that
    the rules use, or to None for a tensor to skip. `zeros` names the tensors that they have and we lack, with their
    shapes: the two models are the same while those are zero.
    """

    model_type: str
    architecture: str
    read_config: Callable[[Settings], ModelConfig]
    write_config: Callable[[ModelConfig], dict[str, Any]]
    rules: Callable[[ModelConfig], Iterable[Rule]]
    rename: Callable[[str], str | None]
    zeros: Callable[[ModelConfig], Mapping[str, Shape]] = lambda _: {}
