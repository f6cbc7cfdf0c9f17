"""The peer's model, as a careful PyTorch user would write it. Parameters have megac's names."""

from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import torch_fp8
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention
from torch_experts import Experts
from torch_mamba import mixer_of

DEFAULTS = {
    "params_dtype": "float32",
    "activation": "gelu_tanh",
    "gate": None,
    "deepnorm_alpha": None,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "add_bias_linear": True,
    "hybrid_layer_pattern": None,
    "fp8": None,
    "num_experts": None,
    "untie_embeddings_and_output_weights": False,
}
ACTIVATIONS = {"gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu}


def norm_of(config: Any) -> nn.Module:
    return (nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm)(config.hidden_size, eps=1e-5)


def linear_of(config: Any, inputs: int, outputs: int) -> nn.Module:
    bias = config.add_bias_linear
    return torch_fp8.Linear(inputs, outputs, bias, config.fp8) if config.fp8 else nn.Linear(inputs, outputs, bias)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


class Attention(nn.Module):
    names = "input_layernorm", "self_attention"

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.heads = [config.num_attention_heads, config.num_query_groups, config.num_query_groups]
        self.linear_qkv = linear_of(config, config.hidden_size, sum(self.heads) * config.head_size)
        self.linear_proj = linear_of(config, config.hidden_size, config.hidden_size)
        self.dropout = config.attention_dropout
        if self.linear_proj.weight.is_cuda:  # newer PyTorch refuses cuDNN any rate but a multiple of 1/16
            self.dropout = round(16 * self.dropout) / 16

    def forward(self, x: Tensor, rope: Any, mask: Any) -> Tensor:
        q, k, v = self.linear_qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, dim=2)
        if rope is not None:
            q, k = rotate(q, *rope), rotate(k, *rope)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if mask is None or isinstance(mask, Tensor):
            grouped = self.heads[0] != self.heads[1]
            out = F.scaled_dot_product_attention(
                q, k, v, mask, self.dropout, is_causal=mask is None, enable_gqa=grouped
            )
        else:
            out = flex_attention(q, k, v, block_mask=mask)
        return self.linear_proj(out.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    names = "pre_mlp_layernorm", "mlp"

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.ffn_hidden_size
        self.gate, self.activate = config.gate, ACTIVATIONS[config.activation]
        self.linear_fc1 = linear_of(config, hidden, width * (2 if config.gate else 1))
        self.linear_fc2 = linear_of(config, width, hidden)

    def forward(self, x: Tensor, rope: Any, mask: Any) -> Tensor:
        if not self.gate:
            return self.linear_fc2(self.activate(self.linear_fc1(x)))
        halves = self.linear_fc1(x).chunk(2, dim=-1)
        gate, up = halves if self.gate == "first" else halves[::-1]
        return self.linear_fc2(self.activate(gate) * up)


class Mamba(nn.Module):
    names = "norm", "mixer"

    def __init__(self, config: Any) -> None:
        super().__init__()
        sizes = {"d_state": config.mamba_state_dim, "headdim": config.mamba_head_dim}
        self.inner = mixer_of(config.hidden_size, **sizes, ngroups=config.mamba_num_groups)

    def forward(self, x: Tensor, rope: Any, mask: Any) -> Tensor:
        return self.inner(x)


class Block(nn.Module):
    """Two residual branches, which are compiled together: pre-norm, or DeepNorm's post-norm."""

    def __init__(self, config: Any, kinds: list[Any]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(kind(config) for kind in kinds)
        self.norms = nn.ModuleList(norm_of(config) for _ in kinds)
        self.alpha, self.dropout = config.deepnorm_alpha, config.hidden_dropout

    def forward(self, x: Tensor, rope: Any, mask: Any) -> Tensor:
        for branch, norm in zip(self.branches, self.norms, strict=True):
            normed = norm(x).to(x.dtype)
            x = (normed * self.alpha if self.alpha else x) + F.dropout(branch(normed, rope, mask), self.dropout)
        return x


class Model(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        heads, hidden, length = (
            settings[key] for key in ("num_attention_heads", "hidden_size", "max_position_embeddings")
        )
        self.config = config = SimpleNamespace(
            **DEFAULTS | {"num_query_groups": heads} | settings, head_size=hidden // heads
        )
        self.dtype = getattr(torch, config.params_dtype)
        self.embedding = nn.Embedding(config.vocab_size, hidden)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.head = nn.Linear(hidden, config.vocab_size, False) if config.untie_embeddings_and_output_weights else None
        learned = config.position_embedding_type == "learned_absolute"
        self.positions = nn.Parameter(0.02 * torch.randn(length, hidden)) if learned else None
        pattern = config.hybrid_layer_pattern or "*-" * config.num_layers
        mlp = partial(Experts, activate=ACTIVATIONS[config.activation]) if config.num_experts else MLP
        kinds = [{"M": Mamba, "*": Attention, "-": mlp}[symbol] for symbol in pattern]
        self.blocks = nn.ModuleList(Block(config, kinds[i : i + 2]) for i in range(0, len(kinds), 2))
        self.norm, self.rope = norm_of(config), None
        if config.position_embedding_type == "rope":
            frequencies = 1e4 ** -(torch.arange(0, config.head_size, 2) / config.head_size)
            angles = torch.outer(torch.arange(length), frequencies)[:, None]
            self.rope = angles.cos(), angles.sin()

    def embed(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        return F.dropout(x if self.positions is None else x + self.positions, self.config.hidden_dropout).to(self.dtype)

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(self.norm(x), (self.embedding if self.head is None else self.head).weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    def hidden(self, tokens: Tensor, mask: Any) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.rope, mask)
        return x

    def forward(self, tokens: Tensor, labels: Tensor, mask: Any) -> Tensor:
        return self.loss(self.hidden(tokens, mask), labels)

    def compile_parts(self, **options: Any) -> None:
        for block in self.blocks:
            block.compile(dynamic=False, **options)
        self.embed, self.loss = torch.compile(self.embed, **options), torch.compile(self.loss, **options)

    def by_megac_name(self) -> dict[str, Tensor]:
        found = {"embedding.word_embeddings.weight": self.embedding.weight}
        if self.head is not None:
            found["output_layer.weight"] = self.head.weight
        if self.positions is not None:
            found["embedding.position_embeddings.weight"] = self.positions
        pairs = (pair for block in self.blocks for pair in zip(block.norms, block.branches, strict=True))
        for number, (norm, branch) in enumerate(pairs):
            layer = f"decoder.layers.{number if self.config.hybrid_layer_pattern else number // 2}"
            for name, module in zip(branch.names, (norm, getattr(branch, "inner", branch)), strict=True):
                found |= module.named_parameters(f"{layer}.{name}")
        return found | dict(self.norm.named_parameters("decoder.final_layernorm"))

    @torch.no_grad()
    def load_megac_weights(self, weights: Mapping[str, Any]) -> None:
        own = self.by_megac_name()
        if odd := own.keys() ^ weights.keys():
            raise ValueError(f"only one side has {sorted(odd)}")
        for name, parameter in own.items():
            value = torch.from_numpy(weights[name])
            if "linear_qkv" in name:  # megac keeps each group's queries, key and value together
                heads = value.unflatten(0, (self.config.num_query_groups, -1, self.config.head_size))
                value = torch.cat([part.flatten(0, 2) for part in (heads[:, :-2], heads[:, -2:-1], heads[:, -1:])])
            parameter.copy_(value.reshape(parameter.shape))
