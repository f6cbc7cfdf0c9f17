"""The scales of FP8's delayed recipe, which come from the amaxes of earlier steps.

They change only between steps. So a weight is cast once a step, recomputation sees the scales of the first pass, and
the scales depend neither on the pipeline's schedule nor on how a batch is divided into micro-batches and among ranks.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac import _C, mpu
from megac._C import Tensor
from megac.core.dtypes import float32
from megac.nn.fp8 import FP8State

_LARGEST = {"e4m3": (448.0, 448.0, 448.0), "hybrid": (448.0, 448.0, 57344.0)}  # for X, W and dY
_MAX_SCALE = 2.0**126  # its inverse is a normal fp32 number


class DelayedScaling:
    """All of a rank's scales and amaxes, in tensors with one row [X, W, dY] for each layer. They stay on the device.

    A layer has no scales until its first step that is not skipped. In that step it uses each tensor's own amax. So it
    does after a step whose amaxes it recorded for another optimizer of the same model.
    """

    def __init__(self, states: Mapping[str, FP8State]) -> None:
        recipes, device = [state.recipe for state in states.values()], next(iter(states.values())).weight.device
        if len({(recipe.amax_history_len, recipe.amax_compute_algo) for recipe in recipes}) > 1:
            raise ValueError("all layers must have the same fp8_amax_history_len and fp8_amax_compute_algo")
        self._states, self._uses_max = dict(states), recipes[0].amax_compute_algo == "max"
        targets = [[largest / 2**recipe.margin for largest in _LARGEST[recipe.format]] for recipe in recipes]
        self._targets = Tensor(np.array(targets), device=device)  # what each amax is scaled to
        self.scales, self._amax = (_C.full(self._targets.shape, value, float32, device) for value in (1, 0))
        self.history = _C.full((recipes[0].amax_history_len, *self._targets.shape), 0, float32, device)  # newest first
        self._rows = [(self._amax[row], self.scales[row]) for row in range(len(states))]
        self._bind(())

    @property
    def paths(self) -> list[str]:
        """The layers, in the order of the rows."""
        return list(self._states)

    def _bind(self, scaled: Iterable[str]) -> None:
        """Gives the named layers their scales. Every layer drops its FP8 weight, which has the old scale."""
        self._scaled = set(scaled)
        for (path, state), (amax, scales) in zip(self._states.items(), self._rows, strict=True):
            state.set_scales(amax, scales if path in self._scaled else None)
            state.amax = amax

    def _compute_scales(self) -> None:
        amax = self.history.amax(0) if self._uses_max else self.history[0]
        self.scales.copy_(_C.where(amax > 0, (self._targets / amax).clamp(max=_MAX_SCALE), self.scales))

    def update(self, is_skipped: bool) -> None:
        """Ends a step. A skipped one leaves no trace. All ranks of the pipeline stage must call."""
        if not is_skipped:
            amax = _C.where(self._amax < math.inf, self._amax, 0.0)
            for group in mpu.get_tensor_model_parallel_group(), mpu.get_data_parallel_group(with_context_parallel=True):
                amax = group.all_reduce(amax, "max")
            self.history = _C.cat([amax.unsqueeze(0), self.history[:-1]])
            self._compute_scales()
        self._amax.zero_()
        layers = zip(self._states.items(), self._rows, strict=True)
        recorded = {path for (path, state), (amax, _) in layers if state.amax is amax}
        self._bind(recorded & self._scaled if is_skipped else recorded)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """For each layer that has scales, [1 + history length, 3]: the scales, and then the history."""
        table = _C.cat([self.scales.unsqueeze(0), self.history]).numpy()
        return {path: table[:, row].copy() for row, path in enumerate(self._states) if path in self._scaled}

    def load_state_dict(self, saved: Mapping[str, NDArray[Any]]) -> None:
        """Layers may be missing, and the format, the margin, the algorithm and the history's length may differ."""
        table = np.zeros((1 + len(self.history), *self.scales.shape), float32)
        table[0] = 1
        for row, path in enumerate(self._states):
            if path in saved:
                table[: len(saved[path]), row] = saved[path][: len(table)]
        self.scales.copy_(table[0])
        self.history.copy_(table[1:])
        self._compute_scales()
        self._amax.zero_()
        self._bind(path for path in self._states if path in saved)
