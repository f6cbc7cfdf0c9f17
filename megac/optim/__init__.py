"""Optimizers, the buckets that ZeRO shards, and the schedules of the learning rate and the batch size."""

from megac.optim.custom import CustomOptimizer
from megac.optim.muon import Muon
from megac.optim.optimizer import SGD, AdamW, Lion, Optimizer
from megac.optim.precision import Precision

__all__ = ["SGD", "AdamW", "CustomOptimizer", "Lion", "Muon", "Optimizer", "Precision"]
