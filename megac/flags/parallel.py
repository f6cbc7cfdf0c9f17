"""The flags of tensor, pipeline, data and expert parallelism, and the checks that the model divides among the ranks."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from megac.errors import InputError
from megac.flags.types import FlagGroup, mutually_exclusive, nonneg_int, pos_float, pos_int
from megac.model import ModelConfig
from megac.model.config import TOKEN_DISPATCHERS
from megac.model.layer_spec import MAMBA, specs_in
from megac.model.placement import listed_stages, place_layers


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Devices and parallelism")
    add.value("--device", ("auto", "cpu", "cuda"), "auto", "auto uses the GPU if there is a usable one")
    add.value("--tensor-model-parallel-size", pos_int, 1, "tensor parallelism (TP): ranks that shard each layer")
    add.switch(
        "--sequence-parallel", "sequence parallelism: shard the norms, dropout and residuals across the TP ranks"
    )
    add.switch(
        "--distribute-saved-activations --distribute-checkpointed-activations",
        "shard the activations that recomputation saves across the TP ranks",
    )
    add.value("--pipeline-model-parallel-size", pos_int, 1, "pipeline parallelism (PP): the number of stages")
    add.value("--num-layers-per-virtual-pipeline-stage", pos_int, None, "interleaved 1F1B: layers in a model chunk")
    add.value("--num-virtual-stages-per-pipeline-rank", pos_int, None, "interleaved 1F1B: model chunks on a rank")
    add.value("--decoder-first-pipeline-num-layers", nonneg_int, None, "layers on the first pipeline rank")
    add.value("--decoder-last-pipeline-num-layers", nonneg_int, None, "layers on the last pipeline rank")
    add.switch("--standalone-embedding-stage", "the first pipeline rank has the embedding and no layers")
    add.switch("--account-for-embedding-in-pipeline-split", "count the embedding as a layer of the first stage")
    add.switch("--account-for-loss-in-pipeline-split", "count the output layer and the loss as a layer of the last")
    layout = "each stage's embedding (E), layers (t), multi-token prediction (m) and loss (L), as in Et*3|(tt|)*2,m|L"
    add.value("--pipeline-model-parallel-layout", str, None, layout, metavar="LAYOUT")
    add.value(
        "--microbatch-group-size-per-virtual-pipeline-stage",
        pos_int,
        None,
        "interleaved 1F1B: micro-batches in a row through one model chunk; the PP size",
        dest="microbatch_group_size_per_vp_stage",
    )
    add.value("--expert-model-parallel-size", pos_int, 1, "expert parallelism (EP): ranks that hold different experts")
    add.value("--expert-tensor-parallel-size", pos_int, None, "ranks that shard each expert (ETP); the TP size")
    dispatchers = "how tokens reach other ranks' experts: all to every rank, or only those needed; flex is alltoall"
    add.value("--moe-token-dispatcher-type", TOKEN_DISPATCHERS, "allgather", dispatchers)
    add.value("--context-parallel-size", pos_int, 1, "context parallelism (CP): ranks that share each sequence")
    zero = "ZeRO: 1 shards the optimizer state across the data-parallel ranks, 2 also gradients, 3 also weights (FSDP)"
    add.value("--zero-stage", (0, 1, 2, 3), None, zero)
    add.switch("--use-distributed-optimizer", "shard the optimizer state: at least --zero-stage 1")
    add.switch("--use-tp-pp-dp-mapping", "order the ranks as TP-PP-DP instead of TP-DP-PP")
    add.value("--distributed-timeout-minutes", pos_float, 10, "the timeout of collectives, in minutes")


def set_data_parallel_size(args: Namespace) -> None:
    tensor, pipeline = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    if args.world_size % (tensor * (context := args.context_parallel_size) * pipeline):
        times_context = f" times --context-parallel-size {context}" * (context > 1)
        raise InputError(
            f"--tensor-model-parallel-size {tensor}{times_context} times --pipeline-model-parallel-size {pipeline} "
            "does not divide "
            f"the number of ranks, {args.world_size}; `megac launch --nproc-per-node N` starts more"
        )
    args.data_parallel_size = args.world_size // (tensor * context * pipeline)


def _check_tensor_parallel_sizes(config: ModelConfig, ranks: int) -> None:
    sizes = {"--padded-vocab-size": config.vocab_size_with_padding(ranks)}
    for spec in specs_in(config.layer_symbols):
        sizes |= spec.tensor_parallel_sizes(config, ranks)
    for name, value in sizes.items():
        if value % ranks:
            raise InputError(f"{name} {value} does not divide by --tensor-model-parallel-size {ranks}")


def _check_context_parallel_size(config: ModelConfig, tensor: int, context: int) -> None:
    """Attention takes any number of ranks, but Mamba gives each some of its heads."""
    if MAMBA in config.layer_symbols and config.mamba_heads % (tensor * context):
        raise InputError(
            f"Mamba's {config.mamba_heads} heads do not divide by --tensor-model-parallel-size {tensor} times "
            f"--context-parallel-size {context}"
        )


def _resolve_expert_sizes(args: Namespace, config: ModelConfig) -> None:
    """Experts divide a pipeline stage's ranks a second way."""
    tensor, expert = args.tensor_model_parallel_size, args.expert_model_parallel_size
    if not config.num_experts:
        if expert > 1:
            raise InputError(f"--expert-model-parallel-size {expert} needs a model with experts: pass --num-experts")
        args.expert_tensor_parallel_size = tensor
        return
    flag = "--expert-tensor-parallel-size" if args.expert_tensor_parallel_size else "--tensor-model-parallel-size"
    shards = args.expert_tensor_parallel_size = args.expert_tensor_parallel_size or tensor
    if config.num_experts % expert:
        raise InputError(f"--num-experts {config.num_experts} does not divide by --expert-model-parallel-size {expert}")
    if config.expert_size % shards:
        raise InputError(f"--moe-ffn-hidden-size {config.expert_size} does not divide by {flag} {shards}")
    if args.world_size % (shards * expert * (pipeline := args.pipeline_model_parallel_size)):
        raise InputError(
            f"--expert-model-parallel-size {expert} times --expert-tensor-parallel-size {shards} times "
            f"--pipeline-model-parallel-size {pipeline} does not divide the number of ranks, {args.world_size}; "
            "`megac launch --nproc-per-node N` starts more"
        )


def _virtual_stages(args: Namespace, config: ModelConfig) -> int:
    counts = "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"
    mutually_exclusive(args, *counts)
    for count in counts:
        mutually_exclusive(args, count, "pipeline_model_parallel_layout")
    ranks, layers_per_chunk = args.pipeline_model_parallel_size, args.num_layers_per_virtual_pipeline_stage
    if ranks == 1:
        return 1
    if not layers_per_chunk:
        return int(args.num_virtual_stages_per_pipeline_rank or max((listed_stages(config) or 0) // ranks, 1))
    ends = config.account_for_embedding_in_pipeline_split + config.account_for_loss_in_pipeline_split
    chunks, left = divmod(config.num_layers + ends, (ranks - args.standalone_embedding_stage) * layers_per_chunk)
    if left:
        raise InputError(
            f"{config.num_layers} layers{f', and {ends} for the embedding or the loss,' if ends else ''} do not divide "
            f"by --pipeline-model-parallel-size {ranks}{', less the first rank,' * args.standalone_embedding_stage} "
            f"times --num-layers-per-virtual-pipeline-stage {layers_per_chunk}"
        )
    return int(chunks)


def _check_pipeline_stages(args: Namespace, config: ModelConfig, chunks: int) -> None:
    ranks = args.pipeline_model_parallel_size
    try:
        place_layers(config, ranks, chunks)
    except InputError as error:
        raise InputError(f"--pipeline-model-parallel-size {ranks}: {error}") from None
    if chunks > 1 and (size := args.microbatch_group_size_per_vp_stage or ranks) < ranks:
        raise InputError(
            f"--microbatch-group-size-per-virtual-pipeline-stage {size} is too few to fill the pipeline: "
            f"it must be at least --pipeline-model-parallel-size {ranks}"
        )


def resolve(args: Namespace) -> None:
    """Turns off the flags that have nothing to shard in this layout, so that one command line serves every layout."""
    is_tensor_parallel = args.tensor_model_parallel_size > 1
    args.sequence_parallel &= is_tensor_parallel
    args.distribute_saved_activations &= is_tensor_parallel and not args.sequence_parallel
    if args.standalone_embedding_stage:
        mutually_exclusive(args, "standalone_embedding_stage", "decoder_first_pipeline_num_layers")
        args.model_config = replace(args.model_config, decoder_first_pipeline_num_layers=0)
    config = args.model_config = replace(
        args.model_config,
        sequence_parallel=args.sequence_parallel,
        distribute_saved_activations=args.distribute_saved_activations,
    )
    _check_tensor_parallel_sizes(config, args.tensor_model_parallel_size)
    _check_context_parallel_size(config, args.tensor_model_parallel_size, args.context_parallel_size)
    _resolve_expert_sizes(args, config)
    _check_pipeline_stages(args, config, chunks := _virtual_stages(args, config))
    args.virtual_pipeline_model_parallel_size = chunks if chunks > 1 else None
    args.zero_stage = max(args.zero_stage or 0, int(args.use_distributed_optimizer))
