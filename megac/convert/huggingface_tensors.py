"""Maps a model's tensors to those in a Hugging Face model's files, and back. No tensor is read until it is written."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from megac.checkpoint.metadata import EMBEDDING, OUTPUT_LAYER
from megac.checkpoint.tensor_files import Array, StoredTensor, TensorSpec
from megac.convert.architecture import Architecture, Shape, WeightMapping
from megac.convert.weights import Lazy, LazyStack, LazyTensor, Weights, check_names, describe_parameters, lazy_stack
from megac.core.dtypes import FLOATS, float32
from megac.errors import InputError
from megac.model import ModelConfig


class Layout(msgspec.Struct):
    """The choices that a model's files have. An import records them, so that an export returns the same tensors."""

    stacked_experts: bool = False
    mtp_copies: tuple[str, ...] = (EMBEDDING, OUTPUT_LAYER)  # what each depth of multi-token prediction has a copy of


def _checked(part: StoredTensor, shape: Shape) -> StoredTensor:
    if part.shape != shape or part.dtype.name not in FLOATS:
        actual = f"{part.dtype} {list(part.shape)}"
        raise InputError(f"{part.path}: {part.name} is {actual}, but config.json implies floats {list(shape)}")
    return part


def _joined(mapping: WeightMapping, shape: Shape, found: Mapping[str, StoredTensor]) -> LazyTensor:
    shapes = zip(mapping.hf_names, mapping.hf_shapes(shape), strict=True)
    parts = [_checked(found[name], part_shape) for name, part_shape in shapes]
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else float32
    return LazyTensor(TensorSpec(shape, dtype), lambda: mapping.from_hf([part[...] for part in parts]))


def _from_files(mapping: WeightMapping, shape: Shape, found: Mapping[str, StoredTensor]) -> Lazy:
    if mapping.stacked_name is None:
        return _joined(mapping, shape, found)
    if mapping.stacked_name in found:
        return lazy_stack(_checked(found[mapping.stacked_name], shape))
    return LazyStack([_joined(mapping.of_expert(number), shape[1:], found) for number in range(shape[0])])


def _expected_names(mapping: WeightMapping, shape: Shape, stacked: bool) -> Iterator[str]:
    if mapping.stacked_name is None:
        yield from mapping.hf_names
    elif stacked:
        yield mapping.stacked_name
    else:
        yield from (name for number in range(shape[0]) for name in mapping.of_expert(number).hf_names)


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.dtype == second.dtype and np.array_equal(first[...], second[...])


def from_files(
    architecture: Architecture, config: ModelConfig, found: dict[str, StoredTensor], folder: Path
) -> tuple[dict[str, Lazy], Layout]:
    """Checks every tensor's name, shape and dtype. `found` has the files' tensors, and is changed."""
    shapes = {name: each.whole_shape for name, each in describe_parameters(config, len(found), folder).items()}
    mappings = {mapping.name: mapping for mapping in architecture.mappings(config)}
    if OUTPUT_LAYER not in shapes and (head := found.pop(mappings[OUTPUT_LAYER].hf_names[0], None)):
        table = found.setdefault(mappings[EMBEDDING].hf_names[0], head)
        if not _are_equal(head, table):
            raise InputError(f"{folder}: tie_word_embeddings is true, but {head.name} differs from {table.name}")
    for name, shape in architecture.zero_tensors(config).items():
        if found.pop(name)[...].any() if name in found else 0 not in shape:
            cause = "n_shared_experts 0" if 0 in shape else "attention_bias without mlp_bias"
            raise InputError(f"{folder}: {cause} is supported only if {name} is present and zero")
    possible_copies = architecture.mtp_copies(config)
    copies = [(found.pop(name), source) for name, source in possible_copies.items() if name in found]
    layout = Layout(any(mapping.stacked_name in found for mapping in mappings.values()))
    if possible_copies:
        layout.mtp_copies = tuple(sorted({source for _, source in copies}))
    names = (_expected_names(mappings[name], shape, layout.stacked_experts) for name, shape in shapes.items())
    check_names(found, (name for each in names for name in each), folder)
    tensors = {name: _from_files(mappings[name], shape, found) for name, shape in shapes.items()}
    for copy, source in copies:
        if not _are_equal(copy, original := found[mappings[source if source in shapes else EMBEDDING].hf_names[0]]):
            print(f"WARNING: {copy.name} is dropped, as in transformers, though it differs from {original.name}")
    return tensors, layout


def _read_part(tensor: LazyTensor, mapping: WeightMapping, number: int) -> Array:
    return mapping.to_hf(tensor.read())[number]


def _parts(mapping: WeightMapping, tensor: Lazy, stacked: bool) -> Iterator[tuple[str, Lazy]]:
    if isinstance(tensor, LazyTensor):
        for number, shape in enumerate(mapping.hf_shapes(tensor.spec.shape)):
            spec = TensorSpec(shape, tensor.spec.dtype)
            yield mapping.hf_names[number], LazyTensor(spec, partial(_read_part, tensor, mapping, number))
    elif stacked and mapping.stacked_name:
        yield mapping.stacked_name, tensor
    else:
        for number, expert in enumerate(tensor.entries):
            yield from _parts(mapping.of_expert(number), expert, stacked)


def to_files(architecture: Architecture, weights: Weights, layout: Layout) -> dict[str, Lazy]:
    """`weights.config` is the config that importing the result would give."""
    config, embedding = weights.config, weights.tensors[EMBEDDING]
    own = ({OUTPUT_LAYER: embedding} if config.untie_embeddings_and_output_weights else {}) | weights.tensors
    mappings = {mapping.name: mapping for mapping in architecture.mappings(config)}
    stacked = layout.stacked_experts and bool(config.num_experts)
    tensors = dict(part for name, tensor in own.items() for part in _parts(mappings[name], tensor, stacked))
    dtype = embedding.spec.dtype
    for name, shape in architecture.zero_tensors(config).items():
        tensors[name] = LazyTensor(TensorSpec(shape, dtype), partial(np.zeros, shape, dtype))
    for name, source in architecture.mtp_copies(config).items():
        if source in layout.mtp_copies:
            tensors[name] = own.get(source, embedding)
    return {architecture.rename_if_stacked(name) if stacked else name: tensor for name, tensor in tensors.items()}
