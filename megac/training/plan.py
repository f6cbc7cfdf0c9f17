"""How long a pipeline's ranks wait for each other: the real schedule, played with passes that last as their FLOPs.

The plan of one layout, and the search for the layouts that fit a card.
"""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from megac.distributed.pipeline import layers_per_stage, schedule
from megac.errors import InputError
from megac.flags import parallel
from megac.model.layer_spec import multiply_adds, symbols_by_layer
from megac.optim.schedules import BatchSchedule
from megac.training.dry_run import RankEstimate, dry_run, micro_batches


def layers_by_stage(args: Namespace) -> list[list[str]]:
    """Returns the symbols of each stage's layers, virtual stages included."""
    config = args.model_config
    ends = config.decoder_first_pipeline_num_layers, config.decoder_last_pipeline_num_layers
    stages = args.pipeline_model_parallel_size * (args.virtual_pipeline_model_parallel_size or 1)
    sizes = layers_per_stage(config.num_layers, stages, *ends, config.hybrid_layer_pattern)
    layers = symbols_by_layer(config)
    return [layers[first:end] for first, end in pairwise(accumulate(sizes, initial=0))]


def _durations(args: Namespace) -> tuple[list[float], list[float]]:
    """Of each stage's forward pass and backward pass."""
    config, stages = args.model_config, layers_by_stage(args)
    is_block = config.recompute_method == "block"
    recomputed = 0 if config.recompute_granularity != "full" else config.recompute_num_layers if is_block else None
    forward = [multiply_adds(config, args.seq_length, layers) for layers in stages]
    forward[-1] += config.hidden_size * config.vocab_size_with_padding(args.tensor_model_parallel_size)
    again = [multiply_adds(config, args.seq_length, layers[:recomputed]) for layers in stages]
    return forward, [2 * once + more for once, more in zip(forward, again, strict=True)]


def bubble_fraction(forward: list[float], backward: list[float], ranks: int, micro_batches: int) -> float:
    """The share of a step for which the average rank waits, if sending takes no time."""
    stages = len(forward)
    queues = [deque(schedule(rank, ranks, stages // ranks, micro_batches)) for rank in range(ranks)]
    clocks, ended = [0.0] * ranks, dict.fromkeys(((True, -1, number) for number in range(micro_batches)), 0.0)
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                is_forward, chunk, number = queue[0]
                stage = chunk * ranks + rank
                needs = (True, stage - 1) if is_forward else (False, stage + 1) if stage < stages - 1 else (True, stage)
                if (ready := ended.pop((*needs, number), None)) is None:
                    break
                clocks[rank] = max(clocks[rank], ready) + (forward if is_forward else backward)[stage]
                ended[is_forward, stage, number] = clocks[rank]
                queue.popleft()
    return 1 - micro_batches * (sum(forward) + sum(backward)) / (ranks * max(clocks))


def bubble(args: Namespace, micro_batches: int) -> float:
    ranks = args.pipeline_model_parallel_size
    return bubble_fraction(*_durations(args), ranks, micro_batches) if ranks > 1 else 0.0


USABLE = 0.9  # of a card; the rest is for the driver, NCCL, the kernels' scratch memory and gaps between blocks


@dataclass(frozen=True)
class Plan:
    tensor: int
    pipeline: int
    data: int
    virtual_stages: int
    zero_stage: int
    recompute: bool
    micro_batches: int
    bubble: float
    stages: dict[int, RankEstimate]  # by pipeline rank
    flags: str = ""  # what a searched layout has in place of the job's own

    @property
    def peak(self) -> int:
        return max(needs.peak for needs in self.stages.values())


def _plan(args: Namespace, stages: dict[int, RankEstimate], flags: str = "") -> Plan:
    return Plan(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.data_parallel_size,
        args.virtual_pipeline_model_parallel_size or 1,
        args.zero_stage,
        args.model_config.recompute_granularity == "full",
        micro_batches(args),
        bubble(args, micro_batches(args)),
        stages,
        flags,
    )


def plan_of(args: Namespace) -> Plan:
    return _plan(args, {stage: dry_run(args, stage) for stage in range(args.pipeline_model_parallel_size)})


def _changed(args: Namespace, tensor: int, pipeline: int, zero_stage: int, recompute: bool) -> tuple[Namespace, str]:
    """The job under another layout, and the flags that choose it. Raises InputError if it cannot work."""
    config = args.model_config
    ends = None
    if config.num_layers % pipeline and not (config.num_layers + 2) % pipeline and config.num_layers > pipeline:
        ends = (config.num_layers + 2) // pipeline - 1  # the embedding and the head count as a layer each
    stored = {
        "decoder_first_pipeline_num_layers": ends,
        "decoder_last_pipeline_num_layers": ends,
        "recompute_granularity": "full" if recompute else None,
        "recompute_method": "uniform" if recompute else None,
        "recompute_num_layers": 1 if recompute else None,
    }
    chosen = {
        "tensor_model_parallel_size": tensor,
        "sequence_parallel": tensor > 1,
        "pipeline_model_parallel_size": pipeline,
        "zero_stage": zero_stage,
        "use_distributed_optimizer": False,
        "num_layers_per_virtual_pipeline_stage": None,
        "num_virtual_stages_per_pipeline_rank": None,
    }
    pattern = config.hybrid_layer_pattern and config.hybrid_layer_pattern.replace("|", "")
    new = Namespace(**vars(args) | chosen | {"model_config": replace(config, hybrid_layer_pattern=pattern, **stored)})
    parallel.count_data_ranks(new)
    if BatchSchedule.from_args(new).first_size_not_divisible_by(new.micro_batch_size * new.data_parallel_size):
        raise InputError("the batch does not divide among the data ranks")
    parallel.resolve(new)
    words = [f"--{name.replace('_', '-')} {value}" for name, value in (chosen | stored).items() if value]
    return new, " ".join(words).replace(" True", "")


def _if_it_fits(args: Namespace, flags: str, room: float) -> Plan | None:
    """A stage in the middle holds no more than an earlier one with the same layers, so it is left out."""
    layers, stages = layers_by_stage(args), {}
    for stage in sorted(range(len(layers)), key=lambda stage: stage not in (0, len(layers) - 1)):
        if stage == len(layers) - 1 or layers[stage] not in layers[:stage]:
            stages[stage] = dry_run(args, stage)
            if stages[stage].peak > room:
                return None
    return _plan(args, stages, flags)


def _least_zero(args: Namespace, tensor: int, pipeline: int, recompute: bool, room: float) -> Plan | None:
    has_data_ranks = args.world_size > tensor * pipeline
    tries = (_changed(args, tensor, pipeline, stage, recompute) for stage in ((1, 2, 3) if has_data_ranks else (0,)))
    return next(filter(None, (_if_it_fits(*one, room) for one in tries)), None)


def layouts_that_fit(args: Namespace, card_bytes: float, cards_per_node: int) -> Iterator[Plan]:
    """For each tensor and pipeline size, the lowest ZeRO stage that fits: without recomputation, and with it if that
    lowers the stage. Tensor groups stay within a node."""
    room, world = card_bytes * USABLE, args.world_size
    for tensor in (n for n in range(1, cards_per_node + 1) if not cards_per_node % n and not world % n):
        for pipeline in (n for n in range(1, args.model_config.num_layers + 1) if not world // tensor % n):
            try:
                plain = _least_zero(args, tensor, pipeline, False, room)
                lean = None if plain and plain.zero_stage < 2 else _least_zero(args, tensor, pipeline, True, room)
            except InputError:
                continue
            if plain:
                yield plain
            if lean and (not plain or lean.zero_stage < plain.zero_stage):
                yield lean
