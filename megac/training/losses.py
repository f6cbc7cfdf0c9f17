"""Megatron's two contracts for `loss_func`, and adding up what it reports."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from megac import mpu
from megac._C import Tensor
from megac.functional import as_tensor


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


class Losses:
    """What one step's micro-batches gave. Nothing here waits for the device until `report`."""

    def __init__(self, micro_batches: int, loss_scale: float, per_token: bool) -> None:
        self.micro_batches, self.loss_scale, self.per_token = micro_batches, loss_scale, per_token
        self._tokens: Any = 0.0
        self._reported: list[tuple[str, Any, Any]] = []

    def add(self, result: Any) -> Tensor:
        """Takes what `loss_func` returned, and gives the loss to run backward from."""
        if not isinstance(result, tuple | list) or len(result) not in (2, 3) or not isinstance(result[-1], Mapping):
            raise TypeError("loss_func must return (mean loss, report) or (summed loss, token count, report)")
        for key, value in result[-1].items():
            is_pair = isinstance(value, tuple | list) or (isinstance(value, Tensor) and value.numel() == 2)
            self._reported.append(
                (key, *((_detached(value[0]), _detached(value[1])) if is_pair else (_detached(value), 1)))
            )
        loss = result[0].float()
        if len(result) == 2:
            if self.per_token:
                raise TypeError("--calculate-per-token-loss needs a loss_func that returns the token count too")
            return loss * (self.loss_scale / self.micro_batches)
        count = as_tensor(result[1]).detach().float()
        if self.per_token:
            self._tokens = self._tokens + count
            return loss * self.loss_scale
        return loss / count.clamp(min=1) * (self.loss_scale / self.micro_batches)

    def grad_scale(self) -> Tensor | float:
        """The factor for `Optimizer.step`, on gradients summed over the data ranks. Every rank must call."""
        if not self.per_token:
            return 1 / (self.loss_scale * mpu.get_data_parallel_world_size())
        tokens = mpu.get_data_parallel_group().all_reduce(as_tensor(self._tokens).view(()))
        return 1 / (mpu.get_pipeline_model_parallel_group().all_reduce(tokens).clamp(min=1) * self.loss_scale)

    def totals(self) -> dict[str, tuple[float, float]]:
        """Each key's (sum, count) over all micro-batches and data ranks, on every rank. Every rank must call."""
        entries = [(key, float(total), float(count)) for key, total, count in self._reported]
        shares = mpu.get_data_parallel_group().gather_objects(entries)
        pipeline = mpu.get_pipeline_model_parallel_group()
        sums: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        for share in pipeline.broadcast_object(shares, pipeline.size - 1):
            for key, total, count in share:
                sums[key] = (sums[key][0] + total, sums[key][1] + count)
        return dict(sums)

    def report(self) -> dict[str, float]:
        """Each key's mean, leaving out those that counted nothing."""
        return {key: total / count for key, (total, count) in self.totals().items() if count}
