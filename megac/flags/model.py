"""The flags that describe the model and its tokenizer, and the ModelConfig that is built from them."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields, replace
from typing import Any

from megac._C import MAX_BATCH_TOKENS, MAX_POSITIONS
from megac.core import dtypes
from megac.errors import InputError
from megac.flags import from_checkpoint
from megac.flags.from_checkpoint import StartCheckpoint
from megac.flags.layer_freq import layer_freq
from megac.flags.types import FlagGroup, flag_name, fraction, mutually_exclusive, pos_float, pos_int, require
from megac.glm import GLMTokenizer
from megac.model import ModelConfig, attention_settings, mla
from megac.model.config import YARN_SETTINGS
from megac.model.placement import PLACEMENT_SETTINGS
from megac.nn.fp8 import FP8_SETTINGS
from megac.tokenizer import add_tokenizer_flags, build_tokenizer

_POSITION_ALIASES = {"rotary": "rope", "absolute": "learned_absolute"}
# These ModelConfig fields say how to train the model, not what it is, so --use-checkpoint-args leaves them to the
# flags. Only a dropout rate that is not given comes from the checkpoint.
_RUN_SETTINGS = (
    *("params_dtype", "hidden_dropout", "attention_dropout", "sequence_parallel", "distribute_saved_activations"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", *PLACEMENT_SETTINGS),
    *("shrink_embedding_gradient_alpha", "shrink_embedding_gradient_steps"),
    *("shrink_logit_embedding_gradient", "moe_token_dispatcher_type"),
    *FP8_SETTINGS,
)
# These fields are copied from the flag of the same name.
_COPIED_SETTINGS = (
    *("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "kv_channels", "window_size"),
    *("qk_layernorm", "normalization", "norm_epsilon", "apply_layernorm_1p", "add_bias_linear", "add_qkv_bias"),
    *("untie_embeddings_and_output_weights", "apply_residual_connection_post_layernorm", "position_embedding_type"),
    *("max_position_embeddings", "rotary_percent", "rotary_base", "rotary_interleaved", "padded_vocab_size"),
    *("rotary_seq_len_interpolation_factor", "make_vocab_size_divisible_by", "init_method_std"),
    *("embedding_init_method_std", "sandwich_norm", "multi_latent_attention", *mla.SETTINGS, *YARN_SETTINGS),
    *("reordered_norm", "parallel_residual", "embedding_scale", "final_logit_softcapping"),
    *attention_settings.SETTINGS,
)


def _window(text: str) -> int:
    if not (match := re.fullmatch(r"\(?(\d{1,9}), ?0\)?", text)):
        raise ArgumentTypeError(f"got {text!r}, expected L,0: a query sees L earlier keys and no later one")
    return int(match[1])


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Model")
    add.value("--num-layers --encoder-num-layers", pos_int, None, "the number of layers (required)")
    add.value("--hidden-size", pos_int, None, "the hidden size (required)")
    add.value("--num-attention-heads", pos_int, None, "the number of query heads (required)")
    add.value("--seq-length --encoder-seq-length", pos_int, None, "the sequence length of a sample (required)")
    add.value("--ffn-hidden-size", pos_int, None, "the MLP's intermediate size; default 4 x hidden, 8/3 x with SwiGLU")
    add.value("--kv-channels", pos_int, None, "the head dimension; default hidden size / heads")
    add.switch("--group-query-attention", "grouped-query attention (GQA): several query heads share a KV head")
    add.value("--num-query-groups", pos_int, 1, "KV heads with --group-query-attention; 1 is multi-query attention")
    add.value("--window-size", _window, None, "sliding window attention: query i sees keys i - L to i", metavar="L,0")
    add.value("--window-attn-skip-freq", layer_freq, None, "every Nth layer has no window; or a list, with 0 for none")
    add.switch("--qk-layernorm", "QK norm: normalize each query and key head before RoPE")
    add.switch("--qk-layernorm-across-heads", "one QK norm over all query heads and one over all keys, as in OLMo 2")
    add.switch("--attention-output-gate", "gated attention: multiply each head's output by a sigmoid gate")
    add.value("--softmax-scale", pos_float, None, "multiplies the attention scores; default 1 / sqrt(head dimension)")
    add.value("--attn-logit-softcapping", pos_float, None, "an attention score s becomes N tanh(s / N), as in Gemma 2")
    add.value("--final-logit-softcapping", pos_float, None, "the same for the output layer's logits")
    add.value("--embedding-scale", pos_float, None, "multiplies the word embedding's output")
    add.value("--normalization", ("LayerNorm", "RMSNorm"), "LayerNorm", "the type of every norm layer")
    add.value("--norm-epsilon --layernorm-epsilon", pos_float, 1e-5, "the epsilon of the norm layers")
    add.switch("--apply-layernorm-1p", "zero-centered gamma: store each norm's weight minus 1")
    add.switch("--apply-residual-connection-post-layernorm", "the residual is the norm's output, not its input")
    add.switch("--sandwich-norm", "also normalize the output of attention and of the MLP, as GLM-4 does")
    add.switch("--reordered-norm", "normalize the output of attention and of the MLP, not their input, as OLMo 2 does")
    add.switch("--parallel-residual", "attention and the MLP both read the layer's input, as in GPT-NeoX")
    add.switch("--swiglu", "SwiGLU in place of GELU")
    add.switch("--squared-relu", "squared ReLU in place of GELU")
    add.switch("--no-bias-gelu-fusion", "exact GELU, as without biases; default the tanh form", "bias_gelu_fusion")
    add.switch("--openai-gelu", "always use the tanh approximation of GELU")
    add.switch("--disable-bias-linear", "no biases in the linear layers", "add_bias_linear")
    add.switch("--add-qkv-bias", "keep the bias of the QKV projection despite --disable-bias-linear")
    add.switch("--untie-embeddings-and-output-weights", "give the output layer its own weight")
    add.value("--attention-dropout", fraction, 0.1, "dropout on the attention probabilities")
    add.value("--hidden-dropout", fraction, 0.1, "dropout on the embedding, and before each residual add")
    add.value("--init-method-std", pos_float, 0.02, "standard deviation of the initial weights")
    add.value("--embedding-init-method-std", pos_float, None, "--init-method-std for the word embedding")
    add.value("--make-vocab-size-divisible-by", pos_int, 128, "pad the vocabulary to a multiple of this x TP size")
    add.switch("--no-pad-vocab-size --disable-pad-vocab-size", "pad to a multiple of the TP size", "pad_vocab_size")
    add.value("--padded-vocab-size", pos_int, None, "pad the vocabulary to exactly this size")
    add.switch("--padded-vocab-in-softmax", "include the vocabulary padding in the softmax, as Megatron does")

    add = FlagGroup(parser, "Position embeddings and RoPE")
    kinds = ("learned_absolute", "rope", "yarn", "none", *_POSITION_ALIASES)
    add.value(
        "--position-embedding-type", kinds, "learned_absolute", "yarn is RoPE with YaRN; the last two are older names"
    )
    add.value("--max-position-embeddings", pos_int, None, "the longest sequence; required for learned positions")
    add.switch("--use-rotary-position-embeddings", "the same as --position-embedding-type rope")
    add.switch("--no-position-embedding", "legacy; allowed with the types rope and none", "add_position_embedding")
    add.value("--rotary-percent", pos_float, 1.0, "the fraction of a head's channels that RoPE rotates")
    add.value("--rotary-base", pos_float, 10000, "the base of RoPE's frequencies (rope_theta)")
    add.switch("--rotary-interleaved", "rotate pairs of adjacent channels, not the two halves of a head")
    add.value("--no-rope-freq", layer_freq, None, "NoPE: every Nth layer has no RoPE; or a list, with 1 for none")
    add.value("--rotary-seq-len-interpolation-factor", pos_float, None, "position interpolation: divide by this")
    add.switch("--use-rope-scaling", "Llama 3.1's RoPE scaling")
    add.value("--rope-scaling-factor", pos_float, 8.0, "the factor of --use-rope-scaling")

    add = FlagGroup(parser, "Mixed precision and activation recomputation")
    add.switch("--bf16", "bfloat16 weights and activations, with fp32 gradients and master weights")
    add.switch("--fp16", "like --bf16 but in float16, with loss scaling")
    granularity = "activation checkpointing: full recomputes layers, selective only norms and activation functions"
    add.value("--recompute-granularity", ("full", "selective"), None, granularity)
    methods, layers = "--activations-checkpoint-method", "--activations-checkpoint-num-layers --checkpoint-num-layers"
    add.value("--recompute-method", ("uniform", "block"), None, "in groups of N layers, or only the first N layers")
    add.value("--recompute-num-layers", pos_int, None, "the N of --recompute-method, within each pipeline stage")
    add.switch("--recompute-activations", "the same as --recompute-granularity selective")
    add.switch("--checkpoint-activations", "the older flag for full, uniform recomputation")
    add.value(methods, ("uniform", "block"), None, "the older flag for full recomputation with --recompute-method")
    add.value(layers, pos_int, 1, "--recompute-num-layers for the older flags")

    add_tokenizer_flags(parser)


def resolve_aliases(args: Namespace) -> None:
    kind = _POSITION_ALIASES.get(args.position_embedding_type, args.position_embedding_type)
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
    if not args.pad_vocab_size:
        args.make_vocab_size_divisible_by = 1
    if args.recompute_activations:
        args.recompute_granularity = "selective"


def _check_combinations(args: Namespace) -> None:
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


def _check_token_limits(args: Namespace) -> None:
    require(args, "seq_length")
    if args.seq_length > MAX_POSITIONS:
        raise InputError(f"--seq-length is {args.seq_length}, and the limit is 2^{math.log2(MAX_POSITIONS):g}")
    if args.micro_batch_size * args.seq_length > MAX_BATCH_TOKENS:
        raise InputError(
            f"--micro-batch-size {args.micro_batch_size} times --seq-length {args.seq_length} is over the limit of "
            f"2^{math.log2(MAX_BATCH_TOKENS):g} tokens"
        )


def _activation(args: Namespace) -> str:
    if args.swiglu or args.squared_relu:
        return "silu" if args.swiglu else "squared_relu"
    return "gelu_tanh" if args.openai_gelu or (args.bias_gelu_fusion and args.add_bias_linear) else "gelu"


def _tokenizer_from_flags(args: Namespace) -> Any:
    """Returns None if the flags name no tokenizer files. --vocab-size or the checkpoint must then stand in."""
    can_be_built = args.vocab_file or args.tokenizer_model or args.tokenizer_type in ("ByteTokenizer", "NullTokenizer")
    is_requested = "tokenizer_type" in args.given and not (args.vocab_size or args.padded_vocab_size)
    has_other_size = (args.vocab_size or args.use_checkpoint_args) and "tokenizer_type" not in args.given
    is_ice = args.tokenizer_type == "IceTokenizer" and not has_other_size  # it needs no file
    if not (can_be_built or is_requested or is_ice):
        return None
    return GLMTokenizer(build_tokenizer(args), args.glm_special_ids) if args.glm else build_tokenizer(args)


def _choose_tokenizer(args: Namespace, start: StartCheckpoint | None) -> None:
    """Sets args.tokenizer. A job whose flags name no tokenizer takes its checkpoint's."""
    args.tokenizer = _tokenizer_from_flags(args)
    if not start:
        return
    is_default = (
        args.tokenizer_type == "IceTokenizer" and not args.tokenizer_model and "tokenizer_type" not in args.given
    )
    try:
        saved = None if args.replace_tokenizer else start.checkpoint.tokenizer()
    except InputError as error:
        raise InputError(f"the checkpoint's tokenizer: {error}; --replace-tokenizer does without it") from None
    if saved and (args.tokenizer is None or is_default):
        needs_glm_tokens = args.glm and not isinstance(saved, GLMTokenizer)
        base = getattr(saved, "base", saved)
        args.tokenizer = GLMTokenizer(base, args.glm_special_ids) if needs_glm_tokens or args.glm_special_ids else saved
    if args.tokenizer:
        from_checkpoint.check_tokenizer(args, start, saved)
        if start.checkpoint.imported and not args.replace_tokenizer:
            args.tokenizer.imported = start.checkpoint.imported


def _settings_from_flags(args: Namespace) -> dict[str, Any]:
    return {
        **{name: getattr(args, name) for name in _COPIED_SETTINGS},
        **{name: getattr(args, name) for name in _RUN_SETTINGS if getattr(args, name, None) is not None},
        "vocab_size": args.tokenizer.vocab_size if args.tokenizer else args.vocab_size or args.padded_vocab_size,
        "num_query_groups": args.num_query_groups if args.group_query_attention else None,
        "activation": _activation(args),
        "gate": "first" if args.swiglu else None,
        "rope_scaling_factor": args.rope_scaling_factor if args.use_rope_scaling else None,
    }


def _build_config(args: Namespace, start: StartCheckpoint | None, settings: dict[str, Any]) -> ModelConfig:
    require(args, "num_layers", "hidden_size", "num_attention_heads")
    if not settings["vocab_size"]:
        raise InputError(
            "the vocabulary is unknown: give a tokenizer's files (--vocab-file and --merge-file, or "
            "--tokenizer-model), --tokenizer-type ByteTokenizer, or --vocab-size"
        )
    if start and start.checkpoint.config:
        settings = settings | from_checkpoint.inherited_settings(args, start.checkpoint.config, start.resumes)
    config = ModelConfig(**settings)
    if args.padded_vocab_in_softmax:
        rows = config.vocab_size_with_padding(args.tensor_model_parallel_size)
        return replace(config, padded_vocab_size=rows, padded_vocab_in_softmax=True)
    return config


def _check_seq_length(args: Namespace, config: ModelConfig) -> None:
    if args.seq_length <= (longest := config.max_position_embeddings or args.seq_length):
        return
    if args.use_checkpoint_args and "max_position_embeddings" not in args.given:
        is_learned = config.position_embedding_type == "learned_absolute"
        hint = "" if is_learned else "; --max-position-embeddings raises that"
        raise InputError(f"--seq-length {args.seq_length} is more than the checkpoint's {longest} positions{hint}")
    raise InputError(f"--seq-length {args.seq_length} is more than --max-position-embeddings {longest}")


def resolve(args: Namespace, start: StartCheckpoint | None, family_settings: dict[str, Any]) -> None:
    _check_combinations(args)
    _check_token_limits(args)
    args.params_dtype = dtypes.float16 if args.fp16 else dtypes.bfloat16 if args.bf16 else dtypes.float32
    _choose_tokenizer(args, start)
    settings = _settings_from_flags(args) | family_settings
    try:
        if start and args.use_checkpoint_args:
            config = from_checkpoint.config_from_checkpoint(args, start, settings, _RUN_SETTINGS)
        else:
            config = _build_config(args, start, settings)
    except InputError as error:
        names = "|".join(field.name for field in fields(ModelConfig) if "_" in field.name and field.name in args)
        raise InputError(re.sub(rf"(?<!\S)({names})(?!\S)", lambda name: flag_name(name[0]), str(error))) from None
    _check_seq_length(args, config)
    vars(args).update(
        {name: getattr(config, name) for name in (*_COPIED_SETTINGS, "hidden_dropout", "attention_dropout")}
    )
    args.hybrid_layer_pattern, args.num_experts = config.hybrid_layer_pattern, config.num_experts
    args.model_config, args.encoder_seq_length = config, args.seq_length
    args.ffn_hidden_size, args.kv_channels = config.intermediate_size, config.head_size
    args.padded_vocab_size = config.vocab_size_with_padding(args.tensor_model_parallel_size)
