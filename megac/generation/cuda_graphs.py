"""Decode steps as CUDA graphs: one upload, one launch and one wait, and none of the layers' Python code.

All that differs between two steps of the same shape is packed into one int32 tensor on the GPU, which the kernels read.
The first step of a shape runs eagerly, which also builds lazy state such as RoPE's table. The second is captured.
"""

import math
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megac import _C, mpu
from megac._C import SKINNY_GEMM_ROWS, CUDAGraph, Tensor
from megac.nn import Module
from megac.nn.batch import Batch
from megac.nn.module import HookFinder, forward_pre_hooks, is_built_in

MAX_GRAPHS = 128  # an engine that needs one more drops them all
_MAX_VALUES_PER_SEQUENCE = 16
# The least bounds of a graph: the keys of one split of the decode kernel, and the rows of the smallest RoPE table.
_MIN_KEYS, _MIN_POSITIONS = 128, 64
_replay_lock = threading.Lock()  # all graphs share their memory, so an output is read before the next replay


class DecodeInputs(NamedTuple):
    """A step's inputs, for n sequences: arrays on the host, or during a capture, views of the graph's input."""

    sampling_params: Any  # [n, 8], first because it holds doubles
    tokens: Any  # [n, 1]
    positions: Any  # [axes, n]
    cache_ranges: Any  # [2, n]
    sequences: Any  # [n, 3]: an mg_sequence for each, with its row in the recurrent states


class _Shape(NamedTuple):
    """What a graph's launches depend on. The bounds are powers of two, so a growing text needs few graphs."""

    sequences: int
    max_keys: int
    max_positions: int
    top_logprobs: int | None


# Runs a step from its inputs on the GPU. It returns the sampler's results, or the logits if `top_logprobs` is None.
Step = Callable[[DecodeInputs, Batch, int | None], Tensor]


def _is_capturable(model: Module) -> bool:
    """A replay skips Python code, and with it any state that the code reads or changes. So the user's modules must say
    that they have none. ZeRO-3's wrappers move the weights in each pass."""
    return all(
        (is_built_in(module) or getattr(module, "capturable", False)) and module.forward_wrapper is None
        for module in model.modules()
    )


class DecodeGraphs:
    """The graphs of one engine. Several ranks have none: the NCCL watchdog times each collective by an event, and
    cannot query an event inside a graph, so a lost rank would hang the others."""

    def __init__(self, model: Module, cache_tokens: int, enabled: bool) -> None:
        self._model, self._cache_tokens = model, cache_tokens
        self._enabled = enabled and mpu.get_model_parallel_group().size == 1
        self._hook_finder = HookFinder(model)
        self._input: Tensor | None = None
        self._graphs: dict[_Shape, tuple[CUDAGraph, Batch]] = {}  # a graph reads its batch's tensors
        self._seen: set[_Shape] = set()

    @property
    def is_usable(self) -> bool:
        if not (self._enabled and CUDAGraph.is_available()):
            return False
        return not (forward_pre_hooks.get() or self._hook_finder.finds_any())

    def run(self, step: Step, inputs: DecodeInputs, top_logprobs: int | None) -> Tensor | NDArray[np.int32] | None:
        """Returns the sampler's results on the host, or the logits. Returns None if the caller must run the step."""
        longest, last_position = (inputs.cache_ranges[1] - inputs.cache_ranges[0]).max(), inputs.positions.max()
        bounds = _next_power_of_two(longest, _MIN_KEYS), _next_power_of_two(last_position + 1, _MIN_POSITIONS)
        shape = _Shape(len(inputs.tokens), *bounds, top_logprobs)
        if shape not in self._graphs:
            self._capture_if_seen(shape, step, inputs)
        if shape not in self._graphs:
            return None
        values = np.concatenate(inputs, axis=None, dtype=np.int32)
        with _replay_lock:
            graph, _ = self._graphs[shape]
            if graph.is_stale:
                self._clear()
                self._seen.add(shape)
                return None
            output = graph.replay(values)
            return output.clone() if top_logprobs is None else output.numpy()

    def _clear(self) -> None:
        self._graphs.clear()
        self._seen.clear()

    def _capture_if_seen(self, shape: _Shape, step: Step, inputs: DecodeInputs) -> None:
        if shape not in self._seen:
            self._seen.add(shape)
            return
        if len(self._graphs) == MAX_GRAPHS or any(graph.is_stale for graph, _ in self._graphs.values()):
            self._clear()
        self._enabled = _is_capturable(self._model)
        try:
            if self._enabled:
                self._graphs[shape] = self._capture(shape, step, inputs)
        except MemoryError:
            self._clear()
        except Exception as error:  # no kernel has run, so the eager step starts from the same state
            self._clear()
            self._enabled = False
            warnings.warn(f"decoding runs without CUDA graphs, because the capture failed: {error}", stacklevel=1)

    def _capture(self, shape: _Shape, step: Step, inputs: DecodeInputs) -> tuple[CUDAGraph, Batch]:
        if self._input is None:
            self._input = _C.full((SKINNY_GEMM_ROWS * _MAX_VALUES_PER_SEQUENCE,), 0, np.int32, "cuda")
        views, first = [], 0
        for array in inputs:
            views.append(self._input[first : (first := first + math.prod(array.shape))].view(array.shape))
        on_device, batch = DecodeInputs(*views), self._largest_batch(shape, axes=len(inputs.positions))

        def function() -> Tensor:
            batch.set_graph_inputs(on_device.positions, on_device.cache_ranges)
            try:
                return step(on_device, batch, shape.top_logprobs)
            finally:
                batch._forget_windows()  # no tensor of a capture may outlive it

        return CUDAGraph(function, self._input), batch

    def _largest_batch(self, shape: _Shape, axes: int) -> Batch:
        """A batch at the shape's bounds, from which the ops size their grids and workspaces."""
        count, random_state = shape.sequences, _C.get_random_state()
        batch = Batch(count, 1, np.full((count, 2, 1) if axes == 2 else (count, 1), shape.max_positions - 1))
        _C.set_random_state(*random_state)
        ends = min(shape.max_keys, self._cache_tokens - count + 1) + np.arange(count)
        batch.set_kv_cache_ranges(np.stack([np.r_[0, ends[:-1]], ends]), True)
        return batch


def _next_power_of_two(number: int, least: int) -> int:
    return max(1 << int(number - 1).bit_length(), least)
