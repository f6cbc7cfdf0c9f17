"""The Trainer: a job's model, optimizer, schedules and counters, and one training step. `loop` repeats that step."""

import inspect
import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from megac import mpu, optim
from megac._C import Tensor
from megac.checkpoint import Checkpoint
from megac.core.devices import require_memory
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError
from megac.model.experts import undo_bias_updates
from megac.nn import Module, Parameter
from megac.nn.parameter import unmaterialized_bytes
from megac.optim.schedules import BatchSchedule, LRSchedule
from megac.training.forward_backward import ForwardStep, PipelineState, StepLosses, run_micro_batches
from megac.training.optimizers import GroupScheduler, OptimizerProvider, build_optimizer, least_bytes_per_weight
from megac.training.timers import Timers

ModelProvider: TypeAlias = Callable[..., Module]
DataIterators: TypeAlias = Sequence[Iterator[Any] | None]  # one for each model chunk

MAX_CONSECUTIVE_SKIPS = 50


def get_model(model_provider: ModelProvider, model_type: Any = None, wrap_with_ddp: bool = True) -> list[Module]:
    """Builds this rank's model chunks, one for each virtual pipeline stage. A provider may take `vp_stage` too."""
    chunks, takes_stage = [], "vp_stage" in inspect.signature(model_provider).parameters
    for number in range(mpu.get_virtual_pipeline_model_parallel_world_size() or 1):
        with mpu.virtual_stage(number):
            stage = {"vp_stage": mpu.get_virtual_pipeline_model_parallel_rank()} if takes_stage else {}
            is_first, is_last = mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage()
            chunk = model_provider(pre_process=is_first, post_process=is_last, **stage)
        if not isinstance(chunk, Module):
            raise TypeError(f"model_provider returned {type(chunk).__name__}, expected a megac.nn.Module")
        chunks.append(chunk)
    return chunks


@dataclass(frozen=True)
class StepResult:
    """The result of one training step. Every field but `seconds` is the same on all ranks."""

    losses: dict[str, float]
    grad_norm: float
    batch_size: int
    seconds: float
    losses_by_layer: Mapping[tuple[str, int], float] = field(default_factory=dict)  # by name and layer

    @property
    def is_skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)

    @property
    def has_finite_loss(self) -> bool:
        return all(map(math.isfinite, self.losses.values()))

    def __str__(self) -> str:
        return ", ".join(f"{key} is {value}" for key, value in {**self.losses, "grad norm": self.grad_norm}.items())


class DivergenceError(InputError):
    def __init__(self, message: str, result: StepResult) -> None:
        super().__init__(message)
        self.result = result


class StepCallback(Protocol):
    """Observes each training step, on every rank."""

    def before_optimizer_step(self, trainer: "Trainer", grad_scale: Tensor | float) -> None:
        """Called after the backward pass. The optimizer will multiply the gradients by `grad_scale`."""

    def after_step(self, trainer: "Trainer", result: StepResult) -> None:
        """Called once the weights and the counters are updated."""


class LossScaler:
    """The loss scale that keeps fp16 gradients in range. It is 1 in other dtypes, and dynamic unless --loss-scale."""

    def __init__(self, args: Namespace) -> None:
        self._args, self.is_dynamic = args, args.fp16 and not args.loss_scale
        self.scale = float((args.loss_scale or args.initial_loss_scale) if args.fp16 else 1)
        self.growth_tracker = 0  # steps since the last overflow or growth
        self.hysteresis_tracker = args.hysteresis  # overflows left before the scale halves

    @property
    def can_decrease(self) -> bool:
        return self.is_dynamic and self.scale > self._args.min_loss_scale

    def update(self, found_inf: bool) -> None:
        if not self.is_dynamic:
            return
        if found_inf:
            self.growth_tracker, self.hysteresis_tracker = 0, self.hysteresis_tracker - 1
            if self.hysteresis_tracker <= 0:
                self.scale = max(self.scale / 2, self._args.min_loss_scale)
            return
        self.growth_tracker += 1
        if self.growth_tracker >= self._args.loss_scale_window:
            self.scale, self.growth_tracker, self.hysteresis_tracker = self.scale * 2, 0, self._args.hysteresis


class Trainer:
    """Owns everything that changes during a run. `mirror_to_args` copies what Megatron's scripts read from `args`."""

    optimizer: optim.Optimizer
    optimizer_provider: OptimizerProvider | None = None  # the script's, in place of --optimizer

    def __init__(
        self,
        args: Namespace,
        chunks: list[Module],
        forward_step: ForwardStep,
        timers: Timers,
        callback: StepCallback | None = None,
    ) -> None:
        self.args, self.chunks, self.timers = args, chunks, timers
        self._forward_step, self._callback = forward_step, callback
        self.batch_schedule, self.lr_schedule = BatchSchedule.from_args(args), LRSchedule.from_args(args)
        self.packed_lengths: list[int] = []  # of this step's sequences on this rank, if the script reports them
        self.loss_scaler, self.pipeline_state = LossScaler(args), PipelineState(args.microbatch_group_size_per_vp_stage)
        self.resumed_from: Checkpoint | None = None
        self.finetune_id: str | None = None

        self.iteration = 0  # completed steps, skipped ones included
        self.start_iteration = 0  # where this job started or resumed
        self.consumed_train_samples = 0
        self.consumed_valid_samples = 0
        self.skipped_train_samples = 0  # by --skip-train-iteration-range
        self.scheduled_samples = 0  # of the steps that updated the weights; the LR schedule counts these
        self.consecutive_skips = 0  # at a loss scale that cannot decrease

        self.train_iters: int = args.train_iters
        self.end_sample: int | None = None  # where a partial last batch ends a --train-samples run

        # The shape of the current global batch.
        self.global_batch_size = self.batch_schedule.size(0)
        self.micro_batch_size: int = args.micro_batch_size
        self.seq_length: int = args.seq_length

    def mirror_to_args(self, in_step: bool = False) -> None:
        """As in Megatron, `args.iteration` stays where the job started, and `args.curr_iteration` counts from 0."""
        args = self.args
        args.iteration = self.start_iteration
        args.curr_iteration = self.iteration if in_step else max(self.iteration - 1, self.start_iteration)
        args.consumed_train_samples = self.consumed_train_samples
        args.consumed_valid_samples = self.consumed_valid_samples
        args.skipped_train_samples = self.skipped_train_samples
        args.train_iters = self.train_iters
        args.micro_batch_size = self.micro_batch_size
        args.curriculum_seqlen = self.seq_length

    @property
    def num_micro_batches(self) -> int:
        return self.global_batch_size // (self.micro_batch_size * self.args.data_parallel_size)

    @property
    def data_position(self) -> int:
        """The index of the next training sample."""
        return self.consumed_train_samples + self.skipped_train_samples

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next step."""
        return self.lr_schedule.get_lr(self.scheduled_samples)

    def check_memory(self) -> None:
        """Raises if the model cannot fit on the device even without activations. Every rank must call this."""
        args, parameters = self.args, {id(p): p for chunk in self.chunks for p in chunk.parameters()}.values()
        size, what = unmaterialized_bytes(parameters), "the weights"
        if not args.skip_train:
            size = sum(map(self._training_bytes, parameters))
            what = "the weights, the gradients and the optimizer's state"
        run_on_all_ranks(lambda: require_memory(size, what, "`megac plan --card-gib N` lists the layouts that fit"))

    def _training_bytes(self, parameter: Parameter) -> int:
        """What this rank has yet to allocate for a parameter. ZeRO shards that over the parameter's replica group."""
        weights = parameter.local_size if parameter.requires_grad else 0
        gradient, states = (
            weights * n for n in least_bytes_per_weight(self.args, parameter, bool(self.optimizer_provider))
        )
        sharded_from_stage = {1: states, 2: gradient, 3: unmaterialized_bytes([parameter])}
        replicas = mpu.get_group(parameter.replica_group).size
        return sum(n // (replicas if self.args.zero_stage >= stage else 1) for stage, n in sharded_from_stage.items())

    def make_optimizer(self) -> None:
        self.optimizer = build_optimizer(self.args, self.chunks, self.lr_schedule, self.optimizer_provider)
        self._group_scheduler = GroupScheduler(self.args, self.optimizer)

    def update_train_iters(self, allow_partial_batch: bool = True) -> None:
        """Counts the steps of a --train-samples run, whose last batch is shortened to end at that many samples.

        A checkpoint saved without `allow_partial_batch` keeps to full batches, unless the batch size has changed.
        """
        args, schedule, consumed = self.args, self.batch_schedule, self.consumed_train_samples
        has_changed = consumed != schedule.samples_after(self.iteration)
        if args.train_samples is None or not (allow_partial_batch or has_changed):
            return
        multiple = args.data_parallel_size * (1 if args.dataloader_type == "single" else self.micro_batch_size)
        self.end_sample = consumed + max(args.train_samples - consumed, 0) // multiple * multiple
        self.train_iters = self.iteration + schedule.steps_to_reach(self.end_sample, consumed)

    def _next_batch_size(self) -> int:
        size = self.batch_schedule.size(self.consumed_train_samples)
        return size if self.end_sample is None else min(size, self.end_sample - self.consumed_train_samples)

    def update_micro_batch_size(self) -> bool:
        """Lowers the micro-batch size until it divides a partial last batch. Returns whether it changed."""
        before = self.micro_batch_size
        self.micro_batch_size = math.gcd(before, self._next_batch_size() // self.args.data_parallel_size)
        return self.micro_batch_size != before

    def train_step(self, iterators: DataIterators) -> StepResult:
        optimizer, samples, start = self.optimizer, self._next_batch_size(), time.perf_counter()
        self._group_scheduler.set_options(self.lr_schedule, self.scheduled_samples)
        with self.timers("forward-backward", 1):
            losses = self._run_global_batch(iterators, samples, training=True)
        with self.timers("optimizer", 1):
            grad_scale = losses.grad_scale()
            if self._callback:
                self._callback.before_optimizer_step(self, grad_scale)
            with optimizer.fp8.deferring_end_of_step():
                grad_norm, reported = optimizer.step(grad_scale), losses.report()
        result = StepResult(reported, grad_norm, samples, time.perf_counter() - start, losses.by_layer)
        self.iteration += 1
        self.consumed_train_samples += samples
        self.scheduled_samples += 0 if result.is_skipped else samples
        self.mirror_to_args()
        self._raise_if_diverged(result)
        self.loss_scaler.update(found_inf=result.is_skipped)
        if self._callback:
            self._callback.after_step(self, result)
        return result

    def eval_step(self, iterators: DataIterators, samples: int) -> dict[str, tuple[float, float]]:
        """Returns the sum and the count of each reported loss over one global batch."""
        self.gather_exact_weights()
        return self._run_global_batch(iterators, samples, training=False).totals()

    def gather_exact_weights(self) -> None:
        """Under --fp8-param-gather, a training step leaves other ranks' shards of the weights rounded to FP8."""
        if not self.args.skip_train:
            self.optimizer.fp8.gather_exact_weights()

    def rerun_step(self, iterators: DataIterators, skipped: StepResult) -> StepResult:
        """Repeats a skipped step with the same weights and dropout masks. Training must not continue afterwards."""
        self.iteration -= 1
        undo_bias_updates(self.chunks)
        losses = self._run_global_batch(iterators, skipped.batch_size, training=True)
        self.iteration += 1
        grad_norm = self.optimizer.step(losses.grad_scale())
        return StepResult(losses.report(), grad_norm, skipped.batch_size, 0)

    def _run_global_batch(self, iterators: DataIterators, samples: int, training: bool) -> StepLosses:
        args = self.args
        self.global_batch_size = samples
        has_curriculum = training and args.curriculum_learning
        self.seq_length = args.curriculum_length(self.iteration + 1) if has_curriculum else args.seq_length
        self.mirror_to_args(in_step=training)
        for chunk in self.chunks:
            if chunk.training != training:
                chunk.train(training)
        return run_micro_batches(
            self._timed_forward_step if training and self.timers.level > 1 else self._forward_step,
            self.chunks,
            iterators,
            count=self.num_micro_batches,
            size=self.micro_batch_size,
            seed=args.seed,
            step=self.iteration,
            optimizer=self.optimizer if training else None,
            loss_scale=self.loss_scaler.scale if training else 1.0,
            per_token_loss=args.calculate_per_token_loss,
            curriculum_seqlen=self.seq_length if args.curriculum_learning else None,
            pipeline_state=self.pipeline_state,
        )

    def _timed_forward_step(self, iterator: Any, model: Any) -> Any:
        with self.timers("forward-compute", 2):
            return self._forward_step(iterator, model)

    def _raise_if_diverged(self, result: StepResult) -> None:
        scaler = self.loss_scaler
        self.consecutive_skips = self.consecutive_skips + 1 if result.is_skipped and not scaler.can_decrease else 0
        checks_for_nan = self.args.check_for_nan_in_loss_and_grad and not scaler.is_dynamic
        if checks_for_nan and (result.is_skipped or not result.has_finite_loss):
            hint = "lower --lr, or skip such steps with --no-check-for-nan-in-loss-and-grad"
            raise DivergenceError(f"training diverged at iteration {self.iteration}: {result}; {hint}", result)
        if self.consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
            raise DivergenceError(
                f"training diverged: the gradient was not finite in {self.consecutive_skips} steps in a row, up to "
                f"iteration {self.iteration}, at a loss scale of {scaler.scale}",
                result,
            )
