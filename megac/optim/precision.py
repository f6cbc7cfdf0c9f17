"""The dtypes in which an optimizer stores gradients, master weights and moments. Its arithmetic is always fp32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from megac._C import STATE_BLOCK, StateFormat, UpdateRule
from megac.core.dtypes import DType, bfloat16, float32
from megac.nn import Parameter

_MOMENT_DTYPES = ("fp32", "fp16", "bf16", "fp8")
DTYPE_CHOICES = {
    "main_grads": ("fp32", "bf16"),
    "main_params": ("fp32", "fp16"),
    "exp_avg": _MOMENT_DTYPES,
    "exp_avg_sq": _MOMENT_DTYPES,
}
_MOMENTS = {"exp_avg_sq": "exp_avg_sq"} | dict.fromkeys(
    ("exp_avg", "momentum_buffer", "lion_momentum", "muon_momentum"), "exp_avg"
)


@dataclass(frozen=True)
class Precision:
    """Megatron's precision-aware optimizer. `exp_avg` is also the dtype of the momentum of SGD, Lion and Muon.

    With bf16 weights, an fp32 master weight is stored as the 16 bits that the weight lacks.
    """

    main_grads: str = "fp32"
    main_params: str = "fp32"
    exp_avg: str = "fp32"
    exp_avg_sq: str = "fp32"

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) not in DTYPE_CHOICES[field.name]:
                raise ValueError(f"{field.name} is {value!r}, expected one of {', '.join(DTYPE_CHOICES[field.name])}")


class Storage(NamedTuple):
    """How a bucket updates its parameters, and what it keeps for each."""

    rule: UpdateRule
    grad_dtype: DType
    master: StateFormat
    states: tuple[tuple[str, StateFormat], ...]
    gathers_fp8: bool = False


def _shares_part_of_a_block(parameter: Parameter) -> bool:
    """Ranks that hold the same KV head must round it alike, so no scale may depend on a rank's own rows too."""
    split = parameter.split
    if not split or not split.shared:
        return False
    return bool((split.width - split.shared) * math.prod(parameter.local_shape[1:]) % STATE_BLOCK)


def storage_of(parameter: Parameter, rule: UpdateRule, states: Sequence[str], precision: Precision | None) -> Storage:
    """An fp32 weight is its own master weight, and a state that a subclass adds is fp32."""

    def format_of(setting: str | None) -> StateFormat:
        dtype = getattr(precision, setting) if precision and setting else "fp32"
        return StateFormat["FP32" if dtype in ("fp16", "fp8") and _shares_part_of_a_block(parameter) else dtype.upper()]

    master = format_of(None if parameter.stored_dtype == float32 else "main_params")
    if precision and master is StateFormat.FP32 and parameter.stored_dtype == bfloat16:
        master = StateFormat.REMAINDER
    grad_dtype = bfloat16 if precision and precision.main_grads == "bf16" else float32
    return Storage(rule, grad_dtype, master, tuple((name, format_of(_MOMENTS.get(name))) for name in states))
