"""Saving from every rank. Each tensor is gathered whole, and one rank of its pipeline stage writes it."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megac import mpu
from megac.checkpoint import files, layout
from megac.checkpoint.description import Chunks, config_of, config_to_json, listed, named_parameters
from megac.checkpoint.files import Array, Form
from megac.checkpoint.together import FAULTS, together
from megac.context import print_rank_0
from megac.dtypes import float32
from megac.nn import Module, Parameter
from megac.optim import Optimizer
from megac.textfiles import FilePath
from megac.tokenizer import Tokenizer


class _Item(NamedTuple):
    parameter: Parameter
    state: str | None  # of the optimizer; None for the weight itself

    @property
    def key(self) -> str:
        return f"{self.state}/{self.parameter.name}" if self.state else self.parameter.name

    @property
    def form(self) -> Form:
        return Form(self.parameter.whole_shape, float32 if self.state else self.parameter.stored_dtype)


def _items_of_this_stage(chunks: list[Module], optimizer: Optimizer | None) -> dict[str, list[_Item]]:
    """By the kind of file. A tied parameter belongs to the first stage that has it."""
    parameters = dict(reversed(named_parameters(chunks)))
    pipeline = mpu.get_pipeline_model_parallel_group()
    earlier = set().union(*pipeline.gather_objects(set(parameters))[: pipeline.rank])
    own = [parameter for name, parameter in reversed(parameters.items()) if name not in earlier]
    trained = {id(parameter) for parameter in optimizer.parameters} if optimizer else set()
    states = [
        _Item(parameter, state)
        for parameter in own
        for state in (optimizer.state_names if optimizer and id(parameter) in trained else ())
        if state != "master" or parameter.stored_dtype != float32
    ]
    return {"weights": [_Item(parameter, None) for parameter in own], "optimizer": states}


def _share(items: list[_Item]) -> dict[str, Form]:
    """What this rank writes: each tensor, largest first, goes to the rank of the stage that has least so far."""
    tensor, data = mpu.get_tensor_model_parallel_group(), mpu.get_data_parallel_group()
    loads, writers = [0] * (tensor.size * data.size), {}
    for item in sorted(items, key=lambda item: -item.form.nbytes):
        writers[item.key] = writer = loads.index(min(loads))
        loads[writer] += item.form.nbytes
    return {item.key: item.form for item in items if writers[item.key] == data.rank * tensor.size + tensor.rank}


def _gathered(items: list[_Item], share: Mapping[str, Form], optimizer: Optimizer | None) -> Iterator[Array]:
    """Every rank must run this to its end, whatever its share."""
    for item in items:
        whole = item.parameter.gather(optimizer.read(item.parameter, item.state) if optimizer and item.state else None)
        if item.key in share:
            yield whole


def _write(parts: list[tuple[Path, dict[str, Form], Iterable[Array]]]) -> dict[str, str]:
    """Returns the file of each tensor."""
    for path, forms, arrays in parts:
        if forms:
            files.write_tensors(path, forms, arrays)
        deque(arrays, 0)
    return {key: path.name for path, forms, _ in parts for key in forms}


def save_tokenizer(tokenizer: Tokenizer | None, data: Path) -> dict[str, Any] | None:
    if tokenizer is None:
        return None
    folder = data / layout.TOKENIZER
    folder.mkdir()
    description = tokenizer.save(folder)
    files.sync_tree(folder)
    return description


@dataclass
class _Save:
    directory: Path
    iteration: int
    manifest: dict[str, Any]
    retain_interval: int | None

    def on_all(self, action: Callable[[], Any]) -> list[Any]:
        return together(action, f"could not save iteration {self.iteration} to {self.directory}: ")

    def on_first(self, action: Callable[[], Any]) -> Any:
        return self.on_all(action if mpu.get_world_group().rank == 0 else lambda: None)[0]

    def begin(self, tokenizer: Tokenizer | None) -> None:
        self.data = self.directory / self.on_first(
            lambda: layout.begin(self.directory, self.iteration).relative_to(self.directory)
        )
        self.manifest["tokenizer"] = self.or_abandon(self.on_first, lambda: save_tokenizer(tokenizer, self.data))

    def or_abandon(self, run: Callable[[Callable[[], Any]], Any], action: Callable[[], Any]) -> Any:
        try:
            return run(action)
        except FAULTS:
            if mpu.get_world_group().rank == 0:
                layout.abandon(self.data)
            raise

    def finish(self, written: Callable[[], dict[str, str]]) -> None:
        tensors = {key: file for share in self.or_abandon(self.on_all, written) for key, file in share.items()}
        self.or_abandon(self.on_first, lambda: [(self.data / file).stat() for file in set(tensors.values())] and None)
        manifest = self.manifest | {"tensors": dict(sorted(tensors.items()))}
        self.on_first(lambda: layout.commit(self.data, self.iteration, manifest, self.retain_interval))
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
    chunks = listed(chunks)
    config = config_of(chunks)
    manifest = {
        "config": config and config_to_json(config),
        "state": json.loads(json.dumps(dict(state or {}))),
        "optimizer": optimizer and {"states": list(optimizer.state_names), "steps": optimizer.steps},
    }
    print_rank_0(f"saving checkpoint at iteration {iteration:7d} to {directory} in megac format")
    job = _Save(Path(directory), int(iteration), manifest, retain_interval)
    job.begin(tokenizer)
    parts: list[tuple[Path, dict[str, Form], Iterable[Array]]] = []
    for kind, items in _items_of_this_stage(chunks, optimizer).items():
        path, share = job.data / f"{kind}-{mpu.get_world_group().rank:05d}.safetensors", _share(items)
        arrays = _gathered(items, share, optimizer)
        parts.append((path, share, list(arrays) if in_background else arrays))
    if in_background:
        pool = ThreadPoolExecutor(1, "checkpoint")
        _pending.append((job, pool.submit(_write, parts)))
        pool.shutdown(wait=False)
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
    if _pending and (wait or all(mpu.get_world_group().gather_objects(_pending[0][1].done()))):
        job, written = _pending.pop()
        job.finish(written.result)
