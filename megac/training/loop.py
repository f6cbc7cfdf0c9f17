"""The training loop. Each iteration takes a step, logs, evaluates, saves and checks the exit conditions."""

import math
import signal
import threading
import time
from argparse import Namespace
from contextlib import nullcontext
from typing import Any, Self

from megac import mpu
from megac.errors import InputError
from megac.global_vars import print_rank_0, print_rank_last
from megac.training import rank_checks
from megac.training.checkpointing import CheckpointManager, HostRNG, trainer_state
from megac.training.data_iterators import DataLoader, DataLoaders
from megac.training.full_validation import evaluate_every_sample, micro_batch_size
from megac.training.logging import Logger, print_datetime
from megac.training.profiler import Profiler
from megac.training.spikes import SpikeDetector
from megac.training.trainer import DataIterators, DivergenceError, StepResult, Trainer


class ExitConditions:
    """The --exit-... flags. As a context manager, it installs the signal handler."""

    def __init__(self, args: Namespace) -> None:
        self._args, self._start, self._got_signal = args, time.monotonic(), False
        self._signal = signal.Signals[args.exit_signal]

    def __enter__(self) -> Self:
        if self._args.exit_signal_handler:
            if threading.current_thread() is not threading.main_thread():
                raise InputError("--exit-signal-handler works only in the main thread")
            self._previous_handler = signal.signal(self._signal, self._handle_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._args.exit_signal_handler:
            signal.signal(self._signal, self._previous_handler or signal.SIG_DFL)

    def _handle_signal(self, *signal_and_frame: Any) -> None:
        self._got_signal = True

    def exit_reason(self, iteration: int) -> str | None:
        """Why the job should save and exit now, or None. All ranks get the same answer."""
        args = self._args
        if args.exit_signal_handler or args.exit_duration_in_mins:
            local = self._got_signal, (time.monotonic() - self._start) / 60
            got_signal, minutes = map(max, zip(*mpu.get_world_group().all_gather_object(local), strict=True))
            if got_signal:
                return f"exiting program after receiving {args.exit_signal}."
            if args.exit_duration_in_mins and minutes > args.exit_duration_in_mins:
                return f"exiting program after {minutes} minutes"
        if _is_due(iteration, args.exit_interval):
            return f"exiting program at iteration {iteration}"
        return None


def train(
    trainer: Trainer,
    data: DataLoaders,
    logger: Logger,
    exit_conditions: ExitConditions,
    profiler: Profiler,
    checkpoints: CheckpointManager,
) -> bool:
    """Trains until the last iteration or an exit condition. Returns whether no exit condition stopped it."""
    args, host_rng = trainer.args, HostRNG(trainer.args, trainer.resumed_from)
    iterators = data.train.iterators(trainer.data_position)
    spikes = SpikeDetector(args)
    if args.check_weight_hash_across_dp_replicas_interval:
        rank_checks.compare_weights(trainer)
    print_datetime("before the start of training step")
    checkpoints.log_progress("Starting job")
    logger.start_progress_bar()
    exit_reason = None
    while not exit_reason and trainer.iteration < trainer.train_iters:
        iterators = _skip_iteration_ranges(trainer, data.train, iterators)
        if trainer.update_micro_batch_size():
            iterators = data.train.iterators(trainer.data_position)
        try:
            with profiler.step(trainer.iteration + 1):
                result = trainer.train_step(iterators)
        except DivergenceError as error:
            checkpoints.finalize(wait=True)
            diagnosis = _rerun_and_diagnose(trainer, data.train, error.result)
            raise _divergence_error(str(error) + diagnosis, checkpoints) from None
        checkpoints.after_step(result)
        logger.log_step(result)
        if _is_due(trainer.iteration, args.check_weight_hash_across_dp_replicas_interval):
            rank_checks.compare_weights(trainer)
        if args.test_mode:
            rank_checks.compare_qk_norms(trainer)
        for warning in spikes.warnings(result, trainer.iteration):
            with logger.progress.paused():
                print_rank_last(warning)
        if _is_due(trainer.iteration, args.eval_interval) and trainer.iteration >= (args.start_eval_at_iter or 0):
            _validate(trainer, data, logger)

        exit_reason = logger.write_error or exit_conditions.exit_reason(trainer.iteration)
        is_finished = trainer.iteration == trainer.train_iters
        is_last_step = is_finished or bool(exit_reason)
        if report := profiler.report_if_due(trainer.iteration, is_last_step):
            with logger.progress.paused():
                print(report, flush=True)

        should_save = args.save and (is_last_step or _is_due(trainer.iteration, args.save_interval))
        state = trainer_state(trainer, data) | {"log": logger.state(), "rng": host_rng.state()} if should_save else {}
        # Diverged weights must not replace a good checkpoint, or be the result of a run.
        is_suspect = (should_save or is_finished) and not result.has_finite_loss
        has_finite_loss = None
        if is_suspect or (should_save and checkpoints.next_save_deletes):
            with host_rng.preserved():
                has_finite_loss = _weights_give_finite_loss(trainer, data.train, result.batch_size)
        if has_finite_loss is False:
            checkpoints.finalize(wait=True)
            cause = "give a loss that is not finite, and were not saved; lower --lr"
            message = f"training diverged: the weights after iteration {trainer.iteration} {cause}"
            raise _divergence_error(message, checkpoints)
        with logger.progress.paused() if should_save else nullcontext():
            if should_save:
                checkpoints.save(trainer, state)
            if has_finite_loss and is_finished:  # No further step will verify this checkpoint.
                checkpoints.mark_latest_good()
            checkpoints.finalize(wait=is_last_step)
    if logger.write_error:
        raise OSError(logger.write_error + (f"; the job has saved iteration {trainer.iteration}" if args.save else ""))
    with logger.progress.paused():
        print_datetime(exit_reason or "after training is done")
    return not exit_reason


def _is_due(iteration: int, interval: int | None) -> bool:
    return bool(interval and iteration % interval == 0)


def _skip_iteration_ranges(trainer: Trainer, loader: DataLoader, iterators: DataIterators) -> DataIterators:
    """Applies --skip-train-iteration-range, which advances the data but not the iteration or the schedules."""
    for first, last in trainer.args.skip_train_iteration_range or ():
        if first == trainer.iteration + 1:
            samples = (last - first + 1) * trainer.batch_schedule.size(trainer.consumed_train_samples)
            trainer.skipped_train_samples += samples
            print_rank_0(f"skipping the {samples} samples of iterations {first} to {last}")
            iterators = loader.iterators(trainer.data_position)
    return iterators


def evaluate(trainer: Trainer, loader: DataLoader, position: int) -> tuple[dict[str, float], int]:
    """Returns the mean of each reported loss over --eval-iters batches, and the position after them.

    A dataset with fewer batches is evaluated in full. One with too few left starts again from its beginning.
    """
    batch_size, steps = trainer.args.eval_global_batch_size, trainer.args.eval_iters
    if loader.length is not None:
        steps = min(steps, loader.length // batch_size)
        position = position if position + steps * batch_size <= loader.length else 0
    sums: dict[str, float] = {}
    counts: dict[str, float] = {}
    is_given = "eval_micro_batch_size" in trainer.args.given
    with micro_batch_size(trainer, trainer.args.eval_micro_batch_size if is_given else trainer.micro_batch_size):
        iterators = loader.iterators(position)
        for _ in range(steps):
            for key, (total, count) in trainer.eval_step(iterators, batch_size).items():
                sums[key], counts[key] = sums.get(key, 0) + total, counts.get(key, 0) + count
    return {key: total / counts[key] for key, total in sums.items() if counts[key]}, position + steps * batch_size


def _validate(trainer: Trainer, data: DataLoaders, logger: Logger, is_final: bool = False) -> None:
    if trainer.args.full_validation:
        losses = evaluate_every_sample(trainer, data.valid)
    elif trainer.args.eval_iters and data.valid.exists:
        losses, trainer.consumed_valid_samples = evaluate(trainer, data.valid, trainer.consumed_valid_samples)
    else:
        return
    trainer.mirror_to_args()
    logger.log_evaluation(losses, "validation", is_final)


def final_evaluation(trainer: Trainer, data: DataLoaders, logger: Logger) -> None:
    _validate(trainer, data, logger, is_final=True)
    if trainer.args.eval_iters and data.test.exists:
        logger.log_evaluation(evaluate(trainer, data.test, 0)[0], "test", is_final=True)


def _weights_give_finite_loss(trainer: Trainer, loader: DataLoader, batch_size: int) -> bool | None:
    """Tries the last batch and then the first, in case the last is bad. Returns None if the data cannot be reread."""
    if trainer.args.dataloader_type == "external":
        return None
    for position in (trainer.data_position - batch_size, 0):
        with loader.temporary_iterators(position) as iterators:
            if all(math.isfinite(total) for total, _ in trainer.eval_step(iterators, batch_size).values()):
                return True
    return False


def _rerun_and_diagnose(trainer: Trainer, loader: DataLoader, result: StepResult) -> str:
    """Reruns a step that diverged. Steps are deterministic, so a different result points to the hardware."""
    if trainer.args.rerun_mode == "disabled" or trainer.args.dataloader_type == "external" or not result.is_skipped:
        return ""
    with loader.temporary_iterators(trainer.data_position - result.batch_size) as iterators:
        rerun = trainer.rerun_step(iterators, result)
    if repr((rerun.losses, rerun.grad_norm)) == repr((result.losses, result.grad_norm)):  # NaNs are equal as text.
        return ". A rerun of the step gave the same"
    return f". A rerun of the step gave {rerun}: the hardware is at fault, unless the script uses random numbers"


def _divergence_error(message: str, checkpoints: CheckpointManager) -> InputError:
    if checkpoints.last_good:
        message += f". --ckpt-step {checkpoints.last_good} is the last checkpoint known to be good"
    return InputError(message)
