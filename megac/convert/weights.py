"""What import and export share: a model whose tensors are read on demand, and the folder that it is written to."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tqdm import tqdm

from megac.checkpoint import tensor_files
from megac.checkpoint.directories import LOCK, lock_directory
from megac.checkpoint.mtp_depths import depths_with_weights
from megac.checkpoint.tensor_files import Array, StoredTensor, TensorSpec
from megac.core.dtypes import float32
from megac.core.files import STAGING_FOLDER, staging_folder
from megac.errors import InputError
from megac.model import ModelConfig
from megac.model.models import build_model
from megac.nn import Parameter, init
from megac.tokenizer import Tokenizer

SHARD_BYTES = 5 * 10**9


class LazyTensor(NamedTuple):
    """A tensor that has not been read yet."""

    spec: TensorSpec
    read: Callable[[], Array]


class LazyStack(NamedTuple):
    """The tensors of a layer's experts, stacked along a new first axis. They are read one at a time."""

    entries: list[LazyTensor]

    @property
    def spec(self) -> TensorSpec:
        shape, dtype = self.entries[0].spec
        is_uniform = all(entry.spec.dtype == dtype for entry in self.entries)
        return TensorSpec((len(self.entries), *shape), dtype if is_uniform else float32)

    def read(self) -> Iterator[Array]:
        dtype = self.spec.dtype
        return (entry.read().astype(dtype, copy=False) for entry in self.entries)


Lazy: TypeAlias = LazyTensor | LazyStack


def lazy_stack(stored: StoredTensor) -> LazyStack:
    spec = TensorSpec(stored.shape[1:], stored.dtype)
    return LazyStack([LazyTensor(spec, partial(stored.__getitem__, number)) for number in range(stored.shape[0])])


def is_stack(name: str) -> bool:
    return ".mlp.experts." in name


def checkpoint_key(name: str) -> str:
    return f"buffer/{name}" if name.endswith(".expert_bias") else name


class Run(NamedTuple):
    """What a job needs besides the weights to resume. `state` and `optimizer` are as in a checkpoint's manifest."""

    iteration: int
    state: dict[str, Any]
    optimizer: dict[str, Any] | None
    tensors: dict[str, Lazy]  # the optimizer's, under their keys in a checkpoint


@dataclass
class Weights:
    config: ModelConfig
    tensors: dict[str, Lazy]
    tokenizer: Tokenizer | None = None
    run: Run | None = None
    left_behind: list[str] = field(default_factory=list)  # describes what the source holds and an import does not


def describe_parameters(config: ModelConfig, tensor_count: int, where: object) -> dict[str, Parameter]:
    """Returns the model's parameters, and its routers' biases as parameters, without storage.

    The source's `tensor_count` catches an absurd layer count.
    """
    if (layers := config.num_layers + len(depths_with_weights(config))) > tensor_count:
        raise InputError(f"{where} has only {tensor_count} tensors for its {layers} layers")
    model = build_model(config)
    biases = {name: buffer for name, buffer in model.named_buffers() if name.endswith(".expert_bias")}
    described = {name: Parameter.described(bias.shape, init.zeros_, float32) for name, bias in biases.items()}
    return dict(model.named_parameters()) | described


def check_names(found: Iterable[str], expected: Iterable[str], where: object) -> None:
    found, expected = set(found), set(expected)
    for names, verb in ((expected - found, "lacks the"), (found - expected, "has an unknown")):
        if names:
            raise InputError(
                f"{where} {verb} tensor {min(names)}" + (f", and {len(names) - 1} more" * (len(names) > 1))
            )


def check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or set(os.listdir(folder)) - {STAGING_FOLDER, LOCK}):
        raise InputError(f"{folder} exists, and is not an empty folder")


@contextmanager
def output_folder(destination: Path, last: str) -> Iterator[Path]:
    """Locks the empty `destination`, and yields a `staging_folder` for it. After an error nothing is left."""
    check_destination(destination)
    with lock_directory(destination):
        check_destination(destination)  # another run may have finished meanwhile
        with staging_folder(destination, last) as staging:
            yield staging


def write_shards(folder: Path, tensors: Mapping[str, Lazy], file_name: Callable[[int, int], str]) -> dict[str, str]:
    """Writes files of up to SHARD_BYTES, named by `file_name(number, count)`. Returns the file name of each tensor."""
    shards: list[dict[str, TensorSpec]] = []
    bytes_left = 0
    for name, tensor in tensors.items():
        if (spec := tensor.spec).nbytes > bytes_left:
            shards, bytes_left = [*shards, {}], SHARD_BYTES
        shards[-1][name] = spec
        bytes_left -= spec.nbytes
    total = sum(tensor.spec.nbytes for tensor in tensors.values())
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def arrays(specs: dict[str, TensorSpec]) -> Iterator[Array | Iterator[Array]]:
            for name, spec in specs.items():
                yield tensors[name].read()
                bar.update(spec.nbytes)

        for number, specs in enumerate(shards):
            tensor_files.write_tensors(folder / file_name(number, len(shards)), specs, arrays(specs))
    return {name: file_name(number, len(shards)) for number, specs in enumerate(shards) for name in specs}
