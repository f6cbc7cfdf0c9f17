"""The flags of GLM's objective, data and model, and the DeepSpeed flags that GLM's scripts pass."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from megac.errors import InputError
from megac.flags import deepspeed
from megac.flags.types import (
    FlagGroup,
    fraction,
    mutually_exclusive,
    nonneg_float,
    nonneg_int,
    pos_float,
    pos_int,
    require,
)
from megac.glm.objective import Objective, SpecialIds

_GLU_ACTIVATIONS = {"geglu": "gelu", "swiglu": "silu", "reglu": "relu", "liglu": "identity"}
_PARTITION_WITH_EMBEDDING = "type:transformer|embedding"
_STEPS = {"nargs": 2, "metavar": ("START", "LENGTH")}


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "GLM: objective")
    add.switch("--glm", "blank infilling; implied by pretrain_glm.py, and by GLM's data flags")
    add.value("--length-per-sample", pos_int, None, "tokens of text that a sample is made from (required)")
    add.value("--aggregated-samples-per-sequence", pos_int, 1, "texts packed in a [MASK], [sMASK] or multitask sample")
    add.switch("--aggregate-gpt-sample", "pack several texts in a [gMASK] sample too")
    add.value("--gpt-prob", nonneg_float, Objective.gpt_prob, "fraction of [gMASK] samples, which generate a suffix")
    add.value("--sent-prob", nonneg_float, Objective.sent_prob, "fraction of [sMASK] samples, which fill in sentences")
    add.value("--mask-prob", nonneg_float, Objective.mask_prob, "fraction of the text that [MASK] and [sMASK] remove")
    add.value(
        "--average-block-length", pos_float, Objective.average_block_length, "mean length of a [MASK] span (Poisson)"
    )
    add.value(
        "--min-gmask-ratio", nonneg_float, Objective.min_gmask_ratio, "the shortest suffix, as a fraction of the text"
    )
    add.value(
        "--single-span-prob", nonneg_float, Objective.single_span_prob, "probability that a text has just one blank"
    )
    add.value("--short-seq-prob", nonneg_float, Objective.short_seq_prob, "probability that a text is shortened")
    names = tuple(name.upper() for name in SpecialIds._fields)
    add.value("--glm-special-ids", nonneg_int, None, "existing ids for the special tokens", nargs=6, metavar=names)
    add.value("--sentence-end-ids", nonneg_int, None, "for [sMASK]; default found from the tokens' text", nargs="+")
    add.value("--data-shuffle-seed", nonneg_int, None, "another seed for the order of the training data")

    add = FlagGroup(parser, "GLM: multitask data")
    add.value("--multitask-data-path", str, None, "one or two folders of JSON Lines", nargs="+", metavar="DIR")
    add.value("--multitask-ratio", fraction, 0.05, "the fraction of multitask samples")
    add.value(
        "--multitask-data-transform-steps",
        nonneg_int,
        None,
        "move gradually from the first folder to the second",
        **_STEPS,
    )
    add.switch("--greedily-aggregate-multitask", "pack as many pairs as fit, rather than a fixed number")
    add.switch("--unified-multitask-encoding", "an answer's 1-D positions continue from its mask's position")
    add.switch("--adaptive-multitask-encoding", "as above, but short answers tend to keep the mask's position")
    mean_answer = Objective.adaptive_multitask_encoding_length
    add.value("--adaptive-multitask-encoding-length", pos_float, mean_answer, "mean length of a short answer (Poisson)")

    add = FlagGroup(parser, "GLM: model")
    add.switch("--deepnorm", "post-norm layers with DeepNorm's residual factor and initial weights")
    add.value("--glu-activation", tuple(_GLU_ACTIVATIONS), None, "a GLU whose gate is the second half of fc1")
    add.switch("--rotary-embedding-2d", "2-D RoPE: rotate half of each head by the position within a blank")
    add.value("--embedding-init-std", pos_float, None, "--embedding-init-method-std", dest="embedding_init_method_std")
    add.value("--shrink-embedding-gradient-alpha", nonneg_float, 1.0, "scales the word embedding's gradient")
    add.value("--shrink-embedding-gradient-steps", nonneg_int, None, "raise that scale to 1 over these steps", **_STEPS)
    add.switch("--shrink-logit-embedding-gradient", "also scale the embedding's gradient from the output layer")

    add = FlagGroup(parser, "DeepSpeed's flags, without DeepSpeed")
    add.switch("--deepspeed", "has no effect, but scripts read it")
    config = "batch sizes, precision, loss scale, clipping, ZeRO stage and curriculum"
    add.value("--deepspeed_config --deepspeed-config", str, None, config, metavar="FILE")
    add.switch("--deepspeed-activation-checkpointing", "the same as --checkpoint-activations")
    add.switch("--partition-activations", "--distribute-saved-activations, if layers are recomputed")
    methods = ("type:transformer", _PARTITION_WITH_EMBEDDING)
    add.value("--pp-partition-method", methods, None, "the second counts the embedding and the head as a layer each")
    add.value("--remote-device", ("none",), "none", "parameters cannot be offloaded")
    parser.add_argument("--abort-on-unmet-fused-kernel-constraints", action="store_true", help=SUPPRESS)
    # `glm` defaults to None, so that a script's args_defaults can set it.
    parser.set_defaults(glm=None, curriculum_learning=False, curriculum_length=None)


def _resolve_deepspeed(args: Namespace) -> None:
    if args.deepspeed_config:
        args.deepspeed = True
        deepspeed.apply_config(args)
    args.curriculum_seqlen = args.seq_length
    if args.deepspeed_activation_checkpointing and not args.recompute_granularity:
        args.recompute_granularity, args.recompute_method = "full", args.recompute_method or "uniform"
        args.recompute_num_layers = args.recompute_num_layers or args.activations_checkpoint_num_layers
    args.distribute_saved_activations |= args.partition_activations and args.recompute_granularity == "full"
    if args.pp_partition_method == _PARTITION_WITH_EMBEDDING and (stages := args.pipeline_model_parallel_size) > 1:
        require(args, "num_layers")
        for end in ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"):
            mutually_exclusive(args, "pp_partition_method", end)
        if (args.num_layers + 2) % stages:
            raise InputError(
                f"--pp-partition-method: {args.num_layers} layers, the embedding and the head do not divide by "
                f"--pipeline-model-parallel-size {stages}"
            )
        args.account_for_embedding_in_pipeline_split = args.account_for_loss_in_pipeline_split = True


def _check_data(args: Namespace) -> None:
    require(args, "seq_length")
    objective = Objective.from_args(args, ids=SpecialIds(*range(6)))
    if args.data_path or args.data_args_path:
        require(args, "length_per_sample", by="GLM's --data-path")
        objective.check_length("--length-per-sample", args.length_per_sample)
    for other in ("mock_data", "train_data_path", "valid_data_path", "test_data_path", "window_size"):
        mutually_exclusive(args, "glm", other)
    mutually_exclusive(args, "glm", "per_split_data_args_path")
    for other in ("reset_position_ids", "reset_attention_mask", "dataloader_inter_document_masking", "eod_mask_loss"):
        mutually_exclusive(args, "glm", other)
    if len(args.multitask_data_path or ()) not in ((2,) if args.multitask_data_transform_steps else (0, 1)):
        raise InputError("--multitask-data-path takes one folder, or two with --multitask-data-transform-steps")


def resolve(args: Namespace) -> None:
    args.glm = bool(args.glm or args.length_per_sample or args.multitask_data_path)
    _resolve_deepspeed(args)
    for other in ("swiglu", "squared_relu"):
        mutually_exclusive(args, "glu_activation", other)
    if args.rotary_embedding_2d and not (args.glm and args.position_embedding_type == "rope"):
        raise InputError("--rotary-embedding-2d needs --glm and --position-embedding-type rotary")
    if args.shrink_embedding_gradient_steps:
        args.shrink_embedding_gradient_steps = tuple(args.shrink_embedding_gradient_steps)
    if args.glm:
        _check_data(args)


def model_settings(args: Namespace) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if args.glm and (args.rotary_embedding_2d or args.position_embedding_type == "learned_absolute"):
        settings["position_axes"] = 2
    if args.glu_activation:
        settings |= {"activation": _GLU_ACTIVATIONS[args.glu_activation], "gate": "second"}
    if args.deepnorm and args.num_layers:
        alpha = (2 * args.num_layers) ** (0.25 if args.optimizer == "sgd" else 0.5)
        settings |= {"deepnorm_alpha": alpha, "deepnorm_beta": 1 / alpha}
    return settings
