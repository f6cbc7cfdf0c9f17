"""GPT and Llama in float64 NumPy, on the padded batch with a dense mask. It shares only the config with megac."""

import numpy as np
from support import definitions


def frequencies_of(config):
    channels = int(config.head_size * config.rotary_percent) // 2 * 2
    frequencies = config.rotary_base ** (-np.arange(0, channels, 2) / channels)
    if factor := config.rope_scaling_factor:
        wavelengths, length = 2 * np.pi / frequencies, config.rope_original_length
        low, high = config.rope_low_frequency_factor, config.rope_high_frequency_factor
        smooth = (length / wavelengths - low) / (high - low)
        between = (1 - smooth) * frequencies / factor + smooth * frequencies
        frequencies = np.select(
            [wavelengths > length / low, wavelengths < length / high], [frequencies / factor, frequencies], between
        )
    return frequencies / (config.rotary_seq_len_interpolation_factor or 1) / (config.longrope_factors or 1)


def capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def every(freq, layers, value):
    """A pattern of 0s and 1s as it is, or one in which each freq-th layer has `value`."""
    return (
        freq
        if isinstance(freq, tuple)
        else [value if freq and n % freq == 0 else 1 - value for n in range(1, layers + 1)]
    )


class ReferenceModel:
    def __init__(self, config, weights):
        self.config, self.weights = config, weights

    def linear(self, name, x):
        return definitions.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        if f"{name}.weight" not in self.weights:
            return x
        gain, bias = self.weights[f"{name}.weight"] + self.config.apply_layernorm_1p, self.weights.get(f"{name}.bias")
        return definitions.norm(x, gain, bias, self.config.normalization == "RMSNorm", self.config.norm_epsilon)

    def attention(self, name, x, positions, seen, rotates):
        config, (samples, columns, _) = self.config, x.shape
        qkv = self.linear(f"{name}.linear_qkv", x).reshape(samples, columns, config.query_groups, -1, config.head_size)
        q, k, v = qkv[..., :-2, :], qkv[..., -2:-1, :], qkv[..., -1, :]
        q, gate = np.split(q, 2, -2) if config.attention_output_gate else (q, np.inf)
        if config.qk_layernorm_across_heads:
            q = self.norm(f"{name}.q_layernorm", q.reshape(samples, columns, -1)).reshape(q.shape)
            k = self.norm(f"{name}.k_layernorm", k.reshape(samples, columns, -1)).reshape(k.shape)
        elif config.qk_layernorm:
            q, k = self.norm(f"{name}.q_layernorm", q), self.norm(f"{name}.k_layernorm", k)
        if config.position_embedding_type == "rope" and rotates:
            angles = positions[..., None, None, None] * frequencies_of(config)
            q, k = (definitions.rotate(part, angles, config.rotary_interleaved) for part in (q, k))
            for part in (q, k):
                part[..., : 2 * angles.shape[-1]] *= config.longrope_attention_factor
        scores = np.einsum("bighc,bjgc->bghij", q, k[..., 0, :])
        scores = capped(scores * (config.softmax_scale or config.head_size**-0.5), config.attn_logit_softcapping)
        probabilities = np.exp(definitions.log_softmax(np.where(seen[:, None, None], scores, -np.inf)))
        context = np.einsum("bghij,bjgc->bighc", probabilities, v) / (1 + np.exp(-gate))
        return self.linear(f"{name}.linear_proj", context.reshape(samples, columns, -1))

    def mlp(self, name, x):
        inner = definitions.activate(self.linear(f"{name}.linear_fc1", x), self.config.activation, self.config.gate)
        return self.linear(f"{name}.linear_fc2", inner)

    def logits(self, tokens, positions, seen):
        """seen[b, i, j]: whether column i sees column j."""
        config, table = self.config, self.weights["embedding.word_embeddings.weight"]
        x = table[tokens] * (config.embedding_scale or 1)
        if config.position_embedding_type == "learned_absolute":
            x = x + self.weights["embedding.position_embeddings.weight"][positions]
        near = seen
        if config.window_size is not None:
            near = seen & ~np.tri(tokens.shape[1], k=-config.window_size - 1, dtype=bool)
        slides = every(config.window_attn_skip_freq, config.num_layers, 0)
        for number, no_rope in enumerate(every(config.no_rope_freq, config.num_layers, 1)):
            layer, before, mask = f"decoder.layers.{number}", x, near if slides[number] else seen
            normed = self.norm(f"{layer}.input_layernorm", x)
            branch = self.attention(f"{layer}.self_attention", normed, positions, mask, not no_rope)
            x = self.residual(x, normed) + self.norm(f"{layer}.post_self_attn_layernorm", branch)
            normed = self.norm(f"{layer}.pre_mlp_layernorm", before if config.parallel_residual else x)
            x = self.residual(x, normed) + self.norm(f"{layer}.post_mlp_layernorm", self.mlp(f"{layer}.mlp", normed))
        head = self.weights.get("output_layer.weight", table)[: config.softmax_vocab_size]
        return capped(self.norm("decoder.final_layernorm", x) @ head.T, config.final_logit_softcapping)

    def residual(self, x, normed):
        if self.config.deepnorm_alpha:
            return self.config.deepnorm_alpha * normed
        return normed if self.config.apply_residual_connection_post_layernorm else x
