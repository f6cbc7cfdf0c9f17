"""A model on its way between formats, and writing it so that a failure leaves nothing behind."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from megac.checkpoint import tensor_files
from megac.checkpoint.directories import LOCK, lock_directory
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.core.files import STAGING_FOLDER, staging_folder
from megac.errors import InputError
from megac.model import ModelConfig
from megac.model.models import build_model
from megac.nn import Parameter
from megac.tokenizer import Tokenizer

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
SHARD_BYTES = 5 * 10**9


class LazyTensor(NamedTuple):
    """A tensor that has not been read yet."""

    form: TensorSpec
    read: Callable[[], Array]


@dataclass
class Weights:
    config: ModelConfig
    tensors: dict[str, LazyTensor]
    tokenizer: Tokenizer | None = None


def parameters_of(config: ModelConfig, tensor_count: int, where: object) -> dict[str, Parameter]:
    """The descriptions of a model's parameters. `tensor_count`, of the source, bounds the work on a wrong config."""
    if config.num_layers > tensor_count:
        raise InputError(f"{where} has only {tensor_count} tensors for its {config.num_layers} layers")
    return dict(build_model(config).named_parameters())


def check_names(found: Iterable[str], expected: Iterable[str], where: object) -> None:
    found, expected = set(found), set(expected)
    for odd, verb in ((expected - found, "lacks the"), (found - expected, "has an unknown")):
        if odd:
            raise InputError(f"{where} {verb} tensor {min(odd)}" + (f", and {len(odd) - 1} more" * (len(odd) > 1)))


def check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or set(os.listdir(folder)) - {STAGING_FOLDER, LOCK}):
        raise InputError(f"{folder} exists, and is not an empty folder")


@contextmanager
def publishing(destination: Path, last: str) -> Iterator[Path]:
    """Gives a folder to fill. Its files then move to `destination`, the one that makes them usable `last`."""
    check_destination(destination)
    with lock_directory(destination):
        check_destination(destination)  # another run may have finished meanwhile
        with staging_folder(destination, last) as staging:
            yield staging


def write_shards(
    folder: Path, tensors: Mapping[str, LazyTensor], file_name: Callable[[int, int], str]
) -> dict[str, str]:
    """`file_name` takes a file's number and their count. Returns the file of each tensor."""
    shards: list[dict[str, TensorSpec]] = []
    room = 0
    for name, (form, _) in tensors.items():
        if form.nbytes > room:
            shards, room = [*shards, {}], SHARD_BYTES
        shards[-1][name] = form
        room -= form.nbytes
    total = sum(tensor.form.nbytes for tensor in tensors.values())
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def arrays(forms: dict[str, TensorSpec]) -> Iterator[Array]:
            for name, form in forms.items():
                yield tensors[name].read()
                bar.update(form.nbytes)

        for number, forms in enumerate(shards):
            tensor_files.write_tensors(folder / file_name(number, len(shards)), forms, arrays(forms))
    return {name: file_name(number, len(shards)) for number, forms in enumerate(shards) for name in forms}
