"""`megac plan`: a layout's memory, communication and pipeline bubble, and a search for the layouts that fit a GPU.

Memory and communication come from `dry_run`. The bubble comes from simulating the real pipeline schedule.
"""

import math
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megac.distributed.pipeline import schedule
from megac.errors import InputError
from megac.flags import parallel
from megac.model.layer_spec import mtp_multiply_adds, multiply_adds, symbols_by_layer, without_stages
from megac.model.placement import Placement, place_layers
from megac.optim.schedules import BatchSchedule
from megac.training.dry_run import RankEstimate, dry_run, micro_batches


def _placement(args: Namespace) -> Placement:
    chunks = args.virtual_pipeline_model_parallel_size or 1
    return place_layers(args.model_config, args.pipeline_model_parallel_size, chunks)


def layers_by_stage(args: Namespace) -> list[list[str]]:
    """Returns the symbols of each stage's layers, virtual stages included."""
    layers = symbols_by_layer(args.model_config)
    return [layers[numbers.start : numbers.stop] for numbers in _placement(args).layers]


def _stage_costs(args: Namespace) -> tuple[list[float], list[float]]:
    """Returns the cost of each stage's forward pass and backward pass, in multiply-adds."""
    config, stages = args.model_config, layers_by_stage(args)
    is_block = config.recompute_method == "block"
    recomputed = 0 if config.recompute_granularity != "full" else config.recompute_num_layers if is_block else None
    forward = [multiply_adds(config, args.seq_length, layers) for layers in stages]
    rows = config.vocab_size_with_padding(args.tensor_model_parallel_size)
    mtp_stage, mtp_layers = _placement(args).mtp_stage, mtp_multiply_adds(config, args.seq_length, 0)
    forward[mtp_stage] += mtp_layers
    forward[-1] += config.hidden_size * rows + mtp_multiply_adds(config, args.seq_length, rows) - mtp_layers
    recompute = [multiply_adds(config, args.seq_length, layers[:recomputed]) for layers in stages]
    recompute[mtp_stage] += mtp_layers if recomputed is None else 0
    return forward, [2 * once + more for once, more in zip(forward, recompute, strict=True)]


def bubble_fraction(
    forward: list[float], backward: list[float], ranks: int, micro_batches: int, group_size: int | None = None
) -> float:
    """Returns the fraction of a step for which the average rank is idle, if communication takes no time."""
    stages = len(forward)
    queues = [deque(schedule(rank, ranks, stages // ranks, micro_batches, True, group_size)) for rank in range(ranks)]
    clocks, finished_at = [0.0] * ranks, dict.fromkeys(((True, -1, number) for number in range(micro_batches)), 0.0)
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                is_forward, chunk, number = queue[0]
                stage = chunk * ranks + rank
                input_ = (
                    (True, stage - 1) if is_forward else (False, stage + 1) if stage < stages - 1 else (True, stage)
                )
                if (ready := finished_at.pop((*input_, number), None)) is None:
                    break
                clocks[rank] = max(clocks[rank], ready) + (forward if is_forward else backward)[stage]
                finished_at[is_forward, stage, number] = clocks[rank]
                queue.popleft()
    return 1 - micro_batches * (sum(forward) + sum(backward)) / (ranks * max(clocks))


def pipeline_bubble(args: Namespace, micro_batches: int) -> float:
    ranks, group_size = args.pipeline_model_parallel_size, args.microbatch_group_size_per_vp_stage
    return bubble_fraction(*_stage_costs(args), ranks, micro_batches, group_size) if ranks > 1 else 0.0


USABLE_MEMORY = 0.9  # The rest of a GPU's memory is left for the driver, NCCL, kernel workspaces and fragmentation.


@dataclass(frozen=True)
class Plan:
    """The estimates for one layout. The field names are the keys of `megac plan --json`."""

    tensor: int
    context: int
    pipeline: int
    data: int
    expert: int
    expert_tensor: int
    virtual_stages: int
    zero_stage: int
    recompute: bool
    micro_batches: int
    bubble: float
    stages: dict[int, RankEstimate]  # by pipeline rank
    flags: str = ""  # for a layout from the search, the flags that select it

    @property
    def peak(self) -> int:
        return max(estimate.peak for estimate in self.stages.values())


def _plan(args: Namespace, stages: dict[int, RankEstimate], flags: str = "") -> Plan:
    return Plan(
        args.tensor_model_parallel_size,
        args.context_parallel_size,
        args.pipeline_model_parallel_size,
        args.data_parallel_size,
        args.expert_model_parallel_size,
        args.expert_tensor_parallel_size,
        args.virtual_pipeline_model_parallel_size or 1,
        args.zero_stage,
        args.model_config.recompute_granularity == "full",
        micro_batches(args),
        pipeline_bubble(args, micro_batches(args)),
        stages,
        flags,
    )


def plan_layout(args: Namespace) -> Plan:
    return _plan(args, {stage: dry_run(args, stage) for stage in range(args.pipeline_model_parallel_size)})


def _with_layout(
    args: Namespace, tensor: int, pipeline: int, expert: int, zero_stage: int, recompute: bool
) -> tuple[Namespace, str]:
    """Returns the job's args under another layout, and the flags that select it. Raises InputError if it is invalid."""
    config = args.model_config
    ends = None
    if config.num_layers % pipeline and not (config.num_layers + 2) % pipeline and config.num_layers > pipeline:
        ends = (config.num_layers + 2) // pipeline - 1  # the embedding and the head count as a layer each
    config_fields = {
        "decoder_first_pipeline_num_layers": ends,
        "decoder_last_pipeline_num_layers": ends,
        "account_for_embedding_in_pipeline_split": False,
        "account_for_loss_in_pipeline_split": False,
        "pipeline_model_parallel_layout": None,
        "recompute_granularity": "full" if recompute else None,
        "recompute_method": "uniform" if recompute else None,
        "recompute_num_layers": 1 if recompute else None,
    }
    arg_values = {
        "tensor_model_parallel_size": tensor,
        "sequence_parallel": tensor > 1,
        "pipeline_model_parallel_size": pipeline,
        "expert_model_parallel_size": expert,
        "expert_tensor_parallel_size": 1 if expert > 1 else None,
        "zero_stage": zero_stage,
        "use_distributed_optimizer": False,
        "num_layers_per_virtual_pipeline_stage": None,
        "num_virtual_stages_per_pipeline_rank": None,
        "standalone_embedding_stage": False,
    }
    pattern = config.hybrid_layer_pattern and without_stages(config.hybrid_layer_pattern)
    new = Namespace(
        **vars(args) | arg_values | {"model_config": replace(config, hybrid_layer_pattern=pattern, **config_fields)}
    )
    parallel.set_data_parallel_size(new)
    if BatchSchedule.from_args(new).first_size_not_divisible_by(new.micro_batch_size * new.data_parallel_size):
        raise InputError("the batch does not divide among the data-parallel ranks")
    parallel.resolve(new)
    settings = arg_values | config_fields | ({} if config.num_experts else {"expert_model_parallel_size": None})
    settings["context_parallel_size"] = args.context_parallel_size > 1 and args.context_parallel_size
    words = [f"--{name.replace('_', '-')} {value}" for name, value in settings.items() if value]
    return new, " ".join(words).replace(" True", "")


def _plan_if_it_fits(args: Namespace, flags: str, budget: float) -> Plan | None:
    """Skips a middle stage that has the same layers as an earlier one, since it cannot need more memory."""
    layers, stages = layers_by_stage(args), {}
    for stage in sorted(range(len(layers)), key=lambda stage: stage not in (0, len(layers) - 1)):
        if stage == len(layers) - 1 or layers[stage] not in layers[:stage]:
            stages[stage] = dry_run(args, stage)
            if stages[stage].peak > budget:
                return None
    return _plan(args, stages, flags)


def _lowest_zero_stage(args: Namespace, sizes: tuple[int, int, int], recompute: bool, budget: float) -> Plan | None:
    tensor, pipeline, expert = sizes
    is_data_parallel = args.world_size > pipeline * (min(tensor, expert) if expert > 1 else tensor)
    candidates = (_with_layout(args, *sizes, stage, recompute) for stage in ((1, 2, 3) if is_data_parallel else (0,)))
    return next(filter(None, (_plan_if_it_fits(*one, budget) for one in candidates)), None)


def _sizes_to_try(args: Namespace, gpus_per_node: int) -> Iterator[tuple[int, int, int]]:
    """Yields tensor-, pipeline- and expert-parallel sizes. Tensor-parallel groups stay within a node.

    The expert-parallel sizes are 1, the job's own, and the largest within a node.
    """
    world, config = args.world_size, args.model_config
    for tensor in (n for n in range(1, gpus_per_node + 1) if not gpus_per_node % n and not world % n):
        for pipeline in (n for n in range(1, config.num_layers + 1) if not world // tensor % n):
            in_a_node = math.gcd(config.num_experts or 1, world // pipeline, gpus_per_node)
            yield from ((tensor, pipeline, n) for n in sorted({1, args.expert_model_parallel_size, in_a_node}))


def layouts_that_fit(args: Namespace, gpu_bytes: float, gpus_per_node: int) -> Iterator[Plan]:
    """Yields the layouts that fit at the job's context-parallel size, which is doubled for as long as none does."""
    context, found = args.context_parallel_size, False
    while not found and not args.world_size % context:
        wider = Namespace(**vars(args) | {"context_parallel_size": context})
        for plan in _layouts_within(wider, gpu_bytes * USABLE_MEMORY, gpus_per_node):
            found = True
            yield plan
        context *= 2


def _layouts_within(args: Namespace, budget: float, gpus_per_node: int) -> Iterator[Plan]:
    """Yields the lowest ZeRO stage that fits for each of the sizes to try.

    A layout with recomputation is yielded too if it needs a lower stage.
    """
    for sizes in _sizes_to_try(args, gpus_per_node):
        try:
            plain = _lowest_zero_stage(args, sizes, False, budget)
            recomputed = None if plain and plain.zero_stage < 2 else _lowest_zero_stage(args, sizes, True, budget)
        except InputError:
            continue
        if plain:
            yield plain
        if recomputed and (not plain or recomputed.zero_stage < plain.zero_stage):
            yield recomputed
