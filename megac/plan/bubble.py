"""How long a pipeline's ranks wait for each other: the real schedule, played with passes that last as their FLOPs."""

from argparse import Namespace
from collections import deque
from itertools import accumulate, pairwise

from megac.flops import multiply_adds
from megac.parallel.schedule import passes
from megac.parallel.stages import stage_sizes

GPT_LAYER = "*-"


def layers_by_stage(args: Namespace) -> list[list[str]]:
    """The kinds of each stage's layers, virtual stages included."""
    config = args.model_config
    pattern, ends = (
        config.hybrid_layer_pattern,
        (config.decoder_first_pipeline_num_layers, config.decoder_last_pipeline_num_layers),
    )
    layers = list(pattern.replace("|", "")) if pattern else [GPT_LAYER] * config.num_layers
    stages = args.pipeline_model_parallel_size * (args.virtual_pipeline_model_parallel_size or 1)
    sizes = stage_sizes(config.num_layers, stages, *ends, pattern)
    return [layers[first:end] for first, end in pairwise(accumulate(sizes, initial=0))]


def _durations(args: Namespace) -> tuple[list[float], list[float]]:
    """Of each stage's forward pass and backward pass."""
    config, stages = args.model_config, layers_by_stage(args)
    cost = multiply_adds(config, args.seq_length)
    is_block = config.recompute_method == "block"
    recomputed = 0 if config.recompute_granularity != "full" else config.recompute_num_layers if is_block else None
    forward = [sum(cost[kind] for kind in "".join(layers)) for layers in stages]
    forward[-1] += config.hidden_size * config.padded_rows(args.tensor_model_parallel_size)
    again = [sum(cost[kind] for kind in "".join(layers[:recomputed])) for layers in stages]
    return forward, [2 * once + more for once, more in zip(forward, again, strict=True)]


def idle_share(forward: list[float], backward: list[float], ranks: int, micro_batches: int) -> float:
    """The share of a step for which the average rank waits, if sending takes no time."""
    stages = len(forward)
    queues = [deque(passes(rank, ranks, stages // ranks, micro_batches)) for rank in range(ranks)]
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
    return idle_share(*_durations(args), ranks, micro_batches) if ranks > 1 else 0.0
