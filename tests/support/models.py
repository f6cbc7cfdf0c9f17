"""A small model, and a training step without the Trainer."""

from megac import _C
from megac.model import GPTModel, ModelConfig

TINY = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 50, "max_position_embeddings": 64}


def tiny_gpt(**settings):
    return GPTModel(ModelConfig(**TINY | settings))


def train_step(model, optimizer, tokens, step=0):
    """Returns the loss and the gradient's norm."""
    _C.set_random_state(1, step)
    optimizer.zero_grad()
    loss = model(tokens[:, :-1], labels=tokens[:, 1:]).mean()
    loss.backward()
    return loss.item(), optimizer.step()
