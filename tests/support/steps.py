"""A small model with its optimizer and batches, for tests of whole steps."""

import hashlib

import numpy as np

import megac
from megac import optim
from megac.model import GPTModel, MambaModel, ModelConfig
from megac.training.forward_backward import run_micro_batches

SIZES = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "vocab_size": 90, "ffn_hidden_size": 96}
GPT = {"max_position_embeddings": 40}
LLAMA = {"normalization": "RMSNorm", "activation": "silu", "gate": "first", "position_embedding_type": "rope"}
LLAMA |= {"add_bias_linear": False, "num_query_groups": 1, "untie_embeddings_and_output_weights": True}
QK_NORM = LLAMA | {"qk_layernorm": True, "normalization": "LayerNorm", "rotary_interleaved": True}
ODD = QK_NORM | {"hidden_size": 18, "kv_channels": 34, "rotary_percent": 0.5, "rotary_interleaved": False}
MICRO_BATCHES = 2


def forward_step(batches, model):
    tokens = megac.tensor(next(batches))
    return model(tokens[:, :-1], labels=tokens[:, 1:]), lambda losses: (losses.mean(), {"loss": losses.mean()})


class Run:
    """Dropout is on unless the settings say otherwise."""

    def __init__(self, device, **settings):
        megac.set_device(device)
        megac.manual_seed(1)
        config = ModelConfig(**SIZES | settings)
        self.model = (MambaModel if config.hybrid_layer_pattern else GPTModel)(config)
        self.optimizer = optim.AdamW(self.model, clip_grad=1.0)
        self.batches = iter(np.random.default_rng(0).integers(0, 90, (99, 2, 38)))

    def gradients(self):
        options = {"count": MICRO_BATCHES, "size": 2, "seed": 1, "step": self.optimizer.steps}
        return run_micro_batches(forward_step, [self.model], [self.batches], optimizer=self.optimizer, **options)

    def curve(self, steps):
        return [(self.gradients().report()["loss"], self.optimizer.step()) for _ in range(steps)]

    def digest(self):
        masters = (self.optimizer.read(parameter, "master").numpy() for parameter in self.model.parameters())
        return hashlib.sha256(b"".join(master.tobytes() for master in masters)).hexdigest()

    def named_gradients(self):
        self.gradients()
        return {name: self.optimizer.read(p, "grad").numpy() for name, p in self.model.named_parameters()}
