"""Describes a Hugging Face architecture: its config keys and tensor names. Import and export both use this."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NoReturn, TypeAlias

import numpy as np

from megac.checkpoint.tensor_files import Array
from megac.core.dtypes import float32
from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.model import ModelConfig
from megac.model.layer_spec import MAX_LAYERS

Shape: TypeAlias = tuple[int, ...]

MTP_DEPTHS = "num_nextn_predict_layers"

# From Hugging Face's names to megac's. Where several mean the same, an export writes the first.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "squared_relu",
    "linear": "identity",
}


class ConfigReader:
    """Reads a config.json, an object inside one, or Megatron's args. Every error names the file and the key."""

    def __init__(self, record: Mapping[str, Any], where: object) -> None:
        self.record, self.where = record, where

    def get(self, key: str, expected: Any, default: Any = ...) -> Any:
        """Returns the value as the type `expected`. Without a default, the key is required. Null counts as absent."""
        return get_field(self.record, key, expected, self.where, default)

    def get_or_null(self, key: str, expected: Any, default: Any) -> Any:
        """Like `get`, for a key whose null means something other than its default."""
        return self.get(key, expected, None if key in self.record else default)

    def layer_count(self, default: Any = ...) -> int:
        if not 1 <= (layers := self.get("num_hidden_layers", int, default)) <= MAX_LAYERS:
            self.refuse(f"num_hidden_layers is {layers}, expected 1 to {MAX_LAYERS}")
        return int(layers)

    def expect(self, key: str, *supported: Any) -> Any:
        """Returns the value, which must be one of `supported`. The first of those is the default."""
        value = self.record.get(key)
        if value is not None and value not in supported:
            self.refuse(f"{key} is {value!r:.80}, and only {' or '.join(map(repr, supported))} is supported")
        return supported[0] if value is None else value

    def with_values(self, **values: Any) -> "ConfigReader":
        return ConfigReader({**self.record, **values}, self.where)

    def with_aliases(self, aliases: Mapping[str, str]) -> "ConfigReader":
        """`aliases` maps each alias to its key. An alias that is present overrides the key, as in transformers."""
        given = {key: self.record[alias] for alias, key in aliases.items() if alias in self.record}
        return ConfigReader({**self.record, **given}, self.where)

    def expect_attention(self, length: int, kind: str = "full_attention") -> None:
        """Refuses a sliding window: transformers limits the KV cache to it even in an architecture without windows."""
        for key in ("sliding_window", "attention_chunk_size"):
            if (size := self.get(key, int, length)) < length:
                self.refuse(f"{key} is {size}, and only attention over the whole context is supported")
        if unsupported := [each for each in self.get("layer_types", list[str], []) if each != kind]:
            self.refuse(f"layer_types has {unsupported[0]!r:.80}, and only {kind!r} is supported")

    def activation(self, key: str, default: str) -> str:
        return _ACTIVATIONS[self.expect(key, *dict.fromkeys([default, *_ACTIVATIONS]))]

    def refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self.where}: {reason}")


def activation_name(config: ModelConfig) -> str:
    return next(hf_name for hf_name, name in _ACTIVATIONS.items() if name == config.activation)


@dataclass(frozen=True)
class WeightMapping:
    """Maps one megac tensor to one or more Hugging Face tensors.

    A fused megac tensor, such as QKV, has `groups` blocks of rows. Each block holds a slice of every part, in the
    proportions `parts`. Hugging Face keeps each part contiguous: as a tensor of its own or, if there is only one name,
    concatenated with the others.

    megac stacks a layer's experts. Hugging Face does too, under `stacked_name`, or else has each expert's tensors under
    `hf_names`, with its number in place of the braces.
    """

    name: str
    hf_names: tuple[str, ...]
    parts: tuple[int, ...] = (1,)
    groups: int = 1
    transposed: bool = False
    stacked_name: str | None = None

    def of_expert(self, number: int) -> "WeightMapping":
        return replace(self, hf_names=tuple(name.format(number) for name in self.hf_names), stacked_name=None)

    def _part_rows(self, rows: int) -> list[int]:
        return [rows // sum(self.parts) * part for part in self.parts]

    def hf_shapes(self, shape: Shape) -> list[Shape]:
        shapes = [(rows, *shape[1:]) for rows in self._part_rows(shape[0])] if len(self.hf_names) > 1 else [shape]
        return [shape[::-1] if self.transposed else shape for shape in shapes]

    def from_hf(self, arrays: Sequence[Array]) -> Array:
        if len({array.dtype for array in arrays}) > 1:
            arrays = [array.astype(float32) for array in arrays]
        arrays = [array.T if self.transposed else array for array in arrays]
        if len(self.parts) == 1:
            return arrays[0]
        if len(arrays) == 1:
            arrays = np.split(arrays[0], list(accumulate(self._part_rows(len(arrays[0]))))[:-1])
        rest = arrays[0].shape[1:]
        return np.concatenate([array.reshape(self.groups, -1, *rest) for array in arrays], 1).reshape(-1, *rest)

    def to_hf(self, array: Array) -> list[Array]:
        rest, boundaries = array.shape[1:], list(accumulate(self._part_rows(len(array) // self.groups)))[:-1]
        arrays = [part.reshape(-1, *rest) for part in np.split(array.reshape(self.groups, -1, *rest), boundaries, 1)]
        if len(self.hf_names) < len(arrays):
            arrays = [np.concatenate(arrays)]
        return [array.T if self.transposed else array for array in arrays]


def module_mappings(
    name: str, *hf_names: str, parts: tuple[int, ...] = (1,), groups: int = 1, transposed: bool = False
) -> Iterator[WeightMapping]:
    """Yields the mappings of a module's weight and bias."""
    for leaf in ("weight", "bias"):
        yield WeightMapping(
            f"{name}.{leaf}", tuple(f"{hf_name}.{leaf}" for hf_name in hf_names), parts, groups, transposed
        )


def qkv_mappings(config: ModelConfig, name: str, *hf_names: str, transposed: bool = False) -> Iterator[WeightMapping]:
    """Yields the mappings of the fused QKV projection, whose rows are interleaved by query group."""
    parts = (config.num_attention_heads // config.query_groups, 1, 1)
    return module_mappings(name, *hf_names, parts=parts, groups=config.query_groups, transposed=transposed)


def mtp_mappings(depth: str, hf_layer: str, hf_final_norm: str) -> Iterator[WeightMapping]:
    """Yields the mappings of what a depth of multi-token prediction has besides its layers."""
    for name in ("enorm", "hnorm", "eh_proj"):
        yield from module_mappings(f"{depth}.{name}", f"{hf_layer}.{name}")
    yield from module_mappings(f"{depth}.final_layernorm", hf_final_norm)


@dataclass(frozen=True)
class Architecture:
    """One `model_type` of transformers.

    `write_config` need not check anything, because a model is exported only if `read_config` returns its settings.
    `mappings` may include parameters that the model lacks, and of two with one name the later counts. `rename` maps a
    name found in a file to the one that the mappings use, or to None for a tensor to skip. `rename_if_stacked` maps
    that to its name in files with stacked experts. `zero_tensors` gives the names and shapes of the tensors that only
    the Hugging Face model has: the two models are equivalent if those are zero.

    A config.json may promise depths of multi-token prediction that the files lack, so `count_mtp_depths` counts them
    by the tensors' names. `mtp_copies` has the optional tensors of those depths, each with the weight that it repeats.
    """

    model_type: str
    class_name: str
    read_config: Callable[[ConfigReader], ModelConfig]
    write_config: Callable[[ModelConfig], dict[str, Any]]
    mappings: Callable[[ModelConfig], Iterable[WeightMapping]]
    rename: Callable[[str], str | None]
    zero_tensors: Callable[[ModelConfig], Mapping[str, Shape]] = lambda _: {}
    rename_if_stacked: Callable[[str], str] = lambda name: name
    count_mtp_depths: Callable[[ConfigReader, Collection[str]], int] = lambda *_: 0
    mtp_copies: Callable[[ModelConfig], Mapping[str, str]] = lambda _: {}
