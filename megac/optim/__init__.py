"""Optimizers, the buckets that ZeRO shards, and the schedules of the learning rate and the batch size."""

from megac.optim.optimizer import SGD, AdamW, Optimizer
from megac.optim.precision import Precision

__all__ = ["SGD", "AdamW", "Optimizer", "Precision"]
