"""Muon, which orthogonalizes the momentum of each weight matrix, with AdamW or Lion for the other parameters."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from megac import _C, mpu
from megac._C import UpdateRule
from megac.core.dtypes import bfloat16, float32
from megac.nn import Module, Parameter
from megac.nn.lora import adapter_row_parts
from megac.nn.module import modules_and_parameters
from megac.optim.checks import named_parameters
from megac.optim.muon_plan import Rows, plan_layout, plan_tasks
from megac.optim.optimizer import AdamW, Lion, Optimizer, Params
from megac.optim.precision import Precision

_SIMPLE = (3.4445, -4.7750, 2.0315)
# Each iteration's (a, b, c).
COEFFICIENTS = {
    "simple": [_SIMPLE],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.875, -1.25, 0.375),
    ],
    "cans": [
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "aol": [(4.0098, -7.0585, 2.4635), (3.4585, -5.5479, 2.5959), (2.7573, -3.2939, 1.4254), (2.7215, -3.0494, 1.3169)],
    "deepseekv4": [*[_SIMPLE] * 8, (2.0, -1.5, 0.5)],
}
_CYCLIC = ("quintic", "aol")  # past their end these start again, and the others repeat their last
SCALE_MODES: dict[str, Callable[[int, int], float]] = {
    "spectral": lambda rows, columns: math.sqrt(max(rows, columns)),
    "shape_scaling": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "unit_rms_norm": lambda rows, columns: math.sqrt(rows / columns),
}
TP_MODES = ("duplicated", "distributed", "blockwise")
MATMUL_DTYPES = {"medium": bfloat16, "high": float32, "low": float32}
SCALAR_OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": AdamW, "lion": Lion}
MAX_NS_STEPS = 100


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"Muon's {name} is {value!r}, expected one of {', '.join(choices)}")


def _iterations(name: str, count: int) -> tuple[tuple[float, float, float], ...]:
    listed = COEFFICIENTS[name]
    return tuple(listed[i % len(listed) if name in _CYCLIC else min(i, len(listed) - 1)] for i in range(count))


def _default_matrices(parts: Sequence[Module | Parameter]) -> set[int]:
    """The ids of the parameters that Megatron gives to Muon. Stacked experts are matrices too."""
    tables = {id(m.weight) for m in modules_and_parameters(parts)[0] if isinstance(m, _C.Embedding | _C.LMHead)}
    found = set()
    for path, parameter in named_parameters(parts):
        words = f"{parameter.name}.{path}".split(".")
        is_matrix = parameter.ndim == 2 or (parameter.ndim == 3 and "experts" in words)
        is_table = id(parameter) in tables and not any(word.endswith("position_embeddings") for word in words)
        is_excluded = {"word_embeddings", "output_layer", "in_proj"} & {*words} or words[-1].endswith("bias")
        if is_matrix and not is_table and not is_excluded:
            found.add(id(parameter))
    return found


def _qkv_parts(parts: Sequence[Module | Parameter]) -> Iterator[tuple[int, Rows]]:
    """Yields the id of each fused QKV weight, and for each row of the full matrix its part: Q, any gate, K or V."""
    for layer in modules_and_parameters(parts)[0]:
        if isinstance(layer, _C.Attention) and isinstance(qkv := getattr(layer, "linear_qkv", None), Module):
            size, per_group = layer.head_size, layer.heads_per_group
            heads = layer.groups * per_group * mpu.get_tensor_model_parallel_world_size()
            wide_parts = 1 + getattr(layer, "has_output_gate", False)
            local_rows = layer.groups * (wide_parts * per_group + 2) * size
            for name, weight in qkv.named_parameters():  # a wrapper may have others
                if weight.ndim == 2 and weight.local_shape[0] == local_rows and not name.endswith(("lora_A", "lora_B")):
                    groups = (weight.whole_shape[0] // size - wide_parts * heads) // 2
                    rows = [heads // groups * size] * wide_parts + [size, size]
                    yield id(weight), np.tile(np.repeat(range(len(rows)), rows), groups)


class Muon(Optimizer):
    """Muon with Megatron's defaults. The keywords are its --muon-* flags; `betas` and `eps` are the scalar optimizer's.

    A parameter group's options are lr, momentum, nesterov, weight_decay, betas and eps. Its key "use_muon" chooses
    Muon or the scalar optimizer for all its parameters. Without that key Muon takes the matrices, except for embedding
    tables of words, the output layer and Mamba's in_proj.
    """

    def __init__(
        self,
        model: Params,
        lr: float = 1e-3,
        momentum: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.01,
        *,
        num_ns_steps: int = 5,
        coefficient_type: str = "quintic",
        scale_mode: str = "spectral",
        extra_scale_factor: float = 1.0,
        split_qkv: bool = True,
        tp_mode: str = "duplicated",
        fp32_matmul_prec: str = "medium",
        scalar_optimizer: str = "adam",
        betas: tuple[float, float] | None = None,
        eps: float = 1e-8,
        clip_grad: float = 0.0,
        zero_stage: int = 0,
        precision: Precision | None = None,
    ) -> None:
        _check_choice("coefficient_type", coefficient_type, COEFFICIENTS)
        _check_choice("scale_mode", scale_mode, SCALE_MODES)
        _check_choice("tp_mode", tp_mode, TP_MODES)
        _check_choice("fp32_matmul_prec", fp32_matmul_prec, MATMUL_DTYPES)
        _check_choice("scalar_optimizer", scalar_optimizer, SCALAR_OPTIMIZERS)
        if num_ns_steps not in range(1, MAX_NS_STEPS + 1):
            raise ValueError(f"Muon's num_ns_steps is {num_ns_steps}, expected 1 to {MAX_NS_STEPS}")
        if not 0 < extra_scale_factor < math.inf:
            raise ValueError(f"Muon's extra_scale_factor is {extra_scale_factor}, expected a number above 0")
        self._scalar = SCALAR_OPTIMIZERS[scalar_optimizer]
        self._added_states = tuple(name for name in self.state_names if name not in Optimizer.state_names)
        self.state_names = (*self._scalar.state_names, "muon_momentum", *self._added_states)
        betas = betas or ((0.9, 0.999) if self._scalar is AdamW else (0.95, 0.98))
        defaults = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        self._set_up(model, defaults | {"betas": betas, "eps": eps}, clip_grad, zero_stage, precision)

        def scale(rows: int, columns: int) -> float:
            return extra_scale_factor * SCALE_MODES[scale_mode](rows, columns)

        parts = dict(_qkv_parts(self._models)) if split_qkv else {}
        for module in modules_and_parameters(self._models)[0]:
            parts |= {id(factor): rows for factor, rows in adapter_row_parts(module)}
        matrices = (p for p in self.parameters if id(p) in self._matrices and p.local_size)
        tasks = plan_tasks((self._bucket_of(p), p, plan_layout(p, parts.get(id(p)), tp_mode, scale)) for p in matrices)
        self.set_muon_plan(MATMUL_DTYPES[fp32_matmul_prec], _iterations(coefficient_type, num_ns_steps), tasks)

    def _choose_rules(self) -> None:
        by_default, self._matrices = _default_matrices([*self.parameters, *self._models]), set()
        for group in self.param_groups:
            for parameter in group["params"]:
                if group.get("use_muon", id(parameter) in by_default):
                    if parameter.ndim < 2:
                        raise ValueError(f"a group sets use_muon, but {parameter.name} is not a matrix")
                    self._matrices.add(id(parameter))

    def _rule_of(self, parameter: Parameter) -> UpdateRule:
        return UpdateRule.MUON if id(parameter) in self._matrices else self._scalar._rule

    def state_names_of(self, parameter: Parameter) -> tuple[str, ...]:
        own = ("master", "muon_momentum") if id(parameter) in self._matrices else self._scalar.state_names
        return *own, *self._added_states
