"""The flags that lay a job out over ranks, and the checks that the model divides among them."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from megac.distributed.pipeline import layers_per_stage
from megac.errors import InputError
from megac.flags.types import FlagGroup, mutually_exclusive, nonneg_int, pos_float, pos_int
from megac.model import ModelConfig
from megac.model.layer_spec import specs_in
from megac.optim.schedules import BatchSchedule


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Devices and parallelism")
    add.value("--device", ("auto", "cpu", "cuda"), "auto", "auto is the GPU if one opens")
    add.value("--tensor-model-parallel-size", pos_int, 1, "ranks that share each matrix")
    add.switch("--sequence-parallel", "split the tokens among the tensor ranks between the matrices")
    add.switch(
        "--distribute-saved-activations --distribute-checkpointed-activations",
        "split the inputs that recomputation keeps among the tensor ranks",
    )
    add.value("--pipeline-model-parallel-size", pos_int, 1, "ranks that share the layers")
    add.value("--num-layers-per-virtual-pipeline-stage", pos_int, None, "interleave chunks of this many layers")
    add.value("--num-virtual-stages-per-pipeline-rank", pos_int, None, "interleave this many chunks on each rank")
    add.value("--decoder-first-pipeline-num-layers", nonneg_int, None, "layers on the first stage")
    add.value("--decoder-last-pipeline-num-layers", nonneg_int, None, "layers on the last stage")
    add.value("--context-parallel-size", pos_int, 1, "only 1 is implemented")
    add.value("--zero-stage", (0, 1, 2, 3), None, "split among data ranks: optimizer state, gradients too, weights too")
    add.switch("--use-distributed-optimizer", "at least --zero-stage 1")
    add.switch("--use-tp-pp-dp-mapping", "number the ranks by tensor, then pipeline, then data rank")
    add.value("--distributed-timeout-minutes", pos_float, 10, "give up on a rank that is silent for this long")


def count_data_ranks(args: Namespace) -> None:
    tensor, pipeline = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    if args.context_parallel_size > 1:
        raise InputError(f"--context-parallel-size is {args.context_parallel_size}, but megac implements only 1")
    if args.world_size % (tensor * pipeline):
        raise InputError(
            f"--tensor-model-parallel-size {tensor} times --pipeline-model-parallel-size {pipeline} does not divide "
            f"the number of ranks, {args.world_size}; `megac launch --nproc-per-node N` starts more"
        )
    args.data_parallel_size = args.world_size // (tensor * pipeline)


def _check_tensor_split(config: ModelConfig, ranks: int) -> None:
    sizes = {"--padded-vocab-size": config.vocab_size_with_padding(ranks)}
    for spec in specs_in(config.hybrid_layer_pattern):
        sizes |= spec.tensor_parallel_sizes(config, ranks)
    for name, value in sizes.items():
        if value % ranks:
            raise InputError(f"{name} {value} does not divide by --tensor-model-parallel-size {ranks}")


def _virtual_stages(args: Namespace, config: ModelConfig) -> int:
    mutually_exclusive(args, "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
    ranks, each = args.pipeline_model_parallel_size, args.num_layers_per_virtual_pipeline_stage
    if ranks == 1:
        return 1
    if each and config.num_layers % (ranks * each):
        raise InputError(
            f"{config.num_layers} layers do not divide by --pipeline-model-parallel-size {ranks} times "
            f"--num-layers-per-virtual-pipeline-stage {each}"
        )
    by_pattern = max(len((config.hybrid_layer_pattern or "").split("|")) // ranks, 1)
    return config.num_layers // (ranks * each) if each else args.num_virtual_stages_per_pipeline_rank or by_pattern


def _check_stages(args: Namespace, config: ModelConfig, chunks: int) -> None:
    ranks = args.pipeline_model_parallel_size
    ends = config.decoder_first_pipeline_num_layers, config.decoder_last_pipeline_num_layers
    try:
        layers_per_stage(config.num_layers, ranks * chunks, *ends, config.hybrid_layer_pattern)
    except InputError as error:
        raise InputError(f"--pipeline-model-parallel-size {ranks}: {error}") from None
    unit = args.micro_batch_size * args.data_parallel_size
    batches = BatchSchedule.from_args(args)
    # With this flag Megatron takes any number of micro-batches that fills the pipeline. So does our schedule.
    is_free = args.microbatch_group_size_per_virtual_pipeline_stage and min(batches.sizes) >= unit * ranks
    if chunks > 1 and not is_free and (uneven := batches.first_size_not_divisible_by(unit * ranks)):
        raise InputError(
            f"interleaving needs a step's micro-batches to divide by --pipeline-model-parallel-size {ranks}, "
            f"but a --global-batch-size of {uneven} has {uneven // unit}"
        )


def resolve(args: Namespace) -> None:
    """A flag with nothing to split on this layout is switched off, so that one command line serves every layout."""
    has_tensor_ranks = args.tensor_model_parallel_size > 1
    args.sequence_parallel &= has_tensor_ranks
    args.distribute_saved_activations &= has_tensor_ranks and not args.sequence_parallel
    config = args.model_config = replace(
        args.model_config,
        sequence_parallel=args.sequence_parallel,
        distribute_saved_activations=args.distribute_saved_activations,
    )
    _check_tensor_split(config, args.tensor_model_parallel_size)
    _check_stages(args, config, chunks := _virtual_stages(args, config))
    args.virtual_pipeline_model_parallel_size = chunks if chunks > 1 else None
    args.zero_stage = max(args.zero_stage or 0, int(args.use_distributed_optimizer))
