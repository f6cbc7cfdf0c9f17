"""The settings in which some published architectures differ from GPT and Llama. The caps are low enough to matter."""

LLAMA = {"normalization": "RMSNorm", "activation": "silu", "gate": "first", "position_embedding_type": "rope"}
LLAMA |= {"add_bias_linear": False, "num_query_groups": 2, "num_layers": 2}
GEMMA2 = LLAMA | {"activation": "gelu_tanh", "apply_layernorm_1p": True, "sandwich_norm": True, "softmax_scale": 0.5}
GEMMA2 |= {"embedding_scale": 32**0.5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GEMMA2 |= {"window_size": 2, "window_attn_skip_freq": 2}
OLMO2 = LLAMA | {"reordered_norm": True, "qk_layernorm": True, "qk_layernorm_across_heads": True}
NEOX = {"position_embedding_type": "rope", "rotary_percent": 0.7, "parallel_residual": True, "num_layers": 2}
NEOX |= {"normalization": "LayerNorm", "activation": "gelu", "gate": None, "add_bias_linear": True}
NEOX |= {"num_query_groups": None}
SMOLLM3 = LLAMA | {"no_rope_freq": 2}
PHI3 = LLAMA | {"kv_channels": 8, "rotary_percent": 0.5, "longrope_factors": (1.5, 4), "longrope_attention_factor": 1.2}
GATED = LLAMA | {"attention_output_gate": True, "qk_layernorm": True, "add_qkv_bias": True}
VARIANTS = {"gemma2": GEMMA2, "olmo2": OLMO2, "gpt_neox": NEOX, "smollm3": SMOLLM3, "phi3": PHI3, "gated": GATED}

_LLAMA_FLAGS = "--position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear"
GEMMA2_FLAGS = f"""{_LLAMA_FLAGS} --sandwich-norm --apply-layernorm-1p --embedding-scale 4 --softmax-scale 0.5
    --attn-logit-softcapping 2 --final-logit-softcapping 3 --window-size 3,0 --window-attn-skip-freq 2"""
OLMO2_FLAGS = f"{_LLAMA_FLAGS} --reordered-norm --qk-layernorm --qk-layernorm-across-heads"
NEOX_FLAGS = "--position-embedding-type rope --rotary-percent 0.5 --parallel-residual"
GATED_FLAGS = f"{_LLAMA_FLAGS} --attention-output-gate --qk-layernorm --add-qkv-bias --no-rope-freq [1,0]"
