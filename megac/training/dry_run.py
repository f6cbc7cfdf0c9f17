"""Estimates one rank's memory and traffic for `megac plan`, by a dry run of its training step.

The step runs on a device that computes nothing, in fake process groups whose other members do not exist.
"""

import gc
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from megac import _C, global_vars, mpu
from megac._C import ParallelState, Tensor
from megac.core.devices import LIBRARIES
from megac.core.dtypes import DType
from megac.distributed.comm import Collective, ProcessGroup, set_parallel_state
from megac.distributed.pipeline import micro_batch_groups
from megac.model.layer_spec import mtp_symbols
from megac.model.models import build_model
from megac.model.placement import embedding_ranks
from megac.nn import Module
from megac.nn.parameter import unmaterialized_bytes
from megac.training.forward_backward import run_micro_batches
from megac.training.timers import Timers
from megac.training.trainer import Trainer, get_model

T = TypeVar("T")


class FakeCommunicator:
    """Transfers nothing, and counts the bytes that this rank would send if collectives ran on rings.

    `sent` is keyed by the name under which a group was split from the world, such as "tensor".
    """

    def __init__(self, rank: int, size: int, sent: Counter[str], name: str = "") -> None:
        self.rank, self.size, self.sent, self.name = rank, size, sent, name

    def info(self) -> tuple[int, int, bool]:
        return self.rank, self.size, True

    def split(self, colors: list[int], name: str, timeout: float) -> "FakeCommunicator":
        color = colors[self.rank]
        return FakeCommunicator(colors[: self.rank].count(color), colors.count(color), self.sent, self.name or name)

    def start(self, number: int, dtype: DType, source: Any, out: Any, peer: int) -> None:
        kind = Collective(number)
        if kind in (Collective.SEND, Collective.BROADCAST):
            self.sent[self.name] += len(source)
        elif kind is not Collective.RECV:
            phases = 2 if kind in (Collective.ALL_REDUCE_SUM, Collective.ALL_REDUCE_MAX) else 1
            self.sent[self.name] += phases * max(len(source), len(out)) * (self.size - 1) // self.size

    def start_uneven_all_to_all(self, source: Any, out: Any, row_bytes: int, sent: bytes, received: bytes) -> None:
        counts = np.frombuffer(sent, np.int64)
        self.sent[self.name] += row_bytes * int(counts.sum() - counts[self.rank])

    def wait(self, request: None, timeout: float) -> None:
        pass


class FakeProcessGroup(ProcessGroup):
    """A group on a FakeCommunicator. Nothing that it receives can be unpickled, so it makes up the others' objects."""

    others_value: Any = None  # what the other members pass to all_gather_object, if not the same as this rank

    def all_gather_object(self, value: T) -> list[T]:
        others = value if self.others_value is None else self.others_value
        return [value if rank == self.rank else others for rank in range(self.size)]

    def all_gather_counts(self, counts: Tensor, worst_case: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        super().all_gather_counts(counts, worst_case)
        return worst_case()

    def broadcast_object(self, value: T, root: int = 0) -> T:
        return value

    def isend_object(self, value: object, peer: int) -> list[object]:
        return []

    def recv_object(self, peer: int) -> None:
        return None


REPORTED_GROUPS = ("tensor", "context", "pipeline", "data", "expert")


@dataclass(frozen=True)
class RankEstimate:
    """What one rank needs. Sizes are in bytes."""

    parameters: int  # of its shard of the model, before ZeRO-3 shards that over the data-parallel ranks
    state: int  # weights, gradients and the optimizer's state
    peak: int
    sent: dict[str, int]  # in one step, for each of REPORTED_GROUPS


def micro_batches(args: Namespace) -> int:
    return args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)


def _open_dry_device() -> None:
    _C.open_device(True, LIBRARIES / "dry.so", 0)
    if _C.describe_device("cuda") != "dry":
        raise RuntimeError("a dry run replaces the cuda device, so it needs a process that has not opened a GPU")
    _C.set_device("cuda")


@contextmanager
def _as_first_rank_of(args: Namespace, stage: int) -> Iterator[Counter[str]]:
    """Installs the parallel state of that rank of a pipeline stage, and yields the count of the bytes that it sends."""
    tensor, pipeline = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    communicator = FakeCommunicator(stage * args.world_size // pipeline, args.world_size, Counter())
    world = FakeProcessGroup.from_communicator(communicator, 0)
    chunks, expert = args.virtual_pipeline_model_parallel_size or 0, args.expert_model_parallel_size
    state = ParallelState(
        world,
        tensor,
        pipeline,
        chunks,
        context=args.context_parallel_size,
        expert=expert,
        expert_tensor=args.expert_tensor_parallel_size,
        embedding_stages=embedding_ranks(args.model_config, pipeline, chunks or 1),
    )
    set_parallel_state(state)
    try:
        with global_vars.temporarily_set(args=args):
            yield communicator.sent
    finally:
        mpu.destroy_model_parallel()


def _build(args: Namespace) -> list[Module]:
    config = args.model_config
    chunks = get_model(partial(build_model, config))
    if isinstance(embedding_group := mpu.get_embedding_group(), FakeProcessGroup):
        has_copy = not config.untie_embeddings_and_output_weights or mtp_symbols(config)
        tied = [chunk for chunk in chunks if has_copy and hasattr(chunk, "embedding")]
        embedding_group.others_value = {chunk.embedding.word_embeddings.weight.name for chunk in tied}
    return chunks


def _forward_step(args: Namespace, iterator: None, model: Module) -> tuple[Tensor, Any]:
    """Uses samples of full length, which need the most memory."""
    size, length = args.micro_batch_size, args.seq_length
    tokens = Tensor(np.zeros((size, length), np.int64))
    positions = np.broadcast_to(np.arange(length), (size, 2, length)) if args.model_config.position_axes == 2 else None
    return model(tokens, positions, labels=tokens), lambda losses: (losses.mean(), {})


def _run_step(trainer: Trainer, counter: Counter[str], count: int) -> Counter[str]:
    """Returns the bytes that a step of `count` micro-batches sends."""
    counter.clear()
    step, size = partial(_forward_step, trainer.args), trainer.args.micro_batch_size
    run_micro_batches(
        step,
        trainer.chunks,
        [None] * len(trainer.chunks),
        count=count,
        size=size,
        seed=1,
        step=0,
        optimizer=trainer.optimizer,
        pipeline_state=trainer.pipeline_state,
    )
    trainer.optimizer.step()
    return counter.copy()


def dry_run(job_args: Namespace, stage: int) -> RankEstimate:
    """The estimate for the first rank of a pipeline stage, at the largest global batch.

    Micro-batches go through the pipeline in groups of about its size. Memory peaks within three such groups, and each
    further group adds the same traffic, so a longer step is extrapolated.
    """
    _open_dry_device()
    args = Namespace(**vars(job_args))  # the Trainer writes to it
    count, group_size = micro_batches(args), args.pipeline_model_parallel_size
    if args.virtual_pipeline_model_parallel_size:
        group_size = len(micro_batch_groups(count, group_size, args.microbatch_group_size_per_vp_stage)[0])
        args.microbatch_group_size_per_vp_stage = group_size  # so that a shorter step has the largest group
    gc.collect()
    before = _C.memory_stats()["allocated"]
    _C.reset_peak_memory()
    with _as_first_rank_of(args, stage) as counter:
        trainer = Trainer(args, _build(args), partial(_forward_step, args), Timers(0, "minmax"))
        trainer.make_optimizer()
        held = {id(p): p for chunk in trainer.chunks for p in chunk.parameters()}
        state = _C.memory_stats()["allocated"] - before
        state += unmaterialized_bytes(held.values())  # frozen weights get their storage on first use
        sent = _run_step(trainer, counter, min(count, 3 * group_size))
        if count > 3 * group_size:
            fewer = _run_step(trainer, counter, 2 * group_size)
            sent += Counter(
                {name: (n - fewer[name]) * (count - 3 * group_size) // group_size for name, n in sent.items()}
            )
    parameters = sum(parameter.local_size for parameter in held.values())
    peak = _C.memory_stats()["max_allocated"] - before
    return RankEstimate(parameters, state, peak, {name: sent[name] for name in REPORTED_GROUPS})


def count_parameters(args: Namespace) -> int:
    """Counts the full model's parameters, without the vocabulary's padding unless it is trained."""
    with global_vars.temporarily_set(args=args):
        return sum(parameter.whole_size for parameter in _build(args)[0].parameters())
