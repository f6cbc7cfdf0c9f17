"""Groups whose other members do not exist. They move nothing, and count what this rank would send.

One rank's memory and traffic, from running its step on a device that computes nothing, among imagined ranks.
"""

import gc
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from megac import _C, global_vars, mpu
from megac._C import Tensor
from megac.core.devices import LIBRARIES
from megac.core.dtypes import DType
from megac.distributed.comm import Collective, ProcessGroup
from megac.distributed.pipeline import micro_batch_group_size
from megac.model.models import build_model
from megac.nn import Module
from megac.training.forward_backward import run_micro_batches
from megac.training.timers import Timers
from megac.training.trainer import Trainer, get_model

T = TypeVar("T")


class _Counter:
    """An engine, with the traffic of ring algorithms."""

    def __init__(self, rank: int, size: int, axis: str, sent: Counter[str]) -> None:
        self.rank, self.size, self.axis, self.sent = rank, size, axis, sent

    def place(self) -> tuple[int, int, bool]:
        return self.rank, self.size, True

    def start(self, number: int, dtype: DType, source: Any, out: Any, peer: int) -> None:
        kind = Collective(number)
        if kind in (Collective.SEND, Collective.BROADCAST):
            self.sent[self.axis] += len(source)
        elif kind is not Collective.RECV:
            rounds = 2 if kind in (Collective.ALL_REDUCE_SUM, Collective.ALL_REDUCE_MAX) else 1
            self.sent[self.axis] += rounds * max(len(source), len(out)) * (self.size - 1) // self.size

    def wait(self, request: None, timeout: float) -> None:
        pass


class FakeProcessGroup(ProcessGroup):
    """`sent` holds this rank's bytes by the axis of the grid along which they go."""

    sent: Counter[str]
    axis: str
    others_say: Any = None  # what the other members give to all_gather_object, if not the same as this one

    @staticmethod
    def of(rank: int, size: int, axis: str = "", sent: Counter[str] | None = None) -> "FakeProcessGroup":
        sent = Counter() if sent is None else sent
        group = FakeProcessGroup.over(_Counter(rank, size, axis, sent), 0)
        group.ranks, group.axis, group.sent = list(range(size)), axis, sent
        return group

    def divide(self, colors: list[int], purpose: str) -> ProcessGroup:
        mine = colors[self.rank]
        return self.of(colors[: self.rank].count(mine), colors.count(mine), self.axis or purpose, self.sent)

    def all_gather_object(self, value: T) -> list[T]:
        others = value if self.others_say is None else self.others_say
        return [value if rank == self.rank else others for rank in range(self.size)]

    def broadcast_object(self, value: T, root: int = 0) -> T:
        return value

    def isend_object(self, value: object, peer: int) -> list[object]:
        return []

    def recv_object(self, peer: int) -> None:
        return None


AXES = {"t": "tensor", "p": "pipeline", "d": "data"}


@dataclass(frozen=True)
class RankEstimate:
    """Of one rank. Sizes are in bytes."""

    parameters: int  # its share of the model, before ZeRO-3 divides that among the data ranks
    state: int  # weights, gradients and the optimizer's state
    peak: int
    sent: dict[str, int]  # in one step, by the names of AXES


def micro_batches(args: Namespace) -> int:
    return args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)


def _open_dry_device() -> None:
    _C.open_device(True, LIBRARIES / "dry.so", 0)
    if _C.describe_device("cuda") != "dry":
        raise RuntimeError("a plan takes the GPU's place, so it needs a process that has not opened one")
    _C.set_device("cuda")


@contextmanager
def _standing_at(args: Namespace, stage: int) -> Iterator[FakeProcessGroup]:
    tensor, pipeline = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    world = FakeProcessGroup.of(stage * args.world_size // pipeline, args.world_size)
    mpu._arrange(world, tensor, pipeline, args.virtual_pipeline_model_parallel_size)
    try:
        with global_vars.temporarily_set(args=args):
            yield world
    finally:
        mpu.destroy_model_parallel()


def _build(args: Namespace) -> list[Module]:
    config = args.model_config
    chunks = get_model(partial(build_model, config))
    if isinstance(ends := mpu.get_embedding_group(), FakeProcessGroup):
        tied = [] if config.untie_embeddings_and_output_weights else [c for c in chunks if hasattr(c, "embedding")]
        ends.others_say = {chunk.embedding.word_embeddings.weight.name for chunk in tied}
    return chunks


def _forward_step(args: Namespace, iterator: None, model: Module) -> tuple[Tensor, Any]:
    """On full rows, which cost the most."""
    size, length = args.micro_batch_size, args.seq_length
    tokens = Tensor(np.zeros((size, length), np.int64))
    positions = np.broadcast_to(np.arange(length), (size, 2, length)) if args.model_config.position_axes == 2 else None
    return model(tokens, positions, labels=tokens), lambda losses: (losses.mean(), {})


def _sent_in_a_step(job: Trainer, world: FakeProcessGroup, count: int) -> Counter[str]:
    world.sent.clear()
    step, size = partial(_forward_step, job.args), job.args.micro_batch_size
    run_micro_batches(
        step,
        job.chunks,
        [None] * len(job.chunks),
        count=count,
        size=size,
        seed=1,
        step=0,
        optimizer=job.optimizer,
        pipeline_state=job.pipeline_state,
    )
    job.optimizer.step()
    return world.sent.copy()


def dry_run(job_args: Namespace, stage: int) -> RankEstimate:
    """For the first rank of a pipeline stage, at the largest batch.

    Three rounds of the pipeline hold as much as any number. Traffic grows by the same amount with each further round.
    """
    _open_dry_device()
    args = Namespace(**vars(job_args))
    count, round_ = micro_batches(args), args.pipeline_model_parallel_size
    if args.virtual_pipeline_model_parallel_size:
        round_ = micro_batch_group_size(count, round_)
    gc.collect()
    before = _C.memory_stats()["allocated"]
    _C.reset_peak_memory()
    with _standing_at(args, stage) as world:
        job = Trainer(args, _build(args), partial(_forward_step, args), Timers(0, "minmax"))
        job.make_optimizer()
        state = _C.memory_stats()["allocated"] - before
        sent = _sent_in_a_step(job, world, min(count, 3 * round_))
        if count > 3 * round_:
            fewer = _sent_in_a_step(job, world, 2 * round_)
            sent += Counter({axis: (n - fewer[axis]) * (count - 3 * round_) // round_ for axis, n in sent.items()})
    parameters = sum({id(p): p.local_size for chunk in job.chunks for p in chunk.parameters()}.values())
    peak = _C.memory_stats()["max_allocated"] - before
    return RankEstimate(parameters, state, peak, {name: sent[axis] for axis, name in AXES.items()})


def count_parameters(args: Namespace) -> int:
    """Of the whole model, without the vocabulary's padding unless it is trained."""
    with global_vars.temporarily_set(args=args):
        return sum(parameter.whole_size for parameter in _build(args)[0].parameters())
