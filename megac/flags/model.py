"""The flags that describe the model, and the ModelConfig that they come to."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields, replace
from typing import Any

from megac.core import dtypes
from megac.errors import InputError
from megac.flags import from_checkpoint
from megac.flags.from_checkpoint import Source
from megac.flags.types import FlagGroup, flag_name, fraction, mutually_exclusive, pos_float, pos_int, require
from megac.glm import GLMTokenizer
from megac.model import ModelConfig
from megac.tokenizer import add_tokenizer_flags, build_tokenizer

_POSITIONS = {"rotary": "rope", "absolute": "learned_absolute"}
# The fields that --use-checkpoint-args leaves to the flags, but for a dropout that is not given. They
# say how to train the model, not what it is.
_OF_THE_RUN = (
    *("params_dtype", "hidden_dropout", "attention_dropout", "sequence_parallel", "distribute_saved_activations"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "decoder_first_pipeline_num_layers"),
    *("decoder_last_pipeline_num_layers", "shrink_embedding_gradient_alpha", "shrink_embedding_gradient_steps"),
    "shrink_logit_embedding_gradient",
)
# The fields that are set by the flag of the same name, and by nothing else.
_AS_THEY_ARE = (
    *("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "kv_channels", "window_size"),
    *("qk_layernorm", "normalization", "norm_epsilon", "apply_layernorm_1p", "add_bias_linear", "add_qkv_bias"),
    *("untie_embeddings_and_output_weights", "apply_residual_connection_post_layernorm", "position_embedding_type"),
    *("max_position_embeddings", "rotary_percent", "rotary_base", "rotary_interleaved", "padded_vocab_size"),
    *("rotary_seq_len_interpolation_factor", "make_vocab_size_divisible_by", "init_method_std"),
    "embedding_init_method_std",
)


def _window(text: str) -> int:
    if not (match := re.fullmatch(r"\(?(\d{1,9}), ?0\)?", text)):
        raise ArgumentTypeError(f"got {text!r}, expected L,0: a query sees L earlier keys and no later one")
    return int(match[1])


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Model")
    add.value("--num-layers --encoder-num-layers", pos_int, None, "layers (required)")
    add.value("--hidden-size", pos_int, None, "width of the residual stream (required)")
    add.value("--num-attention-heads", pos_int, None, "query heads (required)")
    add.value("--seq-length --encoder-seq-length", pos_int, None, "tokens in a sample (required)")
    add.value("--ffn-hidden-size", pos_int, None, "MLP width; 4 x hidden, or with --swiglu about 8/3 x for each half")
    add.value("--kv-channels", pos_int, None, "head size; hidden / heads")
    add.switch("--group-query-attention", "share each key and value head among a group of query heads")
    add.value("--num-query-groups", pos_int, 1, "key and value heads, with --group-query-attention")
    add.value("--window-size", _window, None, "query i sees keys i - L to i", metavar="L,0")
    add.switch("--qk-layernorm", "normalise each query and key head before rotating it")
    add.value("--normalization", ("LayerNorm", "RMSNorm"), "LayerNorm", "the kind of every norm")
    add.value("--norm-epsilon --layernorm-epsilon", pos_float, 1e-5, "added to the variance")
    add.switch("--apply-layernorm-1p", "store a norm's gain less 1")
    add.switch("--apply-residual-connection-post-layernorm", "the residual is the norm's output, not its input")
    add.switch("--swiglu", "gated SiLU in place of GELU")
    add.switch("--squared-relu", "squared ReLU in place of GELU")
    add.switch("--no-bias-gelu-fusion", "the exact GELU, as without biases; else its tanh form", "bias_gelu_fusion")
    add.switch("--openai-gelu", "the tanh GELU in any case")
    add.switch("--disable-bias-linear", "no biases in the linear layers", "add_bias_linear")
    add.switch("--add-qkv-bias", "keep the bias of the query, key and value projection")
    add.switch("--untie-embeddings-and-output-weights", "a separate output matrix")
    add.value("--attention-dropout", fraction, 0.1, "on attention probabilities")
    add.value("--hidden-dropout", fraction, 0.1, "on the embedding, and on each branch before the residual sum")
    add.value("--init-method-std", pos_float, 0.02, "standard deviation of the initial weights")
    add.value("--embedding-init-method-std", pos_float, None, "the same for the word embedding alone")
    add.value("--make-vocab-size-divisible-by", pos_int, 128, "pad the vocabulary to this times the tensor ranks")
    add.value("--padded-vocab-size", pos_int, None, "pad it to exactly this")
    add.switch("--padded-vocab-in-softmax", "let the padding rows take part in the softmax, as Megatron does")

    add = FlagGroup(parser, "Positions")
    kinds = ("learned_absolute", "rope", "none", *_POSITIONS)
    add.value("--position-embedding-type", kinds, "learned_absolute", "the last two are older spellings")
    add.value("--max-position-embeddings", pos_int, None, "the longest sequence; required for learned positions")
    add.switch("--use-rotary-position-embeddings", "the same as --position-embedding-type rope")
    add.switch("--no-position-embedding", "allowed beside rope and none", "add_position_embedding")
    add.value("--rotary-percent", pos_float, 1.0, "the share of a head's channels that rotate")
    add.value("--rotary-base", pos_float, 10000, "the base of the frequencies")
    add.switch("--rotary-interleaved", "pair neighbouring channels, not the two halves")
    add.value("--rotary-seq-len-interpolation-factor", pos_float, None, "divide positions by this")
    add.switch("--use-rope-scaling", "Llama 3.1's frequencies")
    add.value("--rope-scaling-factor", pos_float, 8.0, "their factor")

    add = FlagGroup(parser, "Precision and recomputation")
    add.switch("--bf16", "bfloat16 weights and activations, with fp32 gradients and master weights")
    add.switch("--fp16", "the same in float16, with loss scaling")
    add.value("--recompute-granularity", ("full", "selective"), None, "attention never keeps its scores in any case")
    methods, layers = "--activations-checkpoint-method", "--activations-checkpoint-num-layers --checkpoint-num-layers"
    add.value("--recompute-method", ("uniform", "block"), None, "runs of N layers, or the first N layers one by one")
    add.value("--recompute-num-layers", pos_int, None, "that N, within each pipeline stage")
    add.switch("--recompute-activations", "the same as --recompute-granularity selective")
    add.switch("--checkpoint-activations", "the older spelling of full, uniform recomputation")
    add.value(methods, ("uniform", "block"), None, "the older spelling of full recomputation by a method")
    add.value(layers, pos_int, 1, "the N of the older spellings")

    add_tokenizer_flags(parser)


def translate_old_spellings(args: Namespace) -> None:
    kind = _POSITIONS.get(args.position_embedding_type, args.position_embedding_type)
    if args.use_rotary_position_embeddings and "position_embedding_type" in args.given and kind != "rope":
        raise InputError(f"--use-rotary-position-embeddings contradicts --position-embedding-type {kind}")
    is_full = args.checkpoint_activations or args.activations_checkpoint_method or args.recompute_granularity == "full"
    if is_full and (args.recompute_activations or args.recompute_granularity == "selective"):
        raise InputError("the flags ask for both full and selective recomputation")
    args.position_embedding_type = "rope" if args.use_rotary_position_embeddings else kind
    if args.checkpoint_activations or args.activations_checkpoint_method:
        args.recompute_granularity = "full"
        args.recompute_method = args.recompute_method or args.activations_checkpoint_method or "uniform"
        args.recompute_num_layers = args.recompute_num_layers or args.activations_checkpoint_num_layers
    if args.recompute_activations:
        args.recompute_granularity = "selective"


def _check(args: Namespace) -> None:
    mutually_exclusive(args, "fp16", "bf16")
    mutually_exclusive(args, "swiglu", "squared_relu")
    if args.recompute_granularity == "full":
        require(args, "recompute_method", "recompute_num_layers", by="--recompute-granularity full")
    elif args.recompute_granularity and (args.recompute_method or args.recompute_num_layers):
        raise InputError("--recompute-granularity selective takes no --recompute-method or --recompute-num-layers")
    if args.distribute_saved_activations and args.recompute_granularity != "full":
        raise InputError("--distribute-saved-activations needs --recompute-granularity full")
    if not args.add_position_embedding and args.position_embedding_type == "learned_absolute":
        raise InputError("--no-position-embedding needs --position-embedding-type rope or none")


def _check_batch(args: Namespace) -> None:
    require(args, "seq_length")
    if args.seq_length > 2**24:
        raise InputError(f"--seq-length is {args.seq_length}, and the limit is 2^24")
    if args.micro_batch_size * args.seq_length > 2**30:
        raise InputError(
            f"--micro-batch-size {args.micro_batch_size} times --seq-length {args.seq_length} is over the limit of "
            "2^30 tokens"
        )


def _activation(args: Namespace) -> str:
    if args.swiglu or args.squared_relu:
        return "silu" if args.swiglu else "squared_relu"
    return "gelu_tanh" if args.openai_gelu or (args.bias_gelu_fusion and args.add_bias_linear) else "gelu"


def _tokenizer(args: Namespace) -> Any:
    """A size alone serves for a tokenizer whose files are not named."""
    is_whole = args.vocab_file or args.tokenizer_model or args.tokenizer_type in ("ByteTokenizer", "NullTokenizer")
    is_asked_for = "tokenizer_type" in args.given and not (args.vocab_size or args.padded_vocab_size)
    has_other_size = (args.vocab_size or args.use_checkpoint_args) and "tokenizer_type" not in args.given
    is_ice = args.tokenizer_type == "IceTokenizer" and not has_other_size  # it needs no file
    if not (is_whole or is_asked_for or is_ice):
        return None
    return GLMTokenizer(build_tokenizer(args), args.glm_special_ids) if args.glm else build_tokenizer(args)


def _choose_tokenizer(args: Namespace, source: Source | None) -> None:
    """A job that names none takes its checkpoint's."""
    args.tokenizer = _tokenizer(args)
    if not source:
        return
    is_default = (
        args.tokenizer_type == "IceTokenizer" and not args.tokenizer_model and "tokenizer_type" not in args.given
    )
    try:
        saved = None if args.replace_tokenizer else source.checkpoint.tokenizer()
    except InputError as error:
        raise InputError(f"the checkpoint's tokenizer: {error}; --replace-tokenizer does without it") from None
    if saved and (args.tokenizer is None or is_default):
        is_bare = args.glm and not isinstance(saved, GLMTokenizer)
        base = getattr(saved, "base", saved)
        args.tokenizer = GLMTokenizer(base, args.glm_special_ids) if is_bare or args.glm_special_ids else saved
    if args.tokenizer:
        from_checkpoint.check_tokenizer(args, source, saved)
        if source.checkpoint.imported and not args.replace_tokenizer:
            args.tokenizer.imported = source.checkpoint.imported


def _settings(args: Namespace) -> dict[str, Any]:
    """The model's settings, by the flags alone."""
    return {
        **{name: getattr(args, name) for name in _AS_THEY_ARE},
        **{name: getattr(args, name) for name in _OF_THE_RUN if getattr(args, name, None) is not None},
        "vocab_size": args.tokenizer.vocab_size if args.tokenizer else args.vocab_size or args.padded_vocab_size,
        "num_query_groups": args.num_query_groups if args.group_query_attention else None,
        "activation": _activation(args),
        "gate": "first" if args.swiglu else None,
        "rope_scaling_factor": args.rope_scaling_factor if args.use_rope_scaling else None,
    }


def _from_flags(args: Namespace, source: Source | None, settings: dict[str, Any]) -> ModelConfig:
    require(args, "num_layers", "hidden_size", "num_attention_heads")
    if not settings["vocab_size"]:
        raise InputError(
            "the vocabulary is unknown: give a tokenizer's files (--vocab-file and --merge-file, or "
            "--tokenizer-model), --tokenizer-type ByteTokenizer, or --vocab-size"
        )
    saved = source and source.checkpoint.config
    config = ModelConfig(**settings | (from_checkpoint.kept_settings(args, saved) if saved else {}))
    if args.padded_vocab_in_softmax:
        rows = config.vocab_size_with_padding(args.tensor_model_parallel_size)
        return replace(config, padded_vocab_size=rows, padded_vocab_in_softmax=True)
    return config


def _check_length(args: Namespace, config: ModelConfig) -> None:
    if args.seq_length <= (longest := config.max_position_embeddings or args.seq_length):
        return
    if args.use_checkpoint_args and "max_position_embeddings" not in args.given:
        is_learned = config.position_embedding_type == "learned_absolute"
        cure = "" if is_learned else "; --max-position-embeddings raises that"
        raise InputError(f"--seq-length {args.seq_length} is more than the checkpoint's {longest} positions{cure}")
    raise InputError(f"--seq-length {args.seq_length} is more than --max-position-embeddings {longest}")


def resolve(args: Namespace, source: Source | None, settings_of_families: dict[str, Any]) -> None:
    _check(args)
    _check_batch(args)
    args.params_dtype = dtypes.float16 if args.fp16 else dtypes.bfloat16 if args.bf16 else dtypes.float32
    _choose_tokenizer(args, source)
    settings = _settings(args) | settings_of_families
    try:
        if source and args.use_checkpoint_args:
            config = from_checkpoint.with_typed_flags(args, source, settings, _OF_THE_RUN)
        else:
            config = _from_flags(args, source, settings)
    except InputError as error:
        names = "|".join(field.name for field in fields(ModelConfig) if "_" in field.name and field.name in args)
        raise InputError(re.sub(rf"(?<!\S)({names})(?!\S)", lambda name: flag_name(name[0]), str(error))) from None
    _check_length(args, config)
    vars(args).update({name: getattr(config, name) for name in (*_AS_THEY_ARE, "hidden_dropout", "attention_dropout")})
    args.hybrid_layer_pattern = config.hybrid_layer_pattern
    args.model_config, args.encoder_seq_length = config, args.seq_length
    args.ffn_hidden_size, args.kv_channels = config.intermediate_size, config.head_size
    args.padded_vocab_size = config.vocab_size_with_padding(args.tensor_model_parallel_size)
