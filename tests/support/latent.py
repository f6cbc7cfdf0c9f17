"""Latent attention, YaRN and sandwich norms in float64 NumPy, and small models that have them."""

import numpy as np
from support import definitions
from support.models import tiny_gpt
from support.reference_model import ReferenceModel

MLA = {"multi_latent_attention": True, "kv_lora_rank": 10, "qk_head_dim": 6, "qk_pos_emb_head_dim": 8, "v_head_dim": 5}
LLAMA = {"normalization": "RMSNorm", "activation": "silu", "gate": "first", "position_embedding_type": "rope"}
LLAMA |= {"add_bias_linear": False, "untie_embeddings_and_output_weights": True}
YARN = {"rope_type": "yarn", "rotary_scaling_factor": 40.0, "mscale": 1.3, "mscale_all_dim": 0.7}
YARN |= {"yarn_original_max_position_embeddings": 64, "yarn_beta_fast": 4.0, "rotary_base": 100}
DEEPSEEK = MLA | LLAMA | YARN | {"q_lora_rank": 12, "qk_layernorm": True}
SMALL = {"num_layers": 1, "hidden_size": 24, "ffn_hidden_size": 16, "make_vocab_size_divisible_by": 8}
SMALL |= {"hidden_dropout": 0, "attention_dropout": 0}


def random_model(rng, **settings):
    model = tiny_gpt(**SMALL | settings)
    for name, parameter in model.named_parameters():
        parameter.assign(rng.normal(name.endswith("norm.weight"), 0.3, parameter.whole_shape))
    return model


class LatentReference(ReferenceModel):
    def magnitude(self, mscale):
        factor = self.config.rotary_scaling_factor
        return 1 + 0.1 * mscale * np.log(factor) if factor > 1 else 1

    def rotated(self, x, positions, interleaved):
        """x is [samples, columns, heads, channels], and positions [samples, columns] or [samples, 2, columns]."""
        config = self.config
        if positions.ndim == 3:
            halves = zip(np.split(x, 2, -1), positions.swapaxes(0, 1), strict=True)
            return np.concatenate([self.rotated(half, each, interleaved) for half, each in halves], -1)
        width = int(x.shape[-1] * config.rotary_percent) // 2 * 2
        pair = np.arange(width // 2)
        frequencies, factor = config.rotary_base ** (-2 * pair / width), 1
        if config.rope_type == "yarn" or (config.multi_latent_attention and config.rope_type is None):
            betas = np.array([config.yarn_beta_fast, config.yarn_beta_slow])
            turns = config.yarn_original_max_position_embeddings / (2 * np.pi * betas)
            fast, slow = width * np.log(turns) / (2 * np.log(config.rotary_base))
            lo, hi = max(np.floor(fast), 0), min(np.ceil(slow), width - 1)
            ramp = np.clip((pair - lo) / (hi - lo), 0, 1)
            frequencies = frequencies * (1 - ramp + ramp / config.rotary_scaling_factor)
            factor = config.yarn_attention_factor or self.magnitude(config.mscale) / self.magnitude(
                config.mscale_all_dim
            )
        turned = definitions.rotate(x[..., :width], positions[..., None, None] * frequencies, interleaved)
        return np.concatenate([factor * turned, x[..., width:]], -1)

    def latent_norm(self, name, x):
        config = self.config
        if not config.qk_layernorm:
            return x
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        eps = config.mla_norm_epsilon or config.norm_epsilon
        return definitions.norm(x, weight, bias, config.normalization == "RMSNorm", eps)

    def latent_heads(self, name, x, positions):
        config, heads = self.config, (*x.shape[:2], self.config.num_attention_heads, -1)
        if config.q_lora_rank:
            latent = self.latent_norm(f"{name}.q_layernorm", self.linear(f"{name}.linear_q_down_proj", x))
            q = self.linear(f"{name}.linear_q_up_proj", latent)
        else:
            q = self.linear(f"{name}.linear_q_proj", x)
        latent, k_rope = np.split(self.linear(f"{name}.linear_kv_down_proj", x), [config.kv_lora_rank], -1)
        kv = self.linear(f"{name}.linear_kv_up_proj", self.latent_norm(f"{name}.kv_layernorm", latent))
        (q_nope, q_rope), (k_nope, v) = (np.split(y.reshape(heads), [config.qk_head_dim], -1) for y in (q, kv))
        q_rope, k_rope = (
            self.rotated(y, positions, config.mla_rotary_interleaved) for y in (q_rope, k_rope[:, :, None])
        )
        q = np.concatenate([q_nope, q_rope], -1) * self.magnitude(config.mscale_all_dim) ** 2
        return q, np.concatenate([k_nope, np.broadcast_to(k_rope, q_rope.shape)], -1), v

    def ordinary_heads(self, name, x, positions):
        qkv = self.linear(f"{name}.linear_qkv", x).reshape(*x.shape[:2], self.config.num_attention_heads, 3, -1)
        q, k = (self.rotated(qkv[..., i, :], positions, self.config.rotary_interleaved) for i in range(2))
        return q, k, qkv[..., 2, :]

    def attention(self, name, x, positions, seen, rotates):
        heads = self.latent_heads if self.config.multi_latent_attention else self.ordinary_heads
        q, k, v = heads(name, x, positions)
        scores = np.einsum("bihc,bjhc->bhij", q, k) / np.sqrt(q.shape[-1])
        probabilities = np.exp(definitions.log_softmax(np.where(seen[:, None], scores, -np.inf)))
        context = np.einsum("bhij,bjhc->bihc", probabilities, v)
        return self.linear(f"{name}.linear_proj", context.reshape(*x.shape[:2], -1))
