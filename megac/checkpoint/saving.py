"""Saves a checkpoint from all ranks. Each tensor is gathered from its shards, and one rank of its stage writes it.

A stack of experts stays divided: each expert-parallel rank's run of it is a part, in a file of its own.
"""

import json
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from megac import mpu
from megac._C import Tensor
from megac.checkpoint import directories, integrity, metadata, tensor_files
from megac.checkpoint.buffers import buffers_to_save
from megac.checkpoint.fp8_scales import scales_to_save
from megac.checkpoint.metadata import Chunks
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.checkpoint.unsharded_states import states_to_save
from megac.core.dtypes import float32
from megac.core.files import fsync_tree
from megac.core.textfiles import FilePath
from megac.distributed.comm import PROPAGATED_ERRORS, GroupName, get_group, run_on_all_ranks, run_on_rank_0
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.model.custom_layers import changed_layers
from megac.nn import Module, Parameter
from megac.optim import Optimizer
from megac.optim.checks import check_process_groups
from megac.tokenizer import Tokenizer

_Index: TypeAlias = dict[str, str | list[str]]  # the file of each tensor, or the files of its parts


class _Entry(NamedTuple):
    """One tensor to save: a weight, or one of its optimizer states."""

    parameter: Parameter
    state: str | None  # None for the weight

    @property
    def key(self) -> str:
        return f"{metadata.stored_name(self.state)}/{self.parameter.name}" if self.state else self.parameter.name

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.parameter.unsplit_shape, float32 if self.state else self.parameter.stored_dtype)

    def shard(self, optimizer: Optimizer | None) -> Tensor:
        """Returns this rank's shard. The parameter's entire replica group must call this."""
        return optimizer.read(self.parameter, self.state) if optimizer and self.state else self.parameter._read_shard()


class _File(NamedTuple):
    path: Path
    specs: dict[str, TensorSpec]
    arrays: Iterable[Array]  # if this is a generator, advancing it runs collectives
    parts: Collection[str] = ()  # the keys of which it holds only a part


def _entries_of_this_stage(chunks: list[Module], optimizer: Optimizer | None) -> dict[str, list[_Entry]]:
    """Returns the entries by the prefix of their files. The first stage that has a tied parameter saves it."""
    parameters = dict(reversed(metadata.named_parameters(chunks)))
    pipeline = mpu.get_pipeline_model_parallel_group()
    earlier = set().union(*pipeline.all_gather_object(set(parameters))[: pipeline.rank])
    own = [parameter for name, parameter in reversed(parameters.items()) if name not in earlier]
    trained = {id(parameter) for parameter in optimizer.parameters} if optimizer else set()
    states = [
        _Entry(parameter, state)
        for parameter in own
        for state in (optimizer.state_names_of(parameter) if optimizer and id(parameter) in trained else ())
        if state != "master" or parameter.stored_dtype != float32
    ]
    return {"weights": [_Entry(parameter, None) for parameter in own], "optimizer": states}


def _assign_writers(entries: list[_Entry], ranks: int) -> list[list[_Entry]]:
    """Returns the entries for each rank that holds them. Each, largest first, goes to the one with the fewest bytes."""
    loads, by_writer = [0] * ranks, [list[_Entry]() for _ in range(ranks)]
    for entry in sorted(entries, key=lambda entry: -entry.spec.nbytes):
        writer = loads.index(min(loads))
        by_writer[writer].append(entry)
        loads[writer] += entry.spec.nbytes
    return by_writer


def _gather_own_tensors(
    by_writer: list[list[_Entry]], own: int, shard_ranks: int, optimizer: Optimizer | None
) -> Iterator[Array]:
    """Yields the unsharded tensors that writer `own` writes. Each `shard_ranks` adjacent writers are one shard group.

    Each round gives every rank one tensor, so that all write at the same time. The rounds are collectives, so every
    rank must exhaust the generator, even if it writes nothing.
    """
    for round_ in zip_longest(*by_writer):
        shards = ((writer, entry.parameter, entry.shard(optimizer)) for writer, entry in enumerate(round_) if entry)
        in_own_group = [shard for shard in shards if shard[0] // shard_ranks == own // shard_ranks]
        gathered = ((writer, parameter._unsplit(shard.detach())) for writer, parameter, shard in in_own_group)
        yield from [array for writer, array in gathered if writer == own]


def _own_tensors(entries: list[_Entry], optimizer: Optimizer | None) -> tuple[dict[str, TensorSpec], Iterator[Array]]:
    """Divides the entries among the ranks of their shard and replica groups, and returns those that this one writes."""
    by_groups: dict[tuple[GroupName, GroupName, bool], list[_Entry]] = {}
    for entry in entries:
        # Parts are dealt apart, so that their writers have the same order in the world as in the stack.
        parameter = entry.parameter
        key = parameter.shard_group, parameter.replica_group, bool(parameter.own_entries)
        by_groups.setdefault(key, []).append(entry)
    specs: dict[str, TensorSpec] = {}
    arrays = []
    for names in sorted(by_groups):
        shards, replicas = map(get_group, names[:2])
        by_writer = _assign_writers(by_groups[names], shards.size * replicas.size)
        own = replicas.rank * shards.size + shards.rank
        specs |= {entry.key: entry.spec for entry in by_writer[own]}
        arrays.append(_gather_own_tensors(by_writer, own, shards.size, optimizer))
    return specs, chain(*arrays)


def _files_of_this_rank(data: Path, chunks: list[Module], optimizer: Optimizer | None, eager: bool) -> list[_File]:
    """With `eager`, all tensors are gathered now. Otherwise each is gathered when its turn to be written comes."""
    suffix = f"{mpu.get_world_group().rank:05d}.safetensors"
    files = []
    for prefix, entries in _entries_of_this_stage(chunks, optimizer).items():
        specs, arrays = _own_tensors(entries, optimizer)
        parts = {entry.key for entry in entries if entry.parameter.own_entries}
        files.append(_File(data / f"{prefix}-{suffix}", specs, list(arrays) if eager else arrays, parts))
    whole = {
        "buffers": buffers_to_save(chunks) | scales_to_save(optimizer),
        "optimizer-unsharded": states_to_save(optimizer) if optimizer else {},
    }
    for prefix, by_key in whole.items():
        specs = {key: TensorSpec(array.shape, array.dtype) for key, array in by_key.items()}
        files.append(_File(data / f"{prefix}-{suffix}", specs, list(by_key.values())))
    return files


def _write_files(files: list[_File]) -> _Index:
    for file in files:
        if file.specs:
            tensor_files.write_tensors(file.path, file.specs, file.arrays)
        deque(file.arrays, 0)  # exhausts the generator
    return {key: [file.path.name] if key in file.parts else file.path.name for file in files for key in file.specs}


def _write_files_now(files: list[_File]) -> Future[_Index]:
    """Keeps an OSError for later, since the other ranks still wait for this one in the remaining collectives."""
    written: Future[_Index] = Future()
    try:
        written.set_result(_write_files(files))
    except OSError as error:
        written.set_exception(error)
        for file in files:
            deque(file.arrays, 0)
    return written


def _merged(by_rank: list[_Index]) -> _Index:
    merged: _Index = {}
    for key, place in (item for index in by_rank for item in index.items()):
        merged[key] = place if isinstance(place, str) else [*merged.get(key, ()), *place]
    return merged


def _check_visible(data: Path, index: _Index) -> None:
    names = {name for place in index.values() for name in ([place] if isinstance(place, str) else place)}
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
    """One save in progress. Every rank runs each step, so that an error on one rank is raised on all."""

    directory: Path
    iteration: int
    manifest: dict[str, Any]
    retain_interval: int | None
    with_checksums: bool
    lock: ExitStack = field(default_factory=ExitStack)  # rank 0 holds it until the save has ended

    @property
    def error_prefix(self) -> str:
        return f"could not save iteration {self.iteration} to {self.directory}: "

    def on_rank_0(self, action: Callable[[], Any]) -> Any:
        return run_on_rank_0(action, self.error_prefix)

    def begin(self, tokenizer: Tokenizer | None) -> None:
        self.on_rank_0(lambda: self.lock.enter_context(directories.lock_directory(self.directory)))
        self.data = self.directory / self.on_rank_0(
            lambda: directories.make_data_folder(self.directory, self.iteration).relative_to(self.directory)
        )
        with self.data_removed_on_error():
            self.manifest["tokenizer"] = self.on_rank_0(lambda: save_tokenizer(tokenizer, self.data))

    @contextmanager
    def data_removed_on_error(self) -> Iterator[None]:
        try:
            yield
        except PROPAGATED_ERRORS:
            if mpu.get_world_group().rank == 0:
                directories.remove_data_folder(self.data)
            raise

    def finish(self, written: Callable[[], _Index]) -> None:
        """Commits the save. `written` waits for this rank's files, and returns the file name of each tensor."""
        with self.data_removed_on_error():
            tensors = _merged(run_on_all_ranks(written, self.error_prefix))
            self.on_rank_0(lambda: _check_visible(self.data, tensors))
            manifest = self.manifest | {"tensors": dict(sorted(tensors.items()))}
            if self.with_checksums:
                manifest[integrity.KEY] = integrity.checksums(self.data, manifest | {"iteration": self.iteration})
        self.on_rank_0(lambda: directories.commit(self.data, self.iteration, manifest, self.retain_interval))
        print_rank_0(f"  successfully saved checkpoint from iteration {self.iteration:7d} to {self.directory}")


_pending: list[tuple[_Save, Future[_Index]]] = []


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
    checksums: bool = False,
) -> None:
    """Saves a model, or this rank's chunks of one. `state` is anything that JSON can hold. Every rank must call this.

    `tokenizer` is by default the model's own, which `megac.load` sets.

    With `retain_interval`, the previous checkpoint is deleted unless its iteration is a multiple of that. With
    `in_background`, each rank copies its tensors to host memory for a thread to write, and `finish_saving` commits.
    With `checksums`, the manifest records each file's SHA-256 for `verify`.
    """
    if iteration < 0:
        raise ValueError(f"the iteration is {iteration}, expected 0 or more")
    finish_saving()
    chunks = metadata.chunk_list(chunks)
    named = metadata.named_parameters(chunks)  # first, since it sets the names that the manifest records
    check_process_groups([parameter for _, parameter in named])
    config = metadata.get_model_config(chunks)
    manifest = {
        "config": config and metadata.config_to_json(config),
        "state": json.loads(json.dumps(dict(state or {}))),  # a deep copy, which fails early on what is not JSON
        "optimizer": optimizer and metadata.optimizer_to_json(optimizer),
        "legacy_attention_dropout": metadata.uses_legacy_dropout_mask(chunks),
        "changed_layers": changed_layers(chunks) if config else [],
    }
    print_rank_0(f"saving checkpoint at iteration {iteration:7d} to {directory} in megac format")
    saving = _Save(Path(directory), int(iteration), manifest, retain_interval, checksums)
    with saving.lock:
        saving.begin(tokenizer or getattr(chunks[0], "tokenizer", None))
        files = _files_of_this_rank(saving.data, chunks, optimizer, eager=in_background)
        if in_background:
            pool = ThreadPoolExecutor(1, "checkpoint")
            _pending.append((saving, pool.submit(_write_files, files)))
            pool.shutdown(wait=False)
            saving.lock = saving.lock.pop_all()  # keeps the lock past this block
        else:
            saving.finish(_write_files_now(files).result)


def finish_saving(wait: bool = True) -> None:
    """Commits the background save, if there is one, or raises its error. Every rank must call this.

    With `wait=False`, does nothing unless all ranks have written their files.
    """
    if _pending and (wait or all(mpu.get_world_group().all_gather_object(_pending[0][1].done()))):
        saving, written = _pending.pop()
        with saving.lock:
            saving.finish(written.result)


def is_saving() -> bool:
    """Whether a background save has yet to be committed."""
    return bool(_pending)
