"""A job's model, optimizer and schedules, and one step of them."""

import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from megac import mpu, optim
from megac.errors import InputError
from megac.nn import Module
from megac.schedules import BatchSchedule, RateSchedule
from megac.training.loss_scale import LossScale
from megac.training.losses import Losses
from megac.training.micro_batches import ForwardStep, run_micro_batches
from megac.training.timers import Timers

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
class Step:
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


class Job:
    """The counters that scripts read live in `args`."""

    optimizer: optim.Optimizer

    def __init__(self, args: Namespace, chunks: list[Module], forward_step: ForwardStep, timers: Timers) -> None:
        self.args, self.chunks, self.timers, self._forward_step = args, chunks, timers, forward_step
        self.batches, self.rates, self.loss_scale = BatchSchedule.of(args), RateSchedule.of(args), LossScale(args)
        self.iteration = 0
        self.scheduled_samples = 0  # of the steps that were not skipped
        self._futile_steps = 0
        args.iteration = args.curr_iteration = 0
        args.consumed_train_samples = args.skipped_train_samples = args.consumed_valid_samples = 0
        args.current_global_batch_size = self.batches.size(0)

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

    def _run(self, iterators: Iterators, samples: int, training: bool) -> Losses:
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
        )

    def evaluate(self, iterators: Iterators, samples: int) -> dict[str, tuple[float, float]]:
        """Each key's sum and count over one global batch."""
        return self._run(iterators, samples, training=False).totals()

    def step(self, iterators: Iterators) -> Step:
        args, optimizer, start = self.args, self.optimizer, time.perf_counter()
        args.curr_iteration, samples = self.iteration, self.batches.size(args.consumed_train_samples)
        optimizer.lr, optimizer.weight_decay = self.learning_rate, self.rates.weight_decay(self.scheduled_samples)
        with self.timers("forward-backward", 1):
            losses = self._run(iterators, samples, training=True)
        with self.timers("optimizer", 1):
            norm = optimizer.step(losses.grad_scale())
        step = Step(losses.report(), norm, samples, time.perf_counter() - start)
        self.iteration += 1
        args.consumed_train_samples += samples
        self.scheduled_samples += 0 if step.is_skipped else samples
        self._stop_if_diverged(step)
        self.loss_scale.update(overflowed=step.is_skipped)
        return step

    def _stop_if_diverged(self, step: Step) -> None:
        self._futile_steps = self._futile_steps + 1 if step.is_skipped and not self.loss_scale.can_fall else 0
        is_checked = self.args.check_for_nan_in_loss_and_grad and not self.loss_scale.adapts
        if is_checked and (step.is_skipped or not step.has_finite_loss):
            found = ", ".join(
                f"{key} is {value}" for key, value in {**step.losses, "grad norm": step.grad_norm}.items()
            )
            raise InputError(
                f"training diverged at iteration {self.iteration}: {found}; "
                "lower --lr, or skip such steps with --no-check-for-nan-in-loss-and-grad"
            )
        if self._futile_steps >= MOST_SKIPS_IN_A_ROW:
            raise InputError(
                f"training diverged: the gradient was not finite in {self._futile_steps} steps in a row, up to "
                f"iteration {self.iteration}, at a loss scale of {self.loss_scale.value}"
            )
