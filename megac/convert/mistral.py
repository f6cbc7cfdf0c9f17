"""Hugging Face's Mistral, Mixtral and Qwen3-MoE: Llamas with one sliding window for all layers, and softmax routers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from megac.convert import llama
from megac.convert.architecture import Architecture, ConfigReader, WeightMapping
from megac.convert.experts import expert_mappings, read_count
from megac.model import ModelConfig


def read_window(settings: ConfigReader, default: int | None, length: int) -> int | None:
    size, length = settings.get_or_null("sliding_window", int, default), llama.read_length(settings, length)
    kind = "full_attention" if size is None else "sliding_attention"
    settings.with_values(sliding_window=None).expect_attention(length, kind)
    return None if size is None else size - 1


def write_window(config: ModelConfig) -> dict[str, Any]:
    return {"sliding_window": None if config.window_size is None else config.window_size + 1}


def _read_mistral(settings: ConfigReader) -> ModelConfig:
    return llama.read_decoder(settings, 131072, 8, None, window_size=read_window(settings, 4096, 131072))


def _write_mistral(config: ModelConfig) -> dict[str, Any]:
    return llama.write_decoder(config) | write_window(config)


def _read_mixtral(settings: ConfigReader) -> ModelConfig:
    return llama.read_decoder(
        settings,
        131072,
        8,
        None,
        epsilon=1e-5,
        base=1e6,
        window_size=read_window(settings, None, 131072),
        num_experts=read_count(settings, "num_local_experts", "num_experts", 8),
        moe_router_topk=settings.get("num_experts_per_tok", int, 2),
        moe_input_jitter_eps=settings.get("router_jitter_noise", float, 0) or None,
    )


def _write_mixtral(config: ModelConfig) -> dict[str, Any]:
    return _write_mistral(config) | {
        "num_local_experts": config.num_experts or 8,
        "num_experts_per_tok": config.moe_router_topk,
        "intermediate_size": config.expert_size,
        "router_jitter_noise": float(config.moe_input_jitter_eps or 0),
    }


def _mixtral_layer(layer: str, hf_layer: str) -> Iterator[WeightMapping]:
    return expert_mappings(f"{layer}.mlp", f"{hf_layer}.block_sparse_moe", ("w1", "w3", "w2"))


def _read_qwen3_moe(settings: ConfigReader) -> ModelConfig:
    settings.expect("attention_bias", False)
    if not settings.get("use_sliding_window", bool, False):
        settings = settings.with_values(sliding_window=None)
    if (step := settings.get("decoder_sparse_step", int, 1)) < 1:
        settings.refuse(f"decoder_sparse_step is {step}, expected a positive number")
    dense = set(settings.get("mlp_only_layers", list[int], []))
    freq = tuple(int((n + 1) % step == 0 and n not in dense) for n in range(settings.layer_count()))
    experts = {
        "num_experts": read_count(settings, "num_experts", "num_local_experts", 128),
        "moe_layer_freq": 1 if all(freq) else freq,
        "moe_router_topk": settings.get("num_experts_per_tok", int, 8),
        "moe_ffn_hidden_size": settings.get("moe_intermediate_size", int, 768),
        "moe_router_pre_softmax": not settings.get("norm_topk_prob", bool, False),
    }
    window = read_window(settings, 4096, 32768)
    return llama.read_decoder(
        settings, 32768, 4, None, qk_layernorm=True, window_size=window, **(experts if any(freq) else {})
    )


def _write_qwen3_moe(config: ModelConfig) -> dict[str, Any]:
    return _write_mistral(config) | {
        "use_sliding_window": config.window_size is not None,
        "num_experts": config.num_experts or 0,
        "num_experts_per_tok": config.moe_router_topk,
        "moe_intermediate_size": config.expert_size,
        "norm_topk_prob": config.normalizes_topk,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [number for number in range(config.num_layers) if not config.has_experts(number)],
    }


def _qwen3_moe_layer(layer: str, hf_layer: str) -> Iterator[WeightMapping]:
    return expert_mappings(f"{layer}.mlp", f"{hf_layer}.mlp")


ARCHITECTURES = (
    Architecture("mistral", "MistralForCausalLM", _read_mistral, _write_mistral, llama.mappings, llama.rename),
    Architecture(
        "mixtral",
        "MixtralForCausalLM",
        _read_mixtral,
        _write_mixtral,
        partial(llama.mappings, more=_mixtral_layer),
        lambda name: llama.rename(name.replace(".mlp.", ".block_sparse_moe.")),
        rename_if_stacked=lambda name: name.replace(".block_sparse_moe.", ".mlp."),
    ),
    Architecture(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        _read_qwen3_moe,
        _write_qwen3_moe,
        partial(llama.mappings, more=_qwen3_moe_layer),
        llama.rename,
    ),
)
