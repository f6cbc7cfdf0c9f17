"""Saving from every rank. Each tensor is gathered whole, and one rank of its pipeline stage writes it."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from megac import mpu
from megac._C import Tensor
from megac.checkpoint import buffers, directories, dropout_mask, files
from megac.checkpoint.directories import lock_directory
from megac.checkpoint.files import Array, TensorSpec
from megac.checkpoint.metadata import Chunks, chunk_list, config_to_json, get_model_config, named_parameters
from megac.core.dtypes import float32
from megac.core.files import fsync_tree
from megac.core.textfiles import FilePath
from megac.distributed.comm import PROPAGATED_ERRORS, run_on_all_ranks
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.model.custom_layers import changed_layers
from megac.nn import Module, Parameter
from megac.optim import Optimizer
from megac.tokenizer import Tokenizer


class _Item(NamedTuple):
    parameter: Parameter
    state: str | None  # of the optimizer; None for the weight itself

    @property
    def key(self) -> str:
        return f"{self.state}/{self.parameter.name}" if self.state else self.parameter.name

    @property
    def form(self) -> TensorSpec:
        return TensorSpec(self.parameter.whole_shape, float32 if self.state else self.parameter.stored_dtype)

    def shard(self, optimizer: Optimizer | None) -> Tensor:
        """This tensor rank's. The whole data group must call."""
        return optimizer.read(self.parameter, self.state) if optimizer and self.state else self.parameter._read_shard()


def _items_of_this_stage(chunks: list[Module], optimizer: Optimizer | None) -> dict[str, list[_Item]]:
    """By the kind of file. A tied parameter belongs to the first stage that has it."""
    parameters = dict(reversed(named_parameters(chunks)))
    pipeline = mpu.get_pipeline_model_parallel_group()
    earlier = set().union(*pipeline.all_gather_object(set(parameters))[: pipeline.rank])
    own = [parameter for name, parameter in reversed(parameters.items()) if name not in earlier]
    trained = {id(parameter) for parameter in optimizer.parameters} if optimizer else set()
    states = [
        _Item(parameter, state)
        for parameter in own
        for state in (optimizer.state_names if optimizer and id(parameter) in trained else ())
        if state != "master" or parameter.stored_dtype != float32
    ]
    return {"weights": [_Item(parameter, None) for parameter in own], "optimizer": states}


def _shares(items: list[_Item]) -> list[list[_Item]]:
    """What each rank of the stage writes. Each tensor, largest first, goes to the rank that has least so far."""
    ranks = mpu.get_tensor_model_parallel_world_size() * mpu.get_data_parallel_world_size()
    loads, shares = [0] * ranks, [list[_Item]() for _ in range(ranks)]
    for item in sorted(items, key=lambda item: -item.form.nbytes):
        writer = loads.index(min(loads))
        shares[writer].append(item)
        loads[writer] += item.form.nbytes
    return shares


def _gathered(shares: list[list[_Item]], own: int, optimizer: Optimizer | None) -> Iterator[Array]:
    """The tensors of one share. Every rank must run this to its end, however short its share.

    In a round each rank gets one tensor, so that all write at the same time.
    """
    width = mpu.get_tensor_model_parallel_world_size()
    for turn in zip_longest(*shares):
        shards = ((writer, item.parameter, item.shard(optimizer)) for writer, item in enumerate(turn) if item)
        of_this_replica = [shard for shard in shards if shard[0] // width == own // width]
        wholes = ((writer, parameter.gather(shard)) for writer, parameter, shard in of_this_replica)
        yield from [whole for writer, whole in wholes if writer == own]


def _write(parts: list[tuple[Path, dict[str, TensorSpec], Iterable[Array]]]) -> dict[str, str]:
    """Returns the file of each tensor."""
    for path, forms, arrays in parts:
        if forms:
            files.write_tensors(path, forms, arrays)
        deque(arrays, 0)
    return {key: path.name for path, forms, _ in parts for key in forms}


def _check_present(data: Path, names: set[str]) -> None:
    if unseen := sorted(name for name in names if not (data / name).exists()):
        raise InputError(f"rank 0 cannot see {data / unseen[0]}: all ranks must save to one shared file system")


def save_tokenizer(tokenizer: Tokenizer | None, data: Path) -> dict[str, Any] | None:
    if tokenizer is None:
        return None
    folder = data / directories.TOKENIZER
    folder.mkdir()
    description = tokenizer.save(folder)
    fsync_tree(folder)
    return description


@dataclass
class _Save:
    directory: Path
    iteration: int
    manifest: dict[str, Any]
    retain_interval: int | None
    lock: ExitStack = field(default_factory=ExitStack)  # rank 0 holds it until the save has ended

    def on_all(self, action: Callable[[], Any]) -> list[Any]:
        return run_on_all_ranks(action, f"could not save iteration {self.iteration} to {self.directory}: ")

    def on_first(self, action: Callable[[], Any]) -> Any:
        return self.on_all(action if mpu.get_world_group().rank == 0 else lambda: None)[0]

    def begin(self, tokenizer: Tokenizer | None) -> None:
        self.on_first(lambda: self.lock.enter_context(lock_directory(self.directory)))
        self.data = self.directory / self.on_first(
            lambda: directories.make_data_folder(self.directory, self.iteration).relative_to(self.directory)
        )
        self.manifest["tokenizer"] = self.or_abandon(self.on_first, lambda: save_tokenizer(tokenizer, self.data))

    def or_abandon(self, run: Callable[[Callable[[], Any]], Any], action: Callable[[], Any]) -> Any:
        try:
            return run(action)
        except PROPAGATED_ERRORS:
            if mpu.get_world_group().rank == 0:
                directories.remove_data_folder(self.data)
            raise

    def finish(self, written: Callable[[], dict[str, str]]) -> None:
        tensors = {key: file for share in self.or_abandon(self.on_all, written) for key, file in share.items()}
        self.or_abandon(self.on_first, lambda: _check_present(self.data, set(tensors.values())))
        manifest = self.manifest | {"tensors": dict(sorted(tensors.items()))}
        self.on_first(lambda: directories.commit(self.data, self.iteration, manifest, self.retain_interval))
        print_rank_0(f"  successfully saved checkpoint from iteration {self.iteration:7d} to {self.directory}")


_pending: list[tuple[_Save, Future[dict[str, str]]]] = []


def save(
    directory: FilePath,
    iteration: int,
    chunks: Chunks,
    optimizer: Optimizer | None = None,
    state: Mapping[str, Any] | None = None,
    tokenizer: Tokenizer | None = None,
    *,
    retain_interval: int | None = None,
    in_background: bool = False,
) -> None:
    """Saves a model, or this rank's chunks of one. `state` is anything that JSON can hold. Every rank must call.

    `retain_interval` deletes the previous checkpoint unless its iteration is a multiple. With `in_background`, each
    rank copies its share to host memory for a thread to write, and `finish_saving` makes the checkpoint current.
    """
    if iteration < 0:
        raise ValueError(f"the iteration is {iteration}, expected 0 or more")
    finish_saving()
    chunks = chunk_list(chunks)
    config = get_model_config(chunks)
    manifest = {
        "config": config and config_to_json(config),
        "state": json.loads(json.dumps(dict(state or {}))),
        "optimizer": optimizer and {"states": list(optimizer.state_names), "steps": optimizer.steps},
        **dropout_mask.for_manifest(chunks),
        "changed_layers": changed_layers(chunks) if config else [],
    }
    print_rank_0(f"saving checkpoint at iteration {iteration:7d} to {directory} in megac format")
    job = _Save(Path(directory), int(iteration), manifest, retain_interval)
    with job.lock:
        job.begin(tokenizer)
        _write_and_finish(job, chunks, optimizer, in_background)


def _write_and_finish(job: _Save, chunks: list[Module], optimizer: Optimizer | None, in_background: bool) -> None:
    parts: list[tuple[Path, dict[str, TensorSpec], Iterable[Array]]] = []
    tensor = mpu.get_tensor_model_parallel_group()
    own = mpu.get_data_parallel_rank() * tensor.size + tensor.rank
    for kind, items in _items_of_this_stage(chunks, optimizer).items():
        path, shares = job.data / f"{kind}-{mpu.get_world_group().rank:05d}.safetensors", _shares(items)
        arrays = _gathered(shares, own, optimizer)
        parts.append((path, {item.key: item.form for item in shares[own]}, list(arrays) if in_background else arrays))
    kept = buffers.to_save(chunks)
    forms = {key: TensorSpec(array.shape, array.dtype) for key, array in kept.items()}
    parts.append((job.data / f"buffers-{mpu.get_world_group().rank:05d}.safetensors", forms, list(kept.values())))
    if in_background:
        pool = ThreadPoolExecutor(1, "checkpoint")
        _pending.append((job, pool.submit(_write, parts)))
        pool.shutdown(wait=False)
        job.lock = job.lock.pop_all()
        return
    written: Future[dict[str, str]] = Future()
    try:
        written.set_result(_write(parts))
    except OSError as error:
        written.set_exception(error)
        for _, _, rest in parts:  # the other ranks still wait in these collectives
            deque(rest, 0)
    job.finish(written.result)


def finish_saving(wait: bool = True) -> None:
    """Completes the save that runs in the background, if any, and raises its error. Every rank must call.

    Without `wait`, does so only if all ranks have written their files.
    """
    if _pending and (wait or all(mpu.get_world_group().all_gather_object(_pending[0][1].done()))):
        job, written = _pending.pop()
        with job.lock:
            job.finish(written.result)


def is_saving() -> bool:
    """Whether a save in the background has yet to become current."""
    return bool(_pending)
