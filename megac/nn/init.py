"""Initializers: functions that fill a full, unsharded fp32 tensor in place."""

import math
from collections.abc import Callable
from typing import TypeAlias

from megac._C import Tensor

Initializer: TypeAlias = Callable[[Tensor], object]


def zeros_(tensor: Tensor) -> Tensor:
    return tensor.zero_()


def ones_(tensor: Tensor) -> Tensor:
    return tensor.fill_(1)


def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return tensor.normal_(mean, std)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    return tensor.uniform_(a, b)


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return tensor.normal_(0, gain * math.sqrt(2 / sum(tensor.shape)))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    bound = gain * math.sqrt(6 / sum(tensor.shape))
    return tensor.uniform_(-bound, bound)


def normal(std: float) -> Initializer:
    return lambda tensor: tensor.normal_(0, std)


def uniform(bound: float) -> Initializer:
    return lambda tensor: tensor.uniform_(-bound, bound)
