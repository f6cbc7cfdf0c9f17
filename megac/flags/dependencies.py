"""Flags that have an effect only in some jobs.

Where one has none, the job is refused if it would train something other than the flag says. Otherwise the log names it.
"""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from megac.errors import InputError
from megac.model.layer_spec import GPT_LAYER, LAYER_SPECS, settings_in, uses_rope

_ROTARY = """rotary_percent rotary_base rotary_interleaved rotary_seq_len_interpolation_factor use_rope_scaling
    rope_scaling_factor"""
_SPANS = """length_per_sample aggregate_gpt_sample gpt_prob sent_prob mask_prob average_block_length min_gmask_ratio
    single_span_prob short_seq_prob sentence_end_ids"""
_MULTITASK = """multitask_ratio greedily_aggregate_multitask unified_multitask_encoding adaptive_multitask_encoding
    adaptive_multitask_encoding_length multitask_data_transform_steps"""
_GLM = f"{_SPANS} {_MULTITASK} aggregated_samples_per_sequence glm_special_ids data_shuffle_seed"
_TENSORBOARD = """tensorboard_log_interval log_timers_to_tensorboard log_memory_to_tensorboard
    log_validation_ppl_to_tensorboard log_world_size_to_tensorboard log_loss_scale_to_tensorboard
    log_learning_rate_to_tensorboard"""
_RESUMING = "no_load_optim no_load_rng override_opt_param_scheduler use_checkpoint_opt_param_scheduler"
_SCALING = "initial_loss_scale min_loss_scale loss_scale_window hysteresis"
_STAGES = """num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank pp_partition_method
    use_tp_pp_dp_mapping decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers"""


class Condition(NamedTuple):
    attributes: str
    holds: object
    needs: str


def _of_the_tokenizer(args: Namespace) -> Iterator[Condition]:
    kind, config = args.tokenizer_type, args.model_config
    if args.tokenizer:
        kind = type(getattr(args.tokenizer, "base", args.tokenizer)).__name__
    yield Condition(
        "vocab_file merge_file",
        args.tokenizer and kind == "GPT2BPETokenizer",
        f"--tokenizer-type GPT2BPETokenizer, not {kind}",
    )
    has_no_model = kind in ("ByteTokenizer", "NullTokenizer", "GPT2BPETokenizer")
    yield Condition("tokenizer_model", not has_no_model, f"a --tokenizer-type that reads it, not {kind}")
    yield Condition("null_tokenizer_eod_id", kind == args.tokenizer_type == "NullTokenizer", "NullTokenizer")
    yield Condition("tokenizer_hf_no_include_special_tokens", kind == "HuggingFaceTokenizer", "HuggingFaceTokenizer")
    least = getattr(args.tokenizer, "base", args.tokenizer or config).vocab_size
    fits = least <= (args.vocab_size or least) <= args.padded_vocab_size
    yield Condition("vocab_size", fits, f"to agree with the vocabulary's {least} ids; --padded-vocab-size adds rows")


def _of_layer_kinds(pattern: str | None, are_gpt_flags: bool) -> Iterator[Condition]:
    """Each flag of a kind of layer needs such a layer. Hybrids' scripts often carry GPT's flags along unused."""
    readers: dict[str, list[str]] = {}
    for symbol, spec in LAYER_SPECS.items():
        for attribute in (*spec.settings, *spec.flags):
            readers.setdefault(attribute, []).append(symbol)
    for attribute, symbols in readers.items():
        if any(symbol in GPT_LAYER for symbol in symbols) == are_gpt_flags:
            layers = " or ".join(LAYER_SPECS[symbol].name for symbol in symbols) + " layers"
            is_used = any(symbol in (pattern or GPT_LAYER) for symbol in symbols)
            yield Condition(attribute, is_used, layers if are_gpt_flags else f"a model with {layers}")


def _required(args: Namespace) -> Iterator[Condition]:
    config, given = args.model_config, args.given
    is_rotary = config.position_embedding_type == "rope"
    yield Condition(_ROTARY, is_rotary, "--position-embedding-type rope")
    yield Condition("rope_scaling_factor", config.rope_scaling_factor, "--use-rope-scaling")
    yield Condition("num_query_groups", config.query_groups == args.num_query_groups, "--group-query-attention")
    is_gelu = not (args.swiglu or args.squared_relu or args.glu_activation)
    yield Condition("openai_gelu", is_gelu, "GELU, without --swiglu, --squared-relu or --glu-activation")
    yield from _of_layer_kinds(config.hybrid_layer_pattern, are_gpt_flags=False)
    yield Condition(_GLM, args.glm, "GLM's objective: megac pretrain glm")
    yield Condition("multitask_ratio", args.multitask_data_path or not args.multitask_ratio, "--multitask-data-path")
    yield Condition("sgd_momentum", args.optimizer == "sgd" or "optimizer" in given, "--optimizer sgd")
    is_wsd = args.lr_decay_style == "WSD"
    yield Condition("lr_wsd_decay_iters lr_wsd_decay_samples lr_wsd_decay_style", is_wsd, "--lr-decay-style WSD")
    is_an_end = args.weight_decay in (args.start_weight_decay, args.end_weight_decay)
    yield Condition("weight_decay", is_an_end, "--weight-decay-incr-style constant")
    shrinks = args.shrink_embedding_gradient_alpha != 1
    yield Condition(
        "shrink_embedding_gradient_steps shrink_logit_embedding_gradient", shrinks, "--shrink-embedding-gradient-alpha"
    )
    is_ours = args.dataloader_type != "external"
    yield Condition("skip_train_iteration_range", is_ours, "--dataloader-type single or cyclic")
    yield Condition("exit_on_missing_checkpoint", args.load or args.pretrained_checkpoint, "--load")
    yield from _of_the_tokenizer(args)


def _harmless(args: Namespace) -> Iterator[Condition]:
    config, given = args.model_config, args.given
    pattern, loads = config.hybrid_layer_pattern, args.load or args.pretrained_checkpoint
    yield from _of_layer_kinds(pattern, are_gpt_flags=True)
    is_used = uses_rope(pattern) or config.position_embedding_type != "rope"
    yield Condition("position_embedding_type use_rotary_position_embeddings", is_used, "attention layers")
    yield Condition("add_qkv_bias", not config.add_bias_linear, "--disable-bias-linear")
    yield Condition("apply_residual_connection_post_layernorm", not args.deepnorm, "pre-norm layers")
    has_gelu = "activation" in settings_in(pattern) and config.activation == "gelu" and not config.gate
    yield Condition("bias_gelu_fusion", has_gelu, "GELU")
    is_null = args.tokenizer is None or args.tokenizer_type == "NullTokenizer"
    yield Condition("vocab_size", is_null, "NullTokenizer")
    yield Condition("make_vocab_size_divisible_by", not config.padded_vocab_size, "padding of megac's choice")
    yield Condition("recompute_method recompute_num_layers", config.recompute_granularity, "--recompute-granularity")
    is_old_spelling = args.checkpoint_activations or args.activations_checkpoint_method
    is_read = (is_old_spelling or args.deepspeed_activation_checkpointing) and "recompute_num_layers" not in given
    yield Condition("activations_checkpoint_num_layers", is_read, "--checkpoint-activations")

    yield Condition(_SPANS, args.data_path, "--data-path")
    yield Condition(_MULTITASK, args.multitask_data_path, "--multitask-data-path")
    yield Condition("sentence_end_ids", args.sent_prob, "--sent-prob")
    yield Condition("aggregate_gpt_sample min_gmask_ratio", args.gpt_prob, "--gpt-prob")
    yield Condition("aggregate_gpt_sample", args.aggregated_samples_per_sequence > 1, "several slots")
    is_adaptive = args.adaptive_multitask_encoding
    yield Condition("adaptive_multitask_encoding_length", is_adaptive, "--adaptive-multitask-encoding")
    yield Condition("data_sharding", args.dataloader_type == "cyclic", "--dataloader-type cyclic")
    yield Condition("data_cache_path mid_level_dataset_surplus", not (args.glm or args.mock_data), "GPT's data files")

    yield Condition("adam_beta1 adam_beta2 adam_eps", args.optimizer == "adam", "--optimizer adam")
    yield Condition("sgd_momentum", args.optimizer == "sgd", "--optimizer sgd")
    yield Condition(f"loss_scale {_SCALING}", args.fp16, "--fp16")
    yield Condition(_SCALING, not args.loss_scale, "a loss scale that adapts")
    yield Condition("min_lr", args.lr_decay_style != "constant", "a rate that decays")
    has_length = args.lr_decay_style != "constant" or args.lr_warmup_fraction
    yield Condition("lr_decay_iters lr_decay_samples", has_length, "a rate that decays")
    warms_up = args.lr_warmup_iters or args.lr_warmup_samples or args.lr_warmup_fraction
    yield Condition("lr_warmup_init", warms_up, "a warm-up")

    yield Condition("sequence_parallel", args.sequence_parallel, "tensor parallelism")
    splits = "tensor parallelism and full recomputation, or with --sequence-parallel"
    yield Condition("distribute_saved_activations partition_activations", args.distribute_saved_activations, splits)
    yield Condition(_STAGES, args.pipeline_model_parallel_size > 1, "a pipeline")
    on_data_ranks = "zero_stage use_distributed_optimizer check_weight_hash_across_dp_replicas_interval data_sharding"
    yield Condition(on_data_ranks, args.data_parallel_size > 1, "several data ranks")

    yield Condition(_TENSORBOARD, args.tensorboard_dir, "--tensorboard-dir")
    yield Condition("timing_log_option", args.timing_log_level, "--timing-log-level")
    yield Condition("profile_step_start profile_step_end profile_ranks profile_dir", args.profile, "--profile")
    yield Condition("eval_interval", args.eval_iters, "--eval-iters")
    yield Condition("save_interval save_retain_interval async_save no_save_optim no_save_rng", args.save, "--save")
    yield Condition("log_progress", args.save and not args.skip_train, "--save and training")
    yield Condition("overwrite", args.save or args.metrics_file, "--save or --metrics-file")
    yield Condition("save", not args.skip_train, "training")
    yield Condition(f"{_RESUMING} replace_tokenizer", loads, "--load")


def check(args: Namespace, spellings: Mapping[str, str]) -> None:
    """`spellings` has each of megac's flags as it was typed, by its attribute."""

    def unmet(conditions: Iterator[Condition]) -> dict[str, str]:
        found: dict[str, str] = {}
        for attributes, holds, needs in conditions:
            for attribute in () if holds else attributes.split():
                if attribute in spellings:
                    found.setdefault(spellings[attribute], needs)
        return found

    if faults := unmet(_required(args)):
        raise InputError("; ".join(f"{name} needs {needs}" for name, needs in faults.items()))
    args.ignored_flags += [f"{name} (without {needs})" for name, needs in unmet(_harmless(args)).items()]
