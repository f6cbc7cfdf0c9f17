"""A job whose every micro-batch has samples of 0, 1, 0 and 6 tokens."""

import numpy as np

from megac.model import GPTModel
from megac.training import pretrain

TOKENS = np.arange(64).reshape(4, 16)
KEEP = np.arange(16) < np.array([[0], [1], [0], [6]])


def loss_func(losses):
    loss = losses.sum() / 7
    return loss, {"lm loss": loss}


def forward_step(iterator, model):
    return model(TOKENS, None, KEEP, labels=TOKENS + 1), loss_func


if __name__ == "__main__":
    pretrain(lambda samples: (range(samples[0]), None, None), GPTModel, forward_step)
