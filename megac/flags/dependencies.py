"""Flags that depend on other flags, as --rotary-base depends on RoPE.

If a dependency is not met and the job would train something other than the flag says, the job is refused. If the result
is the same, the flag is added to `args.ignored_flags`, which the log prints.
"""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from megac.errors import InputError
from megac.model import ModelConfig, mla
from megac.model.layer_spec import EXPERTS, GPT_LAYER, LAYER_SPECS, MLP, mtp_symbols, settings_in, uses_rope
from megac.optim.precision import DTYPE_CHOICES

_ROPE = """rotary_percent rotary_base rotary_interleaved rotary_seq_len_interpolation_factor use_rope_scaling
    rope_scaling_factor rope_type"""
_YARN = """mscale yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow
    yarn_correction_range_round_to_int"""
_SPANS = """length_per_sample aggregate_gpt_sample gpt_prob sent_prob mask_prob average_block_length min_gmask_ratio
    single_span_prob short_seq_prob sentence_end_ids"""
_MULTITASK = """multitask_ratio greedily_aggregate_multitask unified_multitask_encoding adaptive_multitask_encoding
    adaptive_multitask_encoding_length multitask_data_transform_steps"""
_GLM = f"{_SPANS} {_MULTITASK} aggregated_samples_per_sequence glm_special_ids data_shuffle_seed"
_TENSORBOARD = """tensorboard_log_interval log_timers_to_tensorboard log_memory_to_tensorboard
    log_validation_ppl_to_tensorboard log_world_size_to_tensorboard log_loss_scale_to_tensorboard
    log_learning_rate_to_tensorboard"""
_WSD = "lr_wsd_decay_iters lr_wsd_decay_samples lr_wsd_decay_style"
_RESUMING = "no_load_optim no_load_rng override_opt_param_scheduler use_checkpoint_opt_param_scheduler"
_LOSS_SCALING = "initial_loss_scale min_loss_scale loss_scale_window hysteresis"
_DELAYED = "fp8_margin fp8_amax_history_len fp8_amax_compute_algo"
_BF16_LAYERS = "num_layers_at_start_in_bf16 num_layers_at_end_in_bf16"
_PIPELINE = """num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank pp_partition_method
    use_tp_pp_dp_mapping decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers standalone_embedding_stage
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split pipeline_model_parallel_layout
    microbatch_group_size_per_vp_stage"""


class Dependency(NamedTuple):
    attributes: str  # of the flags, separated by spaces
    is_met: object
    needs: str  # completes the sentence "--flag needs ..."


def _tokenizer_dependencies(args: Namespace) -> Iterator[Dependency]:
    kind, config = args.tokenizer_type, args.model_config
    if args.tokenizer:
        kind = type(getattr(args.tokenizer, "base", args.tokenizer)).__name__
    yield Dependency(
        "vocab_file merge_file",
        args.tokenizer and kind == "GPT2BPETokenizer",
        f"--tokenizer-type GPT2BPETokenizer, not {kind}",
    )
    has_no_model = kind in ("ByteTokenizer", "NullTokenizer", "GPT2BPETokenizer")
    yield Dependency("tokenizer_model", not has_no_model, f"a --tokenizer-type that reads it, not {kind}")
    yield Dependency("null_tokenizer_eod_id", kind == args.tokenizer_type == "NullTokenizer", "NullTokenizer")
    yield Dependency("null_tokenizer_pad_id", kind == args.tokenizer_type == "NullTokenizer", "NullTokenizer")
    yield Dependency("special_tokens", args.tokenizer_model, "--tokenizer-model")
    yield Dependency("tokenizer_hf_no_include_special_tokens", kind == "HuggingFaceTokenizer", "HuggingFaceTokenizer")
    smallest = getattr(args.tokenizer, "base", args.tokenizer or config).vocab_size
    fits = smallest <= (args.vocab_size or smallest) <= args.padded_vocab_size
    yield Dependency(
        "vocab_size", fits, f"to agree with the vocabulary's {smallest} ids; --padded-vocab-size adds rows"
    )


def _layer_dependencies(pattern: str, are_gpt_flags: bool) -> Iterator[Dependency]:
    """Each flag of a kind of layer needs such a layer. Hybrids' scripts often carry GPT's flags along unused."""
    readers: dict[str, list[str]] = {}
    for symbol, spec in LAYER_SPECS.items():
        for attribute in (*spec.settings, *spec.flags):
            readers.setdefault(attribute, []).append(symbol)
    for attribute, symbols in readers.items():
        if any(symbol in GPT_LAYER + EXPERTS for symbol in symbols) == are_gpt_flags:
            layers = " or ".join(LAYER_SPECS[symbol].name for symbol in symbols) + " layers"
            is_used = any(symbol in pattern for symbol in symbols)
            yield Dependency(attribute, is_used, layers if are_gpt_flags else f"a model with {layers}")


def _expert_dependencies(config: ModelConfig) -> Iterator[Dependency]:
    has_losses, has_groups = bool(config.balance_losses), config.router_groups[0] > 1
    is_read = MLP in config.layer_symbols or not config.moe_ffn_hidden_size
    yield Dependency("ffn_hidden_size", is_read, "dense MLP layers")
    yield Dependency("moe_router_pre_softmax", config.moe_router_score_function == "softmax", "softmax scores")
    is_none = config.moe_router_load_balancing_type == ("none",) or config.uses_sinkhorn
    yield Dependency("moe_router_load_balancing_type", has_losses or is_none, "--moe-aux-loss-coeff")
    yield Dependency("moe_aux_loss_coeff", has_losses or not any(config.moe_aux_loss_coeff), "a balance loss")
    groups = "moe_router_num_groups moe_router_group_topk moe_router_group_score_topk"
    yield Dependency(groups, has_groups, "groups of experts that a token leaves out")
    yield Dependency("moe_router_bias_update_rate", config.moe_router_enable_expert_bias, "the expert bias")
    yield Dependency("moe_token_drop_policy", config.moe_expert_capacity_factor, "--moe-expert-capacity-factor")


def _refused_if_unmet(args: Namespace) -> Iterator[Dependency]:
    config, given = args.model_config, args.given
    yield Dependency(_ROPE, config.has_rope, "--position-embedding-type rope")
    yield Dependency("rope_scaling_factor", config.rope_scaling_factor, "--use-rope-scaling")
    yield Dependency("num_query_groups", config.query_groups == args.num_query_groups, "--group-query-attention")
    is_gelu = not (args.swiglu or args.squared_relu or args.glu_activation)
    yield Dependency("openai_gelu", is_gelu, "GELU, without --swiglu, --squared-relu or --glu-activation")
    yield from _layer_dependencies(config.layer_symbols, are_gpt_flags=False)
    keeps_scores = config.moe_router_score_function == args.moe_router_score_function or not config.uses_sinkhorn
    yield Dependency(
        "moe_router_score_function", keeps_scores, "another router than Sinkhorn's, whose top-k decides it"
    )
    yield Dependency(_GLM, args.glm, "GLM's objective: megac pretrain glm")
    yield Dependency("multitask_ratio", args.multitask_data_path or not args.multitask_ratio, "--multitask-data-path")
    yield Dependency("sgd_momentum", args.optimizer == "sgd" or "optimizer" in given, "--optimizer sgd")
    yield Dependency(_WSD, args.lr_decay_style == "WSD" or "lr_decay_style" in given, "--lr-decay-style WSD")
    is_start_or_end = args.weight_decay in (args.start_weight_decay, args.end_weight_decay)
    yield Dependency("weight_decay", is_start_or_end, "--weight-decay-incr-style constant")
    shrinks = args.shrink_embedding_gradient_alpha != 1
    yield Dependency(
        "shrink_embedding_gradient_steps shrink_logit_embedding_gradient", shrinks, "--shrink-embedding-gradient-alpha"
    )
    is_builtin_loader = args.dataloader_type != "external"
    yield Dependency(
        "skip_train_iteration_range full_validation", is_builtin_loader, "--dataloader-type single or cyclic"
    )
    yield Dependency("full_validation", not args.mock_data, "data files, since --mock-data has no end")
    yield Dependency("exit_on_missing_checkpoint", args.load or args.pretrained_checkpoint, "--load")
    yield from _tokenizer_dependencies(args)


def _ignored_if_unmet(args: Namespace) -> Iterator[Dependency]:
    config, given = args.model_config, args.given
    pattern, loads = config.layer_symbols, args.load or args.pretrained_checkpoint
    yield from _layer_dependencies(pattern, are_gpt_flags=True)
    yield from _expert_dependencies(config)
    is_used = uses_rope(pattern) or config.position_embedding_type != "rope"
    yield Dependency("position_embedding_type use_rotary_position_embeddings", is_used, "attention layers")
    is_latent, scales = config.multi_latent_attention, config.rotary_scaling_factor != 1
    yield Dependency(" ".join(mla.SETTINGS), is_latent, "--multi-latent-attention")
    yield Dependency("no_rope_freq", config.has_rope, "--position-embedding-type rope")
    yield Dependency("window_attn_skip_freq", config.window_size is not None, "--window-size")
    yield Dependency("kv_channels", not is_latent, "ordinary attention")
    yield Dependency("mla_norm_epsilon", config.qk_layernorm, "--qk-layernorm")
    yield Dependency(f"{_YARN} yarn_attention_factor", config.has_yarn, "YaRN")
    is_read = config.has_yarn or (is_latent and config.mscale_all_dim)
    yield Dependency("rotary_scaling_factor mscale_all_dim", is_read, "YaRN")
    changes_rope = scales or (config.has_yarn and config.yarn_attention_factor)
    yield Dependency(f"{_YARN} mscale_all_dim rope_type", changes_rope, "--rotary-scaling-factor")
    yield Dependency("mscale", not config.yarn_attention_factor, "the default of --yarn-attention-factor")
    mtp = "mtp_loss_scaling_factor mtp_use_repeated_layer mtp_detach_heads"
    yield Dependency(mtp, mtp_symbols(config), "multi-token prediction")
    yield Dependency("add_qkv_bias", not config.add_bias_linear, "--disable-bias-linear")
    yield Dependency("apply_residual_connection_post_layernorm", not args.deepnorm, "pre-norm layers")
    has_gelu = "activation" in settings_in(pattern) and config.activation == "gelu" and not config.gate
    yield Dependency("bias_gelu_fusion", has_gelu, "GELU")
    is_null = args.tokenizer is None or args.tokenizer_type == "NullTokenizer"
    is_tiktoken = args.tokenizer_type == "TikTokenizer"
    yield Dependency("vocab_size", is_null or is_tiktoken, "NullTokenizer")
    yield Dependency("tiktoken_pattern tiktoken_num_special_tokens", is_tiktoken, "TikTokenizer")
    yield Dependency("trust_remote_code", False, "a tokenizer that has code")
    yield Dependency("make_vocab_size_divisible_by", not config.padded_vocab_size, "automatic vocabulary padding")
    yield Dependency("recompute_method recompute_num_layers", config.recompute_granularity, "--recompute-granularity")
    uses_old_flags = args.checkpoint_activations or args.activations_checkpoint_method
    is_read = (uses_old_flags or args.deepspeed_activation_checkpointing) and "recompute_num_layers" not in given
    yield Dependency("activations_checkpoint_num_layers", is_read, "--checkpoint-activations")

    yield Dependency(_SPANS, args.data_path, "--data-path")
    yield Dependency(_MULTITASK, args.multitask_data_path, "--multitask-data-path")
    yield Dependency("sentence_end_ids", args.sent_prob, "--sent-prob")
    yield Dependency("aggregate_gpt_sample min_gmask_ratio", args.gpt_prob, "--gpt-prob")
    yield Dependency(
        "aggregate_gpt_sample", args.aggregated_samples_per_sequence > 1, "--aggregated-samples-per-sequence above 1"
    )
    is_adaptive = args.adaptive_multitask_encoding
    yield Dependency("adaptive_multitask_encoding_length", is_adaptive, "--adaptive-multitask-encoding")
    yield Dependency(" ".join(name for name in vars(args) if name.startswith("fim_")), args.fim_data, "--fim-data")
    yield Dependency("fim_fragment_rate", args.fim_split_sample, "--fim-split-sample")
    yield Dependency("data_sharding", args.dataloader_type == "cyclic", "--dataloader-type cyclic")
    yield Dependency("data_cache_path mid_level_dataset_surplus", not (args.glm or args.mock_data), "GPT's data files")

    scalar_optimizer = args.muon_scalar_optimizer if args.optimizer == "muon" else args.optimizer
    yield Dependency("adam_beta1 adam_beta2 adam_eps exp_avg_sq_dtype", scalar_optimizer == "adam", "--optimizer adam")
    yield Dependency("lion_beta1 lion_beta2", scalar_optimizer == "lion", "--optimizer lion")
    muon_flags = (name for name in vars(args) if name.startswith("muon_") and name != "muon_use_syrk")
    yield Dependency(" ".join(muon_flags), args.optimizer == "muon", "--optimizer muon")
    is_sharded = max(args.tensor_model_parallel_size, args.expert_tensor_parallel_size) > 1
    yield Dependency("muon_tp_mode", is_sharded, "tensor parallelism")
    yield Dependency("decoupled_min_lr", args.decoupled_lr is not None, "--decoupled-lr")
    yield Dependency("sgd_momentum", args.optimizer == "sgd", "--optimizer sgd")
    lowers = any(getattr(args, f"{name}_dtype") != "fp32" for name in DTYPE_CHOICES)
    yield Dependency("use_precision_aware_optimizer", args.bf16 or lowers, "--bf16 or a lower dtype to store")
    yield Dependency(f"loss_scale {_LOSS_SCALING}", args.fp16, "--fp16")
    yield Dependency(_LOSS_SCALING, not args.loss_scale, "dynamic loss scaling")
    yield Dependency("min_lr decoupled_min_lr", args.lr_decay_style != "constant", "a decaying learning rate")
    has_length = args.lr_decay_style != "constant" or args.lr_warmup_fraction
    yield Dependency("lr_decay_iters lr_decay_samples", has_length, "a decaying learning rate")
    yield Dependency(_WSD, args.lr_decay_style == "WSD", "--lr-decay-style WSD")
    warms_up = args.lr_warmup_iters or args.lr_warmup_samples or args.lr_warmup_fraction
    yield Dependency("lr_warmup_init", warms_up, "a warmup")

    yield Dependency("apply_wd_to_qk_layernorm test_mode", config.qk_layernorm, "--qk-layernorm")
    yield Dependency("test_mode", args.world_size > args.pipeline_model_parallel_size, "several ranks in a stage")
    yield Dependency("data_parallel_sharding_strategy", args.use_megatron_fsdp, "--use-megatron-fsdp")
    yield Dependency("torch_fsdp2_reshard_after_forward", args.use_torch_fsdp2, "--use-torch-fsdp2")
    yield Dependency("sequence_parallel", args.sequence_parallel, "tensor parallelism")
    distributes = "tensor parallelism and full recomputation, or with --sequence-parallel"
    yield Dependency(
        "distribute_saved_activations partition_activations", args.distribute_saved_activations, distributes
    )
    yield Dependency(_PIPELINE, args.pipeline_model_parallel_size > 1, "pipeline parallelism")
    yield Dependency("expert_tensor_parallel_size", args.model_config.num_experts, "expert layers")
    yield Dependency("moe_token_dispatcher_type", args.expert_model_parallel_size > 1, "expert parallelism")
    yield Dependency("data_sharding", args.data_parallel_size > 1, "data parallelism")
    sparse = args.expert_tensor_parallel_size * args.expert_model_parallel_size * args.pipeline_model_parallel_size
    on_replicas = """zero_stage use_distributed_optimizer use_megatron_fsdp use_torch_fsdp2
        check_weight_hash_across_dp_replicas_interval"""
    has_replicas = args.data_parallel_size * args.context_parallel_size > 1
    yield Dependency(on_replicas, has_replicas or args.world_size > sparse, "data parallelism")

    yield Dependency(f"fp8_recipe fp8_wgrad first_last_layers_bf16 {_DELAYED} {_BF16_LAYERS}", args.fp8, "--fp8-format")
    yield Dependency(_DELAYED, args.fp8_recipe == "delayed", "--fp8-recipe delayed")
    yield Dependency("fp8_amax_history_len", args.fp8_amax_compute_algo == "max", "--fp8-amax-compute-algo max")
    yield Dependency(_BF16_LAYERS, args.first_last_layers_bf16, "--first-last-layers-bf16")
    yield Dependency("fp8_param_gather", has_replicas, "data parallelism")

    yield Dependency(_TENSORBOARD, args.tensorboard_dir or args.wandb_project, "--tensorboard-dir")
    yield Dependency("wandb_exp_name wandb_entity wandb_save_dir", args.wandb_project, "--wandb-project")
    yield Dependency("timing_log_option", args.timing_log_level, "--timing-log-level")
    yield Dependency("profile_step_start profile_step_end profile_ranks profile_dir", args.profile, "--profile")
    yield Dependency("eval_interval", args.eval_iters or args.full_validation, "--eval-iters")
    yield Dependency("save_interval save_retain_interval async_save no_save_optim no_save_rng", args.save, "--save")
    yield Dependency("eval_global_batch_size eval_micro_batch_size", args.eval_iters, "--eval-iters")
    yield Dependency("start_eval_at_iter", args.eval_interval, "--eval-interval")
    yield Dependency("exit_signal", args.exit_signal_handler, "--exit-signal-handler")
    yield Dependency("verify_integrity", args.save or loads, "--save or --load")
    yield Dependency("log_progress", args.save and not args.skip_train, "--save and training")
    yield Dependency("overwrite", args.save or args.metrics_file, "--save or --metrics-file")
    yield Dependency("save", not args.skip_train, "training")
    yield Dependency(f"{_RESUMING} replace_tokenizer", loads, "--load")


def check(args: Namespace, given: Mapping[str, str]) -> None:
    """`given` maps the attribute of each built-in flag on the command line to its name as it was typed."""

    def unmet(dependencies: Iterator[Dependency]) -> dict[str, str]:
        found: dict[str, str] = {}
        for attributes, is_met, needs in dependencies:
            for attribute in () if is_met else attributes.split():
                if attribute in given:
                    found.setdefault(given[attribute], needs)
        return found

    if errors := unmet(_refused_if_unmet(args)):
        raise InputError("; ".join(f"{name} needs {needs}" for name, needs in errors.items()))
    args.ignored_flags += [f"{name} (without {needs})" for name, needs in unmet(_ignored_if_unmet(args)).items()]
