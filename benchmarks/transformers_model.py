"""transformers' own model as the peer, through the map of settings and names that `megac export` uses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, Mamba2ForCausalLM, NemotronHForCausalLM

from megac.convert.huggingface import architectures_for
from megac.model import ModelConfig

CLASSES = {"mamba2": Mamba2ForCausalLM, "nemotron_h": NemotronHForCausalLM}
CHUNK = 64  # the fastest of 32, 64, 128 and 256 on `hybrid-cpu`


class Model(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.architecture, self.config = architectures_for(config := ModelConfig(**settings))[0]
        changes = {"chunk_size": CHUNK, "time_step_min": 1e-3}  # transformers takes the logarithm of the latter
        record = self.architecture.write_config(config) | changes
        theirs = AutoConfig.for_model(self.architecture.model_type, **record)
        self.inner, self.dtype = CLASSES[theirs.model_type](theirs), getattr(torch, config.params_dtype.name)

    def forward(self, tokens: Tensor, labels: Tensor, mask: None) -> Tensor:
        logits = self.inner(tokens, use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    def compile_parts(self) -> None:
        for layer in self.inner.base_model.layers:
            layer.compile(dynamic=False)

    def load_megac_weights(self, weights: Mapping[str, Any]) -> None:
        mappings = {each.name: each for each in self.architecture.mappings(self.config)}
        base = self.inner.base_model_prefix
        self.inner.load_state_dict(
            {
                name.replace("backbone", base): torch.from_numpy(part)
                for ours, value in weights.items()
                for name, part in zip(mappings[ours].hf_names, mappings[ours].to_hf(value), strict=True)
            }
        )
