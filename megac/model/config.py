"""A model's settings. Checkpoints store them, so a field keeps its name, meaning and default."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from megac import _C
from megac.core.dtypes import FLOATS, float32
from megac.errors import InputError
from megac.model.layer_spec import ATTENTION, EXPERTS, MAX_LAYERS, MLP, check_mtp, layer_kinds, specs_in
from megac.model.lora_targets import check_lora_settings, split_targets
from megac.nn.fp8 import AMAX_ALGORITHMS, FORMATS, RECIPES, check_fp8_settings

ACTIVATIONS = {activation.name.lower(): activation for activation in _C.Activation}
GATES = {None: _C.Gate.UNGATED, "first": _C.Gate.GATE_FIRST, "second": _C.Gate.GATE_SECOND}
SCORE_FUNCTIONS = {function.name.lower(): function for function in _C.ScoreFunction}
BALANCE_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")
DROP_POLICIES = ("probs", "position")
TOKEN_DISPATCHERS = ("allgather", "alltoall", "flex")

_CHOICES: dict[str, tuple[object, ...]] = {
    "normalization": ("LayerNorm", "RMSNorm"),
    "activation": tuple(ACTIVATIONS),
    "gate": tuple(GATES),
    "position_embedding_type": ("learned_absolute", "rope", "none"),
    "position_axes": (1, 2),
    "rope_type": (None, "rope", "yarn"),
    "moe_router_score_function": tuple(SCORE_FUNCTIONS),
    "moe_token_drop_policy": DROP_POLICIES,
    "moe_token_dispatcher_type": TOKEN_DISPATCHERS,
    "recompute_granularity": (None, "selective", "full"),
    "recompute_method": (None, "uniform", "block"),
    "fp8": (None, *FORMATS),
    "fp8_recipe": RECIPES,
    "fp8_amax_compute_algo": AMAX_ALGORITHMS,
}
YARN_SETTINGS = (
    *("rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim", "yarn_original_max_position_embeddings"),
    *("yarn_beta_fast", "yarn_beta_slow", "yarn_correction_range_round_to_int", "yarn_attention_factor"),
)
MTP_SETTINGS = "mtp_num_layers", "mtp_loss_scaling_factor", "mtp_use_repeated_layer", "mtp_detach_heads"
_SCALES = "softmax_scale", "attn_logit_softcapping", "final_logit_softcapping", "embedding_scale"
_POSITIVE = (
    *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "mla_norm_epsilon"),
    *("rotary_scaling_factor", "yarn_original_max_position_embeddings", "yarn_beta_fast", "yarn_beta_slow"),
    *("yarn_attention_factor", "longrope_attention_factor", *_SCALES),
    *("num_layers", "hidden_size", "num_attention_heads", "vocab_size", "ffn_hidden_size", "kv_channels"),
    *("num_query_groups", "max_position_embeddings", "make_vocab_size_divisible_by", "norm_epsilon", "rotary_base"),
    *("rotary_percent", "rotary_seq_len_interpolation_factor", "rope_scaling_factor", "recompute_num_layers"),
    *("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads", "mamba_expand"),
    *("mamba_norm_groups", "mamba_norm_epsilon", "mamba_step_max"),
    *(
        "num_experts",
        "moe_router_topk",
        "moe_ffn_hidden_size",
        "moe_shared_expert_intermediate_size",
        "moe_latent_size",
    ),
    *("moe_router_topk_scaling_factor", "moe_router_num_groups", "moe_router_group_topk"),
    *("moe_router_group_score_topk", "moe_expert_capacity_factor"),
)
_LARGEST_SIZE, _LARGEST_FLOAT = 2**31 - 1, 1e38


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


@dataclass(kw_only=True)
class ModelConfig:
    """Fields are named after Megatron's flags, and None stands for the flag's default."""

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    vocab_size: int  # the tokenizer's, without padding
    ffn_hidden_size: int | None = None  # of each half, in a GLU
    kv_channels: int | None = None
    num_query_groups: int | None = None
    window_size: int | None = None  # query i sees keys i - window_size to i
    window_attn_skip_freq: int | tuple[int, ...] | None = None  # every Nth layer has no window, or those with a 0
    qk_layernorm: bool = False  # with multi_latent_attention, the norms of the two latents
    qk_layernorm_across_heads: bool = False
    attention_output_gate: bool = False
    softmax_scale: float | None = None  # of the scores, in place of 1 / sqrt(head size)
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    embedding_scale: float | None = None

    multi_latent_attention: bool = False
    q_lora_rank: int | None = None
    kv_lora_rank: int = 32
    qk_head_dim: int = 128  # the channels that RoPE does not rotate
    qk_pos_emb_head_dim: int = 64  # and those that it does
    v_head_dim: int = 128
    mla_norm_epsilon: float | None = None  # of the latents' norms
    mla_bias: bool = False  # in both down projections and the output projection
    mla_rotary_interleaved: bool = True

    normalization: str = "LayerNorm"
    norm_epsilon: float = 1e-5
    apply_layernorm_1p: bool = False
    activation: str = "gelu_tanh"
    gate: str | None = None  # the half of linear_fc1 that is activated: "first" for SwiGLU, "second" for GLM's GLUs
    add_bias_linear: bool = True
    add_qkv_bias: bool = False
    untie_embeddings_and_output_weights: bool = False
    apply_residual_connection_post_layernorm: bool = False
    sandwich_norm: bool = False  # a second norm, on the output of attention and of the MLP
    reordered_norm: bool = False  # only that one, and none on their input
    parallel_residual: bool = False  # attention and the MLP both read the layer's input
    deepnorm_alpha: float | None = None  # DeepNorm: the residual is the norm's output, times this
    deepnorm_beta: float | None = None  # DeepNorm: the init gain of the value, output and MLP projections

    position_embedding_type: str = "learned_absolute"
    max_position_embeddings: int | None = None
    position_axes: int = 1  # 2 for GLM's pairs of positions
    rotary_percent: float = 1.0
    rotary_base: float = 10000
    rotary_interleaved: bool = False
    no_rope_freq: int | tuple[int, ...] | None = None  # every Nth layer has no RoPE, or those with a 1
    rotary_seq_len_interpolation_factor: float | None = None
    longrope_factors: tuple[float, ...] | None = None  # LongRoPE: each divides one pair's frequency
    longrope_attention_factor: float = 1.0  # and this multiplies cos and sin
    rope_scaling_factor: float | None = None  # Llama 3's scaling, with the three below
    rope_original_length: int = 8192
    rope_low_frequency_factor: float = 1.0
    rope_high_frequency_factor: float = 4.0
    rope_type: str | None = None  # "yarn" turns on the eight below. It is the default of multi_latent_attention
    rotary_scaling_factor: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    yarn_original_max_position_embeddings: int = 4096
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_correction_range_round_to_int: bool = True
    yarn_attention_factor: float | None = None  # multiplies cos and sin, in place of the ratio that the mscales give

    make_vocab_size_divisible_by: int = 128
    padded_vocab_size: int | None = None
    padded_vocab_in_softmax: bool = False  # needs padded_vocab_size, so that the model is the same on every layout

    hybrid_layer_pattern: str | None = None
    mamba_state_dim: int = 128
    mamba_head_dim: int = 64
    mamba_num_groups: int = 8
    mamba_num_heads: int | None = None
    mamba_expand: int = 2  # the mixer's width over hidden_size, unless mamba_num_heads is given
    mamba_conv_width: int = 4
    mamba_norm_groups: int | None = None  # of the gated norm
    mamba_norm_epsilon: float = 1e-5
    mamba_step_min: float = 0.0  # dt is clamped between these two
    mamba_step_max: float | None = None

    mtp_num_layers: int | None = None  # a hybrid's pattern has each depth's layers after a slash instead
    mtp_loss_scaling_factor: float = 0.1
    mtp_use_repeated_layer: bool = False
    mtp_detach_heads: bool = False

    num_experts: int | None = None
    moe_layer_freq: int | tuple[int, ...] = 1  # every Nth layer of a GPT has experts, or those with a 1
    moe_ffn_hidden_size: int | None = None
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    moe_latent_size: int | None = None
    moe_apply_probs_on_input: bool = False
    moe_router_topk: int = 2
    moe_router_score_function: str = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_norm_topk_prob: bool | None = None  # for scores other than softmax
    moe_router_topk_scaling_factor: float | None = None
    moe_router_num_groups: int | None = None
    moe_router_group_topk: int | None = None
    moe_router_group_score_topk: int | None = None  # a group's score is the sum of this many of its best
    moe_router_enable_expert_bias: bool = False
    moe_router_bias_update_rate: float = 1e-3
    moe_router_load_balancing_type: tuple[str, ...] = ("aux_loss",)  # one name is accepted too
    moe_aux_loss_coeff: tuple[float, ...] = (0.0,)  # and one number
    moe_z_loss_coeff: float | None = None
    moe_expert_capacity_factor: float | None = None
    moe_token_drop_policy: str = "probs"
    moe_input_jitter_eps: float | None = None
    moe_router_force_load_balancing: bool = False
    moe_router_force_biased: float | None = None
    moe_token_dispatcher_type: str = "allgather"

    lora_rank: int | None = None  # freezes the model, and adds adapters
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_targets: tuple[str, ...] | None = None  # one string is accepted too

    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    init_method_std: float = 0.02
    embedding_init_method_std: float | None = None
    shrink_embedding_gradient_alpha: float = 1.0
    shrink_embedding_gradient_steps: tuple[int, int] | None = None
    shrink_logit_embedding_gradient: bool = False

    # These say how the model runs. Of them, only the dtype and FP8 change the result.
    params_dtype: Any = float32
    fp8: str | None = None  # the format of the layers' GEMMs in training
    fp8_recipe: str = "delayed"
    fp8_margin: int = 0
    fp8_amax_history_len: int = 1
    fp8_amax_compute_algo: str = "most_recent"
    fp8_wgrad: bool = True
    fp8_param_gather: bool = False
    first_last_layers_bf16: bool = False
    num_layers_at_start_in_bf16: int = 1
    num_layers_at_end_in_bf16: int = 1
    recompute_granularity: str | None = None
    recompute_method: str | None = None
    recompute_num_layers: int | None = None
    distribute_saved_activations: bool = False
    sequence_parallel: bool = False
    decoder_first_pipeline_num_layers: int | None = None
    decoder_last_pipeline_num_layers: int | None = None
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    pipeline_model_parallel_layout: str | None = None

    def __post_init__(self) -> None:
        self.params_dtype = np.dtype(self.params_dtype)
        self.num_experts = self.num_experts or None
        self.moe_router_load_balancing_type = _as_tuple(self.moe_router_load_balancing_type)
        self.moe_aux_loss_coeff = _as_tuple(self.moe_aux_loss_coeff)
        if self.uses_sinkhorn:  # outside training it is this plain router
            self.moe_router_score_function = "sigmoid" if self.moe_router_topk == 1 else "softmax"
            self.moe_router_pre_softmax, self.moe_router_norm_topk_prob = self.moe_router_topk != 1, None
        if not isinstance(self.moe_layer_freq, int):
            self.moe_layer_freq = _as_tuple(self.moe_layer_freq)
        self.lora_targets = split_targets(self.lora_targets)
        for name in ("no_rope_freq", "window_attn_skip_freq", "longrope_factors"):
            if isinstance(value := getattr(self, name), list):
                setattr(self, name, tuple(value))
        self._check_fields()
        self._check_combinations()
        self._check_residuals()
        check_fp8_settings(self)
        if self.has_rope:
            self._check_rope()
        if self.num_layers > MAX_LAYERS:
            raise InputError(f"num_layers is {self.num_layers}, and the limit is {MAX_LAYERS}")
        if self.hybrid_layer_pattern is not None:
            layer_kinds(self.hybrid_layer_pattern, self.num_layers)
        check_mtp(self)
        if self.num_experts:
            self._check_expert_layers()
        for spec in specs_in(self.layer_symbols):
            spec.check_config(self)
        check_lora_settings(self)

    def __repr__(self) -> str:
        """Shows the settings that differ from the defaults."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        changed = {field.name for field in fields(self) if values[field.name] != field.default}
        values["params_dtype"] = self.params_dtype.name
        return f"ModelConfig({', '.join(f'{name}={value!r}' for name, value in values.items() if name in changed)})"

    def _check_fields(self) -> None:
        for name, choices in {**_CHOICES, "params_dtype": tuple(FLOATS.values())}.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} is {value}, expected one of {', '.join(map(str, choices))}")
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}, expected a positive number")
        for field in fields(self):
            most = _LARGEST_FLOAT if "float" in str(field.type) else _LARGEST_SIZE
            if isinstance(value := getattr(self, field.name), int | float) and not abs(value) <= most:
                raise InputError(f"{field.name} is {value!s:.40}, and the limit is {most}")
        for name in _SCALES:
            if not 1e-20 <= (value := getattr(self, name) or 1) <= 1e20:
                raise InputError(f"{name} is {value}, expected 1e-20 to 1e20")
        for name in ("hidden_dropout", "attention_dropout"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise InputError(f"{name} is {value}, expected a probability below 1")

    def _check_combinations(self) -> None:
        heads = self.num_attention_heads
        if self.kv_channels is None and not self.multi_latent_attention and self.hidden_size % heads:
            raise InputError(f"hidden_size {self.hidden_size} does not divide into {heads} attention heads")
        if heads % self.query_groups:
            raise InputError(f"{heads} attention heads do not divide into {self.query_groups} query groups")
        if self.position_embedding_type == "learned_absolute" and self.max_position_embeddings is None:
            raise InputError("learned positions need max_position_embeddings")
        if self.window_size is not None and self.window_size < 0:
            raise InputError(f"window_size is {self.window_size}, expected 0 or more")
        if self.padded_vocab_size is not None and self.padded_vocab_size < self.vocab_size:
            raise InputError(f"padded_vocab_size {self.padded_vocab_size} is below the vocabulary's {self.vocab_size}")
        if self.padded_vocab_in_softmax and self.padded_vocab_size is None:
            raise InputError("padded_vocab_in_softmax needs padded_vocab_size")
        if self.recompute_granularity == "full" and not (self.recompute_method and self.recompute_num_layers):
            raise InputError("full recompute needs recompute_method and recompute_num_layers")

    def _check_residuals(self) -> None:
        takes_normed = "deepnorm_alpha", "apply_residual_connection_post_layernorm"
        excluded: dict[str, tuple[str, ...]] = {"reordered_norm": ("sandwich_norm", *takes_normed)}
        excluded["parallel_residual"] = ("hybrid_layer_pattern", "reordered_norm", *takes_normed)
        for name, others in excluded.items():
            if getattr(self, name) and (other := next((each for each in others if getattr(self, each)), None)):
                raise InputError(f"{name} and {other} exclude each other")

    def _check_rope(self) -> None:
        if self.rotary_percent > 1 or self.rotary_pairs < 1:
            what = "qk_pos_emb_head_dim" if self.multi_latent_attention else "a head of size"
            raise InputError(f"rotary_percent {self.rotary_percent} does not fit {what} {self.rotary_size}")
        if self.position_axes == 2 and self.rotary_size % 4:
            what = "qk_pos_emb_head_dim" if self.multi_latent_attention else "head size"
            raise InputError(f"2-D rotary positions need a {what} that divides by 4, not {self.rotary_size}")
        factors = self.longrope_factors
        if factors is not None and (len(factors) != self.rotary_pairs or not all(0 < x < math.inf for x in factors)):
            raise InputError(f"longrope_factors is {factors!s:.60}, expected {self.rotary_pairs} positive numbers")
        if min(self.mscale, self.mscale_all_dim) < 0:
            raise InputError(f"mscale is {self.mscale} and mscale_all_dim is {self.mscale_all_dim}, expected 0 or more")
        if self.has_yarn and self.rotary_base <= 1:
            raise InputError(f"rotary_base is {self.rotary_base}, but YaRN needs more than 1")
        if self.has_yarn and self.yarn_beta_fast < self.yarn_beta_slow:
            raise InputError(f"yarn_beta_fast {self.yarn_beta_fast} is below yarn_beta_slow {self.yarn_beta_slow}")
        if self.has_yarn and self.rotary_scaling_factor != 1 and self.rope_scaling_factor:
            raise InputError("YaRN's rotary_scaling_factor and Llama 3's rope_scaling_factor exclude each other")

    def _check_expert_layers(self) -> None:
        freq, pattern = self.moe_layer_freq, self.hybrid_layer_pattern
        if pattern and EXPERTS not in pattern:
            raise InputError(f"num_experts is {self.num_experts}, but the layer pattern {pattern!r} has no E")
        if pattern and freq != 1:
            raise InputError("moe_layer_freq is not for hybrids, whose pattern has an E for each expert layer")
        if isinstance(freq, tuple) and len(freq) != self.num_layers:
            raise InputError(f"moe_layer_freq has {len(freq)} entries, but num_layers is {self.num_layers}")
        if not (freq > 0 if isinstance(freq, int) else {1} <= set(freq) <= {0, 1}):
            raise InputError(f"moe_layer_freq is {freq!s:.60}, expected a number above 0, or 0s and at least one 1")

    def has_experts(self, number: int) -> bool:
        """Says whether a GPT's layer has experts in place of its MLP. MTP's layers are of the last one's kind."""
        freq, number = self.moe_layer_freq, min(number, self.num_layers - 1)
        if not self.num_experts or self.hybrid_layer_pattern:
            return False
        return number % freq == 0 if isinstance(freq, int) else bool(freq[number])

    @property
    def layer_symbols(self) -> str:
        """A hybrid's pattern, or the symbols of the kinds of layer that a GPT has."""
        kinds = {EXPERTS if self.has_experts(number) else MLP for number in range(self.num_layers)}
        return self.hybrid_layer_pattern or ATTENTION + "".join(sorted(kinds))

    @property
    def expert_size(self) -> int:
        return self.moe_ffn_hidden_size or self.intermediate_size

    @property
    def normalizes_topk(self) -> bool:
        """Whether the chosen experts' scores are divided by their sum."""
        if self.moe_router_score_function == "softmax":
            return not self.moe_router_pre_softmax
        return self.moe_router_topk > 1 if self.moe_router_norm_topk_prob is None else self.moe_router_norm_topk_prob

    @property
    def router_groups(self) -> tuple[int, int, int]:
        """The number of groups of experts, how many a token keeps, and how many of its experts score a group."""
        groups, kept = self.moe_router_num_groups, self.moe_router_group_topk
        if not (groups and kept) or kept == groups:
            return 1, 1, 1
        return groups, kept, self.moe_router_group_score_topk or self.moe_router_topk // kept

    @property
    def uses_sinkhorn(self) -> bool:
        return "sinkhorn" in self.moe_router_load_balancing_type

    @property
    def balance_losses(self) -> dict[str, float]:
        """The coefficient of each balance loss that is computed."""
        pairs = zip(self.moe_router_load_balancing_type, self.moe_aux_loss_coeff, strict=True)
        return {kind: coefficient for kind, coefficient in pairs if coefficient and kind != "none"}

    @property
    def has_rope(self) -> bool:
        """As in Megatron, latent attention rotates whatever the type of position embedding is."""
        return self.position_embedding_type == "rope" or self.multi_latent_attention

    @property
    def has_yarn(self) -> bool:
        return self.has_rope and (self.rope_type == "yarn" if self.rope_type else self.multi_latent_attention)

    @property
    def shared_window(self) -> int:
        """The sliding window of a model's Batch, or -1. Where the layers differ, each applies its own to that."""
        return -1 if self.window_size is None or self.window_attn_skip_freq else self.window_size

    @property
    def rotates_neighbors(self) -> bool:
        return self.mla_rotary_interleaved if self.multi_latent_attention else self.rotary_interleaved

    @property
    def rotary_size(self) -> int:
        """The channels of a head that rotary_percent is a fraction of."""
        return self.qk_pos_emb_head_dim if self.multi_latent_attention else self.head_size

    @property
    def head_size(self) -> int:
        """The channels of a query or key head."""
        if self.multi_latent_attention:
            return self.qk_head_dim + self.qk_pos_emb_head_dim
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def query_groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def intermediate_size(self) -> int:
        """The MLP's inner size. SwiGLU's default is 8/3 of hidden_size, rounded down to a multiple of 64."""
        is_swiglu = self.gate == "first"
        return self.ffn_hidden_size or (max(self.hidden_size // 24, 1) * 64 if is_swiglu else 4 * self.hidden_size)

    @property
    def mamba_inner_size(self) -> int:
        return (self.mamba_num_heads or 0) * self.mamba_head_dim or self.mamba_expand * self.hidden_size

    @property
    def mamba_heads(self) -> int:
        return self.mamba_inner_size // self.mamba_head_dim

    @property
    def gated_norm_groups(self) -> int:
        return self.mamba_norm_groups or self.mamba_num_groups

    @property
    def rotary_pairs(self) -> int:
        """The pairs of a head's channels that RoPE rotates for each axis of positions."""
        return int(self.rotary_size * self.rotary_percent) // (2 * self.position_axes)

    @property
    def softmax_vocab_size(self) -> int:
        """The rows of the embedding that take part in the softmax, and that checkpoints hold."""
        return self.padded_vocab_size if self.padded_vocab_in_softmax and self.padded_vocab_size else self.vocab_size

    def vocab_size_with_padding(self, tensor_parallel_size: int) -> int:
        multiple = self.make_vocab_size_divisible_by * tensor_parallel_size
        return self.padded_vocab_size or -(-self.vocab_size // multiple) * multiple
