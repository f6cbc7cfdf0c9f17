"""The forward and backward passes of one step on one pipeline rank, and the losses that they give."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from megac import _C, mpu
from megac._C import Tensor
from megac.autograd import enable_grad, no_grad
from megac.core.dtypes import float32
from megac.core.functional import as_tensor
from megac.distributed import pipeline
from megac.distributed.pipeline import P2PCommunicator, StageInput
from megac.errors import InputError
from megac.model.forward_context import ForwardContext, get_forward_context, set_forward_context
from megac.model.language_model import LanguageModel
from megac.nn import Module
from megac.nn.batch import AuxLosses, attach_loss, collect_aux_losses
from megac.nn.sequence_parts import PartRecord, part_record, recording_parts
from megac.optim import Optimizer

ForwardStep: TypeAlias = Callable[[Any, Any], tuple[Any, Callable[[Any], Any]]]
_OPTIMIZED = None  # the key under which `totals` sums the optimized loss, to check it


class StepLosses:
    """Scales each micro-batch's losses, and sums them for the log. Only `totals` and `report` wait for the device.

    Context-parallel ranks are averaged like data-parallel ones. A rank whose loss covers only its part of the rows is
    weighted by its share of the tokens, so that the step is that of one process whatever the loss mask.
    """

    def __init__(self, micro_batches: int, loss_scale: float, per_token: bool) -> None:
        self.micro_batches, self.loss_scale, self.per_token = micro_batches, loss_scale, per_token
        self._tokens: Any = 0.0
        self._reported: list[tuple[str, Any, Any]] = []  # key, sum and count
        self._summed_means: list[Tensor] = []  # of a loss_func that sums over the context-parallel ranks
        self._aux_sums: dict[str, Any] = defaultdict(float)
        self._layer_sums: dict[tuple[str, int], tuple[Any, int]] = {}  # by name and layer: the sum and the count
        self.by_layer: dict[tuple[str, int], float] = {}  # the means of those over all ranks, after `totals`

    def add(self, result: Any) -> Tensor:
        """Takes the result of `loss_func`, in either of Megatron's forms. Returns the loss to run backward from."""
        if not isinstance(result, tuple | list) or len(result) not in (2, 3) or not isinstance(result[-1], Mapping):
            raise TypeError("loss_func must return (mean loss, report) or (summed loss, token count, report)")
        part, cp = part_record(), mpu.get_context_parallel_group()
        for key, value in result[-1].items():
            is_pair = isinstance(value, tuple | list) or (isinstance(value, Tensor) and value.numel() == 2)
            total, count = (value[0], value[1]) if is_pair else (_weighted(value, part), 1)
            self._reported.append((key, _detached(total), _detached(count)))
        loss = result[0].float()
        count = as_tensor(result[1]).detach().float() if len(result) == 3 else None
        if part.is_summed:
            self._summed_means.append(loss.detach() if count is None else loss.detach() / count.clamp(min=1))
        if count is None:
            if self.per_token:
                raise TypeError("--calculate-per-token-loss needs a loss_func that returns the token count too")
            return _weighted(loss, part) * (self.loss_scale / self.micro_batches)
        if self.per_token:
            copies = cp.size if part.columns and not part.is_summed else 1  # as layers' losses have, one on each rank
            self._tokens = self._tokens + count * copies
            return loss * (self.loss_scale * copies)
        count = count if cp.size == 1 else cp.all_reduce(count)
        return loss / count.clamp(min=1) * (self.loss_scale * cp.size / self.micro_batches)

    def add_aux(self, output: Tensor, losses: AuxLosses) -> Tensor:
        """Takes the losses that a chunk's layers added. Returns its output, whose backward pass now includes them.

        With a per-token loss, each counts once for every token of its micro-batch, as in Megatron. Only the last stage
        knows how many of those the loss mask keeps.
        """
        scaled: Tensor | float = 0.0
        for name, value, tokens, coefficient, layer in losses:
            if layer is None:
                self._aux_sums[name] = self._aux_sums[name] + value.detach()
            else:
                total, count = self._layer_sums.get((name, layer), (0.0, 0))
                self._layer_sums[name, layer] = total + value.detach(), count + 1
            weight = tokens if self.per_token else 1 / self.micro_batches
            scaled = scaled + value * (coefficient * self.loss_scale * weight)
        return attach_loss(output, scaled, lambda grad: _C.full((), 1, float32, grad.device))

    def grad_scale(self) -> Tensor | float:
        """Returns the factor for `Optimizer.step`, which undoes the loss scale and averages. Every rank must call."""
        replicas = mpu.get_data_parallel_group(with_context_parallel=True)
        if not self.per_token:
            return 1 / (self.loss_scale * replicas.size)
        tokens = replicas.all_reduce(as_tensor(self._tokens).view(()))
        return 1 / (mpu.get_pipeline_model_parallel_group().all_reduce(tokens).clamp(min=1) * self.loss_scale)

    def totals(self) -> dict[str, tuple[float, float]]:
        """Returns each key's (sum, count) over all micro-batches and data-parallel ranks. Every rank must call."""
        reported: list[tuple[Any, float, float]] = [
            (key, float(total), float(count)) for key, total, count in self._reported
        ]
        reported += [(key, float(total), count) for key, (total, count) in self._layer_sums.items()]
        aux = {name: float(total) for name, total in self._aux_sums.items()}
        reported += [(_OPTIMIZED, float(mean), 1) for mean in self._summed_means]
        replicas = mpu.get_data_parallel_group(with_context_parallel=True).all_gather_object((reported, aux))
        sums: dict[Any, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        aux_sums: dict[str, float] = defaultdict(float)
        for stage in mpu.get_pipeline_model_parallel_group().all_gather_object(replicas):
            for rank_reported, rank_aux in stage:
                for key, total, count in rank_reported:
                    sums[key] = (sums[key][0] + total, sums[key][1] + count)
                for name, total in rank_aux.items():
                    aux_sums[name] += total
        if _OPTIMIZED in sums:
            _check_not_multiplied(sums.pop(_OPTIMIZED), sums.get("lm loss", (0, 0)))
        of_layers = {key: sums.pop(key) for key in sorted(key for key in sums if isinstance(key, tuple))}
        self.by_layer = {key: total / count for key, (total, count) in of_layers.items()}
        layers = Counter(name for name, _ in of_layers)
        for (name, _), mean in self.by_layer.items():
            aux_sums[name] += mean / layers[name] * self.micro_batches * len(replicas)
        if clashes := sorted(sums.keys() & aux_sums.keys()):
            raise ValueError(f"a layer adds a loss named {clashes[0]!r}, which loss_func reports too; rename one")
        return {**sums, **{name: (aux_sums[name], self.micro_batches * len(replicas)) for name in sorted(aux_sums)}}

    def report(self) -> dict[str, float]:
        """Returns each key's mean, leaving out the keys whose count is 0. Every rank must call."""
        return {key: total / count for key, (total, count) in self.totals().items() if count}


def _weighted(value: Any, part: PartRecord) -> Any:
    return value * part.weight if part.columns else value


def _check_not_multiplied(optimized: tuple[float, float], reported: tuple[float, float]) -> None:
    """Some of Megatron's releases needed the factor. Adam would hide it, and only the gradient norm would be wrong."""
    ranks = mpu.get_context_parallel_world_size()
    if reported[0] and abs(optimized[0] / optimized[1] * reported[1] / reported[0] / ranks - 1) < 0.1:
        raise InputError(
            f"loss_func returns {ranks} times the loss that it reports; do not multiply it by the context-parallel size"
        )


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


@dataclass
class PipelineState:
    """What a pipeline keeps from one step to the next."""

    group_size: int | None = None  # of the interleaved schedule; see pipeline.micro_batch_groups
    sends_headers: bool = True  # until a step has shown that no stage needs them; see StageInput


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
    curriculum_seqlen: int | None = None,
    pipeline_state: PipelineState | None = None,
) -> StepLosses:
    """Runs `count` micro-batches of `size` samples through this rank's chunks, each of which has its own iterator.

    With an optimizer, the step's gradients are left in it. Without one, only forward passes run. Dropout is keyed by
    `seed`, `step` and each sample's number within the step.
    """
    dp, pp = mpu.get_data_parallel_group(), mpu.get_pipeline_model_parallel_group()
    losses, trains = StepLosses(count, loss_scale, per_token_loss), optimizer is not None
    state = pipeline_state or PipelineState()
    runner = _PassRunner(forward_step, chunks, losses, trains, state)
    if optimizer:
        optimizer.zero_grad()
    # Backward passes need the context too, since a script may recompute the whole model.
    with enable_grad() if trains else no_grad(), set_forward_context(ForwardContext(step, curriculum_seqlen)):
        for is_forward, chunk, number in pipeline.schedule(
            pp.rank, pp.size, len(chunks), count, trains, state.group_size
        ):
            with mpu.virtual_stage(chunk):
                if is_forward:
                    _C.set_random_state(seed, step, (number * dp.size + dp.rank) * size)
                    runner.forward(chunk, number, iterators[chunk])
                elif optimizer:
                    optimizer.set_is_last_micro_batch(number == count - 1)
                    runner.backward(chunk, number)
                    optimizer.set_is_last_micro_batch(False)
    runner.finish()
    return losses


class _PassRunner:
    """Runs single passes with their transfers. It keeps a forward pass's input and output for its backward pass."""

    def __init__(
        self,
        forward_step: ForwardStep,
        chunks: Sequence[Module],
        losses: StepLosses,
        trains: bool,
        state: PipelineState,
    ) -> None:
        self.forward_step, self.chunks, self.losses, self.state = forward_step, chunks, losses, state
        self.pp = mpu.get_pipeline_model_parallel_group()
        self.p2p = P2PCommunicator(self.pp, len(chunks), losses.micro_batches, trains, state.group_size)
        self.inputs_and_outputs: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        self.sends_headers, self.used_header = self.pp.size > 1 and state.sends_headers, False
        self.language_models = [_language_models(chunk) if self.pp.size > 1 else [] for chunk in chunks]

    def forward(self, chunk_number: int, micro_batch: int, iterator: Iterator[Any] | None) -> None:
        chunk, models, p2p = self.chunks[chunk_number], self.language_models[chunk_number], self.p2p
        p2p.begin_pass()
        stage_input = StageInput(None if mpu.is_pipeline_first_stage() else p2p.inputs, self.sends_headers, p2p)
        if stage_input.channel and not models:  # a user's own model; a LanguageModel receives its input itself
            chunk.set_input_tensor(stage_input.receive_by_header())  # type: ignore[attr-defined]
        context = get_forward_context()._replace(stage_input=stage_input, stage_models=models)
        with collect_aux_losses() as aux_losses, recording_parts(may_cut=context.curriculum_seqlen is None):
            with set_forward_context(context):
                output, loss_func = self.forward_step(iterator, chunk)
            if p2p.outputs is None or mpu.is_pipeline_last_stage():
                output = self.losses.add(loss_func(output))
            else:
                p2p.send(p2p.outputs, output, stage_input.header_for(output) if self.sends_headers else None)
        self.used_header |= stage_input.used_header
        output = self.losses.add_aux(output, aux_losses)
        if _C.is_grad_enabled():
            self.inputs_and_outputs[chunk_number, micro_batch] = stage_input.hidden, output

    def backward(self, chunk_number: int, micro_batch: int) -> None:
        (hidden, output), p2p = self.inputs_and_outputs.pop((chunk_number, micro_batch)), self.p2p
        p2p.begin_pass()
        if p2p.output_gradients is None or mpu.is_pipeline_last_stage():
            output.backward()
        else:
            gradient = p2p.receive(p2p.output_gradients, output.shape, output.dtype)
            if output.requires_grad:
                output.backward(gradient)
        if hidden is not None and p2p.input_gradients:
            p2p.send(p2p.input_gradients, hidden.grad.to(hidden.dtype))

    def finish(self) -> None:
        self.p2p.finish()
        if self.sends_headers:
            self.state.sends_headers = any(self.pp.all_gather_object(self.used_header))


def _language_models(chunk: Module) -> list[LanguageModel]:
    return [module for module in chunk.modules() if isinstance(module, LanguageModel)]
