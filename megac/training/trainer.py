"""The factor on the loss that keeps fp16 gradients in range.

A job's model, optimizer and schedules, and one step of them.
"""

import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from megac import mpu, optim
from megac.checkpoint import Checkpoint
from megac.core.dtypes import float32
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError
from megac.nn import Module, memory
from megac.optim.schedules import BatchSchedule, LRSchedule
from megac.training.forward_backward import ForwardStep, PipelineState, StepLosses, run_micro_batches
from megac.training.timers import Timers


class LossScale:
    def __init__(self, args: Namespace) -> None:
        self._args, self.adapts = args, args.fp16 and not args.loss_scale
        self.value = float((args.loss_scale or args.initial_loss_scale) if args.fp16 else 1)
        self.clean_steps, self.overflows_left = 0, args.hysteresis

    @property
    def can_fall(self) -> bool:
        return self.adapts and self.value > self._args.min_loss_scale

    def update(self, overflowed: bool) -> None:
        if not self.adapts:
            return
        if overflowed:
            self.clean_steps, self.overflows_left = 0, self.overflows_left - 1
            if self.overflows_left <= 0:
                self.value = max(self.value / 2, self._args.min_loss_scale)
            return
        self.clean_steps += 1
        if self.clean_steps >= self._args.loss_scale_window:
            self.value, self.clean_steps, self.overflows_left = self.value * 2, 0, self._args.hysteresis


ModelProvider: TypeAlias = Callable[..., Module]
Iterators: TypeAlias = Sequence[Iterator[Any] | None]

MOST_SKIPS_IN_A_ROW = 50


def get_model(model_provider: ModelProvider, model_type: Any = None, wrap_with_ddp: bool = True) -> list[Module]:
    """This rank's chunks of the model, one for each virtual stage."""
    chunks = []
    for number in range(mpu.get_virtual_pipeline_model_parallel_world_size() or 1):
        with mpu.virtual_stage(number):
            chunk = model_provider(pre_process=mpu.is_pipeline_first_stage(), post_process=mpu.is_pipeline_last_stage())
        if not isinstance(chunk, Module):
            raise TypeError(f"model_provider returned {type(chunk).__name__}, expected a megac.nn.Module")
        chunks.append(chunk)
    return chunks


@dataclass(frozen=True)
class StepResult:
    """What one step gave. All but `seconds` is the same on every rank."""

    losses: dict[str, float]
    grad_norm: float
    batch_size: int
    seconds: float

    @property
    def is_skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)

    @property
    def has_finite_loss(self) -> bool:
        return all(map(math.isfinite, self.losses.values()))

    def __str__(self) -> str:
        return ", ".join(f"{key} is {value}" for key, value in {**self.losses, "grad norm": self.grad_norm}.items())


class DivergenceError(InputError):
    def __init__(self, message: str, step: StepResult) -> None:
        super().__init__(message)
        self.step = step


class Trainer:
    """The counters that scripts read live in `args`."""

    optimizer: optim.Optimizer

    def __init__(self, args: Namespace, chunks: list[Module], forward_step: ForwardStep, timers: Timers) -> None:
        self.args, self.chunks, self.timers, self._forward_step = args, chunks, timers, forward_step
        self.batches, self.rates, self.loss_scale = (
            BatchSchedule.from_args(args),
            LRSchedule.from_args(args),
            LossScale(args),
        )
        self.pipeline_state = PipelineState()
        self.iteration = 0
        self.scheduled_samples = 0  # of the steps that were not skipped
        self.futile_steps = 0  # skipped in a row, at a loss scale that cannot fall
        self.last_sample: int | None = None  # where a last, smaller batch ends the run
        self.resumed: Checkpoint | None = None
        self.origin: str | None = None  # of a fine-tune
        args.iteration = args.curr_iteration = 0
        args.consumed_train_samples = args.skipped_train_samples = args.consumed_valid_samples = 0
        args.current_global_batch_size = self.batches.size(0)

    def check_memory(self) -> None:
        """By a lower bound, which leaves out the activations. Every rank must call."""
        args, parameters = self.args, {id(p): p for chunk in self.chunks for p in chunk.parameters()}.values()
        size, what = memory.unmaterialized_bytes(parameters), "the weights"
        if not args.skip_train:
            trained = [parameter for parameter in parameters if parameter.requires_grad]
            gradients = 4 * sum(parameter.local_size for parameter in trained)
            masters = 4 * sum(parameter.local_size for parameter in trained if parameter.stored_dtype != float32)
            states = masters + gradients * (1 if args.optimizer == "sgd" else 2)
            by_stage = enumerate((states, gradients, size), 1)
            size = sum(n // (args.data_parallel_size if args.zero_stage >= stage else 1) for stage, n in by_stage)
            what = "the weights, the gradients and the optimizer's state"
        run_on_all_ranks(lambda: memory.require(size, what, "`megac plan --card-gib N` lists the layouts that fit"))

    def make_optimizer(self) -> None:
        args = self.args
        shared = {"clip_grad": args.clip_grad, "zero_stage": args.zero_stage}
        if args.optimizer == "sgd":
            self.optimizer = optim.SGD(self.chunks, momentum=args.sgd_momentum, **shared)
        else:
            betas = args.adam_beta1, args.adam_beta2
            self.optimizer = optim.AdamW(self.chunks, betas=betas, eps=args.adam_eps, **shared)

    @property
    def learning_rate(self) -> float:
        """For the next step."""
        return self.rates.rate(self.scheduled_samples)

    def _timed_forward_step(self, iterator: Any, model: Any) -> Any:
        with self.timers("forward-compute", 2):
            return self._forward_step(iterator, model)

    def _run(self, iterators: Iterators, samples: int, training: bool) -> StepLosses:
        args = self.args
        args.current_global_batch_size = samples
        if getattr(args, "curriculum_learning", False):
            args.curriculum_seqlen = args.curriculum_length(self.iteration + 1) if training else args.seq_length
        for chunk in self.chunks:
            if chunk.training != training:
                chunk.train(training)
        return run_micro_batches(
            self._timed_forward_step if training and self.timers.level > 1 else self._forward_step,
            self.chunks,
            iterators,
            count=samples // (args.micro_batch_size * args.data_parallel_size),
            size=args.micro_batch_size,
            seed=args.seed,
            step=self.iteration,
            optimizer=self.optimizer if training else None,
            loss_scale=self.loss_scale.value if training else 1.0,
            per_token_loss=args.calculate_per_token_loss,
            curriculum_seqlen=args.curriculum_seqlen if getattr(args, "curriculum_learning", False) else None,
            pipeline_state=self.pipeline_state,
        )

    def evaluate(self, iterators: Iterators, samples: int) -> dict[str, tuple[float, float]]:
        """Each key's sum and count over one global batch."""
        return self._run(iterators, samples, training=False).totals()

    def fit_last_micro_batches(self) -> bool:
        """Lowers the micro-batch size if the last, smaller batch needs that, and says whether it did."""
        args, before = self.args, self.args.micro_batch_size
        if self.last_sample is not None:
            left = self.last_sample - args.consumed_train_samples
            if left < self.batches.size(args.consumed_train_samples):
                args.micro_batch_size = math.gcd(before, left // args.data_parallel_size)
        return args.micro_batch_size != before

    def fit_steps_to_samples(self, cuts_last_batch: bool = True) -> None:
        """For a run in samples, whose last batch is cut to end at them.

        A run that began without `cuts_last_batch` keeps its whole batches, unless their size has changed.
        """
        args, batches = self.args, self.batches
        consumed = args.consumed_train_samples
        if args.train_samples is None or not (cuts_last_batch or consumed != batches.samples_after(self.iteration)):
            return
        unit = args.data_parallel_size * (1 if args.dataloader_type == "single" else args.micro_batch_size)
        self.last_sample = consumed + max(args.train_samples - consumed, 0) // unit * unit
        args.train_iters = self.iteration + batches.steps_to_reach(self.last_sample, consumed)

    def rerun(self, iterators: Iterators, skipped: StepResult) -> StepResult:
        """The last step again, on the same weights and dropout masks. The job must not go on afterwards."""
        self.iteration -= 1
        losses = self._run(iterators, skipped.batch_size, training=True)
        self.iteration += 1
        norm = self.optimizer.step(losses.grad_scale())
        return StepResult(losses.report(), norm, skipped.batch_size, 0)

    def step(self, iterators: Iterators) -> StepResult:
        args, optimizer, start = self.args, self.optimizer, time.perf_counter()
        args.curr_iteration, samples = self.iteration, self.batches.size(args.consumed_train_samples)
        if self.last_sample is not None:
            samples = min(samples, self.last_sample - args.consumed_train_samples)
        optimizer.lr, optimizer.weight_decay = self.learning_rate, self.rates.weight_decay(self.scheduled_samples)
        with self.timers("forward-backward", 1):
            losses = self._run(iterators, samples, training=True)
        with self.timers("optimizer", 1):
            norm = optimizer.step(losses.grad_scale())
        step = StepResult(losses.report(), norm, samples, time.perf_counter() - start)
        self.iteration += 1
        args.consumed_train_samples += samples
        self.scheduled_samples += 0 if step.is_skipped else samples
        self._stop_if_diverged(step)
        self.loss_scale.update(overflowed=step.is_skipped)
        return step

    def _stop_if_diverged(self, step: StepResult) -> None:
        self.futile_steps = self.futile_steps + 1 if step.is_skipped and not self.loss_scale.can_fall else 0
        is_checked = self.args.check_for_nan_in_loss_and_grad and not self.loss_scale.adapts
        if is_checked and (step.is_skipped or not step.has_finite_loss):
            cure = "lower --lr, or skip such steps with --no-check-for-nan-in-loss-and-grad"
            raise DivergenceError(f"training diverged at iteration {self.iteration}: {step}; {cure}", step)
        if self.futile_steps >= MOST_SKIPS_IN_A_ROW:
            raise DivergenceError(
                f"training diverged: the gradient was not finite in {self.futile_steps} steps in a row, up to "
                f"iteration {self.iteration}, at a loss scale of {self.loss_scale.value}",
                step,
            )
