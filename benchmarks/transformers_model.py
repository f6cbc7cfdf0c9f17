"""transformers' own model as the peer, through the map of settings and names that `megac export` uses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, Mamba2ForCausalLM, MixtralForCausalLM, NemotronHForCausalLM

from megac.convert.huggingface import architectures_for
from megac.model import ModelConfig

CLASSES = {"mamba2": Mamba2ForCausalLM, "mixtral": MixtralForCausalLM, "nemotron_h": NemotronHForCausalLM}
CHUNK = 64  # the fastest of 32, 64, 128 and 256 on `hybrid-cpu`
EXPERTS = "grouped_mm"  # faster than "eager" on `moe-cpu`; "batched_mm" copies an expert's weights for each token
# Mixtral is Llama with experts, whose weights transformers stacks as megac does.
EXPERT_NAMES = {
    "router.weight": "gate.weight",
    "experts.linear_fc1.weight": "experts.gate_up_proj",
    "experts.linear_fc2.weight": "experts.down_proj",
}


class Model(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        config = ModelConfig(**settings)
        dense = replace(config, num_experts=None, moe_ffn_hidden_size=None)
        self.architecture, self.config = architectures_for(dense)[0]
        kind, record = self.architecture.model_type, self.architecture.write_config(dense)
        if config.num_experts:
            kind = "mixtral"
            record |= {"num_local_experts": config.num_experts, "num_experts_per_tok": config.moe_router_topk}
            record |= {"intermediate_size": config.expert_size, "experts_implementation": EXPERTS}
        else:  # transformers takes the logarithm of time_step_min
            record |= {"chunk_size": CHUNK, "time_step_min": 1e-3}
        self.inner = CLASSES[kind](AutoConfig.for_model(kind, **record))
        self.dtype = getattr(torch, config.params_dtype.name)

    def forward(self, tokens: Tensor, labels: Tensor, mask: None) -> Tensor:
        logits = self.inner(tokens, use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    def compile_parts(self) -> None:
        for layer in self.inner.base_model.layers:
            layer.compile(dynamic=False)

    def load_megac_weights(self, weights: Mapping[str, Any]) -> None:
        mappings = {each.name: each for each in self.architecture.mappings(self.config)}
        own = self.inner.state_dict()
        tied = {"lm_head.weight"} if self.inner.config.tie_word_embeddings else set()
        missing = own.keys() - tied
        for ours, value in weights.items():
            layer, _, rest = ours.partition(".mlp.")
            if rest in EXPERT_NAMES:
                parts = [(f"{layer.replace('decoder', 'model')}.mlp.{EXPERT_NAMES[rest]}", value)]
            else:
                parts = list(zip(mappings[ours].hf_names, mappings[ours].to_hf(value), strict=True))
            for name, part in parts:
                missing.remove(name := name.replace("backbone", self.inner.base_model_prefix))
                own[name].copy_(torch.from_numpy(part))
        if missing:
            raise ValueError(f"only transformers has {sorted(missing)}")
