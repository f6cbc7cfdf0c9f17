"""Small random transformers models, the peers that megac is compared with."""

import numpy as np
import torch
import transformers

import megac

VOCAB_SIZE = 61
_LLAMA = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "rms_norm_eps": 1e-3}
_GPT2 = {"vocab_size": VOCAB_SIZE, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}
_SCALING = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
_SCALING |= {"low_freq_factor": 1.5, "high_freq_factor": 3.0}
_MAMBA2 = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 8}
_MAMBA2 |= {"state_size": 16, "n_groups": 2, "chunk_size": 16}
_NEMOTRON = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "hybrid_override_pattern": "M*-M", "intermediate_size": 40}
_NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 8, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
_NEMOTRON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
_OTHER_YARN = _YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "mscale": 0.6}
_SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "n_group": 2, "topk_group": 1}
_SIGMOID |= {"routed_scaling_factor": 1.5}
_DEEPSEEK = _LLAMA | _SIGMOID | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "num_mtp_layers": 0}
_DEEPSEEK |= {"q_lora_rank": 10, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10}
_GLM4_MOE = _LLAMA | _SIGMOID | {"head_dim": 16, "num_mtp_layers": 0}
_QWEN3_MOE = _LLAMA | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "head_dim": 16}
_NEMOTRON_MOE = _NEMOTRON | _SIGMOID | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 20}
_GEMMA2 = _LLAMA | {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 5, "attn_logit_softcapping": 3.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 3.5, 9.0]}
_LONGROPE |= {"partial_rotary_factor": 0.75}
_NEOX = {key: value for key, value in _LLAMA.items() if key not in ("num_key_value_heads", "rms_norm_eps")}
_SMOLLM3 = _LLAMA | {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 5}
CASES = {
    "gpt2": ("gpt2", _GPT2),
    "gpt2 erf untied": ("gpt2", _GPT2 | {"activation_function": "gelu", "n_inner": 48, "tie_word_embeddings": False}),
    "llama": ("llama", _LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}),
    "llama 3": ("llama", _LLAMA | {"rope_parameters": _SCALING, "head_dim": 16, "tie_word_embeddings": True}),
    "llama biases": ("llama", _LLAMA | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen2 window": ("qwen2", _LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 16, "tie_word_embeddings": True}),
    "mamba2": ("mamba2", _MAMBA2),
    "mamba2 tied": ("mamba2", _MAMBA2 | {"tie_word_embeddings": True, "layer_norm_epsilon": 1e-3, "n_groups": 1}),
    "mamba2 conv width 3": ("mamba2", _MAMBA2 | {"conv_kernel": 3, "expand": 3, "num_heads": 12, "n_groups": 4}),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "qwen2 yarn": ("qwen2", _LLAMA | {"rope_parameters": _OTHER_YARN}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 5, "head_dim": 16}),
    "glm4": ("glm4", _LLAMA | {"head_dim": 16, "rope_parameters": _YARN | {"attention_factor": 1.3}}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE | {"norm_topk_prob": True, "rope_parameters": _YARN}),
    "qwen3_moe step": (
        "qwen3_moe",
        _QWEN3_MOE | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 5},
    ),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | {"rope_parameters": _OTHER_YARN | {"mscale_all_dim": 0.9}}),
    "deepseek_v3 halves": (
        "deepseek_v3",
        _DEEPSEEK
        | {"q_lora_rank": None, "attention_bias": True, "rope_interleave": False, "norm_topk_prob": False}
        | {"n_shared_experts": 0, "rope_parameters": _YARN | {"mscale_all_dim": 0.9}},
    ),
    "glm4_moe": ("glm4_moe", _GLM4_MOE | {"attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2}),
    "nemotron_h experts": ("nemotron_h", _NEMOTRON_MOE),
    "nemotron_h latent": ("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 16, "hybrid_override_pattern": "*E"}),
    "qwen3 some windows": ("qwen3", _LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "gemma2": ("gemma2", _GEMMA2 | {"final_logit_softcapping": 4.0}),
    "gemma2 other layers": (
        "gemma2",
        _GEMMA2
        | {"final_logit_softcapping": None, "layer_types": ["full_attention", "sliding_attention"]}
        | {"hidden_activation": "gelu", "tie_word_embeddings": False},
    ),
    "phi3": ("phi3", _LLAMA | {"sliding_window": 5}),
    "phi3 longrope": ("phi3", _LLAMA | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 64}),
    "olmo2": ("olmo2", _LLAMA),
    "gpt_neox": ("gpt_neox", _NEOX | {"layer_norm_eps": 1e-3}),
    "gpt_neox serial": (
        "gpt_neox",
        _NEOX
        | {"use_parallel_residual": False, "hidden_act": "gelu_fast", "tie_word_embeddings": True}
        | {"rotary_pct": 0.75, "rotary_emb_base": 300},
    ),
    "smollm3": ("smollm3", _LLAMA | {"num_hidden_layers": 4}),
    "smollm3 windows": ("smollm3", _SMOLLM3 | {"no_rope_layers": [0, 1, 0], "rope_parameters": _YARN}),
}
TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(2, 37))


def _with_soft_capping(peer):
    """transformers' default attention, SDPA, leaves Gemma 2's cap out."""
    if peer.config.model_type == "gemma2":
        peer.set_attn_implementation("eager")
    return peer


def random_peer(case, **changes):
    """No weight keeps its initial value: gains of 1 and biases of 0 would hide a wrong name."""
    model_type, settings = CASES[case]
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **settings | changes, **no_special_tokens)
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(config)
    _with_soft_capping(peer)
    biases = [buffer for name, buffer in peer.named_buffers() if name.endswith("e_score_correction_bias")]
    for parameter in [*peer.parameters(), *biases]:
        parameter.data += 0.2 * torch.randn_like(parameter)
    return peer.eval()


def open_peer(folder):
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values()), report
    return _with_soft_capping(peer)


def assert_agree(model, peer, tokens=TOKENS, count=12):
    """Compares the logits and the greedy continuation, and returns the continuation."""
    with torch.no_grad():
        expected = peer(torch.tensor(tokens), use_cache=False).logits.numpy()
    np.testing.assert_allclose(model(tokens).numpy(), expected, rtol=0, atol=1e-4)
    prompt = torch.tensor(tokens[:1, :8])
    theirs = peer.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)[0]
    assert megac.generate(model, [prompt[0].tolist(), tokens[1]], count)[0] == theirs.tolist()
    return theirs.tolist()
