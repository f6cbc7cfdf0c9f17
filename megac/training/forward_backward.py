"""Megatron's two contracts for `loss_func`, and adding up what it reports.

The forward and backward passes of one step, on one rank of a pipeline.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from megac import _C, mpu
from megac._C import Tensor
from megac.autograd import enable_grad, no_grad
from megac.core.functional import as_tensor
from megac.distributed import pipeline
from megac.distributed.pipeline import P2PCommunicator, StageInput
from megac.model.language_model import LanguageModel
from megac.nn import Module
from megac.optim import Optimizer


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


class StepLosses:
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
        shares = mpu.get_data_parallel_group().all_gather_object(entries)
        pipeline = mpu.get_pipeline_model_parallel_group()
        sums: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        for share in pipeline.broadcast_object(shares, pipeline.size - 1):
            for key, total, count in share:
                sums[key] = (sums[key][0] + total, sums[key][1] + count)
        return dict(sums)

    def report(self) -> dict[str, float]:
        """Each key's mean, leaving out those that counted nothing."""
        return {key: total / count for key, (total, count) in self.totals().items() if count}


ForwardStep: TypeAlias = Callable[[Any, Any], tuple[Any, Callable[[Any], Any]]]


class _Rank:
    """Runs passes, and keeps each forward pass's two ends until its backward pass."""

    def __init__(self, forward_step: ForwardStep, chunks: Sequence[Module], losses: StepLosses, trains: bool) -> None:
        self.forward_step, self.chunks, self.losses = forward_step, chunks, losses
        self.stages = mpu.get_pipeline_model_parallel_group()
        self.transfers = P2PCommunicator(self.stages, len(chunks), losses.micro_batches, trains)
        self.waiting: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        # Headers travel until a step has shown that no stage needs them.
        self.headers = self.stages.size > 1 and vars(chunks[0]).get("_runs_without_headers") is not forward_step
        self.used_header = False
        self.models = [_language_models(chunk) if self.stages.size > 1 else [] for chunk in chunks]

    def forward(self, number: int, micro_batch: int, iterator: Iterator[Any] | None) -> None:
        chunk, models, transfers = self.chunks[number], self.models[number], self.transfers
        transfers.begin_pass()
        inlet = StageInput(None if mpu.is_pipeline_first_stage() else transfers.inputs, self.headers, transfers)
        if inlet.link and not models:
            chunk.set_input_tensor(inlet.take_as_announced())  # type: ignore[attr-defined]
        for model in models:
            model.inlet = inlet
        try:
            output, loss_func = self.forward_step(iterator, chunk)
        finally:
            for model in models:
                model.inlet = None
        self.used_header |= inlet.used_header
        if transfers.outputs is None or mpu.is_pipeline_last_stage():
            output = self.losses.add(loss_func(output))
        else:
            transfers.send(transfers.outputs, output, inlet.header_for(output) if self.headers else None)
        if _C.is_grad_enabled():
            self.waiting[number, micro_batch] = inlet.hidden, output

    def backward(self, number: int, micro_batch: int) -> None:
        hidden, output = self.waiting.pop((number, micro_batch))
        transfers = self.transfers
        transfers.begin_pass()
        if transfers.output_gradients is None or mpu.is_pipeline_last_stage():
            output.backward()
        else:
            gradient = transfers.receive(transfers.output_gradients, output.shape, output.dtype)
            if output.requires_grad:
                output.backward(gradient)
        if hidden is not None and transfers.input_gradients:
            transfers.send(transfers.input_gradients, hidden.grad.to(hidden.dtype))

    def finish(self) -> None:
        self.transfers.finish()
        if self.headers and not any(self.stages.all_gather_object(self.used_header)):
            vars(self.chunks[0])["_runs_without_headers"] = self.forward_step


def _language_models(chunk: Module) -> list[LanguageModel]:
    return [module for module in chunk.modules() if isinstance(module, LanguageModel)]


def run_micro_batches(
    forward_step: ForwardStep,
    chunks: Sequence[Module],
    iterators: Sequence[Iterator[Any] | None],
    *,
    count: int,
    size: int,
    seed: int,
    step: int,
    optimizer: Optimizer | None = None,
    loss_scale: float = 1.0,
    per_token_loss: bool = False,
) -> StepLosses:
    """Runs `count` micro-batches of `size` samples through this rank's chunks, each of which has its own iterator.

    With an optimizer, leaves it the step's gradients; without one, runs forward only. Dropout is keyed by `seed`,
    `step` and each sample's number within the step.
    """
    data = mpu.get_data_parallel_group()
    rank = _Rank(forward_step, chunks, StepLosses(count, loss_scale, per_token_loss), optimizer is not None)
    order = pipeline.schedule(rank.stages.rank, rank.stages.size, len(chunks), count, optimizer is not None)
    if optimizer:
        optimizer.zero_grad()
    with enable_grad() if optimizer else no_grad():
        for is_forward, chunk, number in order:
            with mpu.virtual_stage(chunk):
                if is_forward:
                    _C.set_random_state(seed, step, (number * data.size + data.rank) * size)
                    rank.forward(chunk, number, iterators[chunk])
                elif optimizer:
                    optimizer.set_is_last_microbatch(number == count - 1)
                    rank.backward(chunk, number)
                    optimizer.set_is_last_microbatch(False)
    rank.finish()
    return rank.losses
