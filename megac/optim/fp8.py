"""What an optimizer does for a model's FP8 layers: it updates their delayed scales, and may all-gather them in FP8."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from megac import _C
from megac.distributed.comm import get_group
from megac.nn import Module, Parameter
from megac.nn.fp8 import FP8State, check_fp8_layers, named_fp8_states
from megac.nn.module import modules_and_parameters
from megac.optim.delayed_scaling import DelayedScaling


class FP8Layers:
    def __init__(self, models: Collection[Module], zero_stage: int) -> None:
        check_fp8_layers(models)
        states = dict(named_fp8_states(models))
        delayed = {path: state for path, state in states.items() if state.recipe.name == "delayed"}
        self.scaling = DelayedScaling(delayed) if delayed else None
        # Another layer that shares a weight would read its rounded values.
        users = Counter(id(p) for module in modules_and_parameters(models)[0] for p in module.parameters(recurse=False))
        self._gathered = {
            id(state.weight): state
            for state in states.values()
            if state.recipe.param_gather and zero_stage and users[id(state.weight)] == 1
            if get_group(state.weight.replica_group).size > 1
        }
        self._buckets: dict[_C.Bucket, tuple[tuple[Parameter, FP8State], ...]] = {}
        self._deferred: list[bool] | None = None

    def is_gathered(self, parameter: Parameter) -> bool:
        """Whether the parameter is all-gathered in FP8, for which it needs a bucket of such parameters."""
        return id(parameter) in self._gathered

    def set_buckets(self, buckets: Mapping[int, _C.Bucket]) -> None:
        """Takes the bucket of each trained parameter, by its id."""
        for key, state in self._gathered.items():
            if key in buckets and buckets[key].zero_stage:
                self._buckets[buckets[key]] = (*self._buckets.get(buckets[key], ()), (state.weight, state))

    def begin_step(self) -> None:
        """ZeRO-3 all-gathers during the step."""
        for bucket, states in self._buckets.items():
            if bucket.zero_stage == 3:
                bucket.gather_in_fp8(states)

    @contextmanager
    def deferring_end_of_step(self) -> Iterator[None]:
        """`end_step` launches kernels after the step's wait for the device. Results read in here need no second one."""
        deferred: list[bool] = []
        self._deferred = deferred
        try:
            yield
        finally:
            self._deferred = None
        for is_skipped in deferred:
            self.end_step(is_skipped)

    def end_step(self, is_skipped: bool) -> None:
        """Below ZeRO-3, the all-gathers wait until now for the new scales. Each overlaps the next bucket's cast."""
        if self._deferred is not None:
            self._deferred.append(is_skipped)
            return
        if self.scaling:
            self.scaling.update(is_skipped)
        buckets = [bucket for bucket in self._buckets if bucket.zero_stage < 3]
        for started, next_ in zip([None, *buckets], [*buckets, None], strict=True):
            if next_:
                next_.gather_in_fp8(self._buckets[next_])
            if started:
                started.wait_for_weights()

    def gather_exact_weights(self) -> None:
        """Replaces the weights that were all-gathered in FP8 by their bf16 values. Every rank must call."""
        for bucket in self._buckets:
            bucket.gather_in_16_bits()
