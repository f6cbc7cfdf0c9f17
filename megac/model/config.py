"""A model's settings. Checkpoints store them, so a field keeps its name, meaning and default."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from megac import _C
from megac.core.dtypes import FLOATS, float32
from megac.errors import InputError
from megac.model.layer_spec import MAX_LAYERS, layer_kinds, specs_in

ACTIVATIONS = {activation.name.lower(): activation for activation in _C.Activation}
GATES = {None: _C.Gate.UNGATED, "first": _C.Gate.GATE_FIRST, "second": _C.Gate.GATE_SECOND}

_CHOICES: dict[str, tuple[object, ...]] = {
    "normalization": ("LayerNorm", "RMSNorm"),
    "activation": tuple(ACTIVATIONS),
    "gate": tuple(GATES),
    "position_embedding_type": ("learned_absolute", "rope", "none"),
    "position_axes": (1, 2),
    "recompute_granularity": (None, "selective", "full"),
    "recompute_method": (None, "uniform", "block"),
}
_POSITIVE = (
    *("num_layers", "hidden_size", "num_attention_heads", "vocab_size", "ffn_hidden_size", "kv_channels"),
    *("num_query_groups", "max_position_embeddings", "make_vocab_size_divisible_by", "norm_epsilon", "rotary_base"),
    *("rotary_percent", "rotary_seq_len_interpolation_factor", "rope_scaling_factor", "recompute_num_layers"),
    *("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads", "mamba_expand"),
    *("mamba_norm_groups", "mamba_norm_epsilon", "mamba_step_max"),
)
_LARGEST_SIZE, _LARGEST_FLOAT = 2**31 - 1, 1e38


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
    qk_layernorm: bool = False

    normalization: str = "LayerNorm"
    norm_epsilon: float = 1e-5
    apply_layernorm_1p: bool = False
    activation: str = "gelu_tanh"
    gate: str | None = None  # the half of linear_fc1 that is activated: "first" for SwiGLU, "second" for GLM's GLUs
    add_bias_linear: bool = True
    add_qkv_bias: bool = False
    untie_embeddings_and_output_weights: bool = False
    apply_residual_connection_post_layernorm: bool = False
    deepnorm_alpha: float | None = None  # DeepNorm: the residual is the norm's output, times this
    deepnorm_beta: float | None = None  # DeepNorm: the init gain of the value, output and MLP projections

    position_embedding_type: str = "learned_absolute"
    max_position_embeddings: int | None = None
    position_axes: int = 1  # 2 for GLM's pairs of positions
    rotary_percent: float = 1.0
    rotary_base: float = 10000
    rotary_interleaved: bool = False
    rotary_seq_len_interpolation_factor: float | None = None
    rope_scaling_factor: float | None = None  # Llama 3's scaling, with the three below
    rope_original_length: int = 8192
    rope_low_frequency_factor: float = 1.0
    rope_high_frequency_factor: float = 4.0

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

    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    init_method_std: float = 0.02
    embedding_init_method_std: float | None = None
    shrink_embedding_gradient_alpha: float = 1.0
    shrink_embedding_gradient_steps: tuple[int, int] | None = None
    shrink_logit_embedding_gradient: bool = False

    # These say how the model runs. Of them, only the dtype changes the result.
    params_dtype: Any = float32
    recompute_granularity: str | None = None
    recompute_method: str | None = None
    recompute_num_layers: int | None = None
    distribute_saved_activations: bool = False
    sequence_parallel: bool = False
    decoder_first_pipeline_num_layers: int | None = None
    decoder_last_pipeline_num_layers: int | None = None

    def __post_init__(self) -> None:
        self.params_dtype = np.dtype(self.params_dtype)
        self._check_fields()
        self._check_combinations()
        if self.num_layers > MAX_LAYERS:
            raise InputError(f"num_layers is {self.num_layers}, and the limit is {MAX_LAYERS}")
        if self.hybrid_layer_pattern is not None:
            layer_kinds(self.hybrid_layer_pattern, self.num_layers)
        for spec in specs_in(self.hybrid_layer_pattern):
            spec.check_config(self)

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
        for name in ("hidden_dropout", "attention_dropout"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise InputError(f"{name} is {value}, expected a probability below 1")

    def _check_combinations(self) -> None:
        heads = self.num_attention_heads
        if self.kv_channels is None and self.hidden_size % heads:
            raise InputError(f"hidden_size {self.hidden_size} does not divide into {heads} attention heads")
        if heads % self.query_groups:
            raise InputError(f"{heads} attention heads do not divide into {self.query_groups} query groups")
        if self.position_embedding_type == "learned_absolute" and self.max_position_embeddings is None:
            raise InputError("learned positions need max_position_embeddings")
        if self.position_embedding_type == "rope" and (self.rotary_percent > 1 or self.rotary_pairs < 1):
            raise InputError(f"rotary_percent {self.rotary_percent} does not fit a head of size {self.head_size}")
        if self.position_embedding_type == "rope" and self.position_axes == 2 and self.head_size % 4:
            raise InputError(f"2-D rotary positions need a head size that divides by 4, not {self.head_size}")
        if self.window_size is not None and self.window_size < 0:
            raise InputError(f"window_size is {self.window_size}, expected 0 or more")
        if self.padded_vocab_size is not None and self.padded_vocab_size < self.vocab_size:
            raise InputError(f"padded_vocab_size {self.padded_vocab_size} is below the vocabulary's {self.vocab_size}")
        if self.padded_vocab_in_softmax and self.padded_vocab_size is None:
            raise InputError("padded_vocab_in_softmax needs padded_vocab_size")
        if self.recompute_granularity == "full" and not (self.recompute_method and self.recompute_num_layers):
            raise InputError("full recompute needs recompute_method and recompute_num_layers")

    @property
    def head_size(self) -> int:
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
        return int(self.head_size * self.rotary_percent) // (2 * self.position_axes)

    @property
    def softmax_vocab_size(self) -> int:
        """The rows of the embedding that take part in the softmax, and that checkpoints hold."""
        return self.padded_vocab_size if self.padded_vocab_in_softmax and self.padded_vocab_size else self.vocab_size

    def vocab_size_with_padding(self, tensor_parallel_size: int) -> int:
        multiple = self.make_vocab_size_divisible_by * tensor_parallel_size
        return self.padded_vocab_size or -(-self.vocab_size // multiple) * multiple
