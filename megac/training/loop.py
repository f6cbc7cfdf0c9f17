"""Whether to save and stop before the end. All ranks come to the same answer.

The order of things in a run: step, log, evaluate, save, and perhaps stop.
"""

import math
import signal
import threading
import time
from argparse import Namespace
from contextlib import nullcontext
from typing import Any, Self

from megac import mpu
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.training import checkpointing, rank_checks
from megac.training.checkpointing import Generators, SaveFolder
from megac.training.data_iterators import DataLoader, DataLoaders
from megac.training.logging import Log, print_datetime
from megac.training.profiler import Profiler
from megac.training.trainer import DivergenceError, Iterators, StepResult, Trainer


class Stopper:
    def __init__(self, args: Namespace) -> None:
        self._args, self._start, self._was_signalled = args, time.monotonic(), False

    def __enter__(self) -> Self:
        if self._args.exit_signal_handler:
            if threading.current_thread() is not threading.main_thread():
                raise InputError("--exit-signal-handler works only in the main thread")
            self._outer_handler = signal.signal(signal.SIGTERM, self._note_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._args.exit_signal_handler:
            signal.signal(signal.SIGTERM, self._outer_handler or signal.SIG_DFL)

    def _note_signal(self, *signal_and_frame: Any) -> None:
        self._was_signalled = True

    def reason(self, iteration: int) -> str | None:
        args = self._args
        if args.exit_signal_handler or args.exit_duration_in_mins:
            own = self._was_signalled, (time.monotonic() - self._start) / 60
            signalled, minutes = map(max, zip(*mpu.get_world_group().all_gather_object(own), strict=True))
            if signalled:
                return "exiting program after receiving SIGTERM."
            if args.exit_duration_in_mins and minutes > args.exit_duration_in_mins:
                return f"exiting program after {minutes} minutes"
        if args.exit_interval and iteration % args.exit_interval == 0:
            return f"exiting program at iteration {iteration}"
        return None


def _is_due(iteration: int, interval: int | None) -> bool:
    return bool(interval and iteration % interval == 0)


def evaluate(job: Trainer, feed: DataLoader, consumed: int) -> tuple[dict[str, float], int]:
    """Each key's mean, and the new position. A set that is too short is used whole, and one that is spent anew."""
    size, count = job.args.global_batch_size, job.args.eval_iters
    if feed.limit is not None:
        count = min(count, feed.limit // size)
        consumed = consumed if consumed + count * size <= feed.limit else 0
    iterators = feed.iterators(consumed)
    sums: dict[str, float] = {}
    counts: dict[str, float] = {}
    for _ in range(count):
        for key, (total, weight) in job.evaluate(iterators, size).items():
            sums[key], counts[key] = sums.get(key, 0) + total, counts.get(key, 0) + weight
    return {key: total / counts[key] for key, total in sums.items() if counts[key]}, consumed + count * size


def _validate(job: Trainer, feeds: DataLoaders, log: Log, is_final: bool = False) -> None:
    if job.args.eval_iters and feeds.valid.exists:
        losses, job.args.consumed_valid_samples = evaluate(job, feeds.valid, job.args.consumed_valid_samples)
        log.evaluation(losses, "validation", is_final)


def evaluate_at_the_end(job: Trainer, feeds: DataLoaders, log: Log) -> None:
    _validate(job, feeds, log, is_final=True)
    if job.args.eval_iters and feeds.test.exists:
        log.evaluation(evaluate(job, feeds.test, 0)[0], "test", is_final=True)


def _pass_over_data(job: Trainer, feed: DataLoader, iterators: Iterators) -> Iterators:
    """Applies --skip-train-iteration-range, which moves the data on and nothing else."""
    args = job.args
    for first, last in args.skip_train_iteration_range or ():
        if first == job.iteration + 1:
            samples = (last - first + 1) * job.batches.size(args.consumed_train_samples)
            args.skipped_train_samples += samples
            print_rank_0(f"passing over the {samples} samples of iterations {first} to {last}")
            iterators = feed.iterators(checkpointing.data_position(args))
    return iterators


def _are_weights_sound(job: Trainer, feed: DataLoader, step: StepResult) -> bool | None:
    """Whether they give a finite loss on the last batch, or else on the first. None if the data cannot be reread."""
    if job.args.dataloader_type == "external":
        return None
    for position in (checkpointing.data_position(job.args) - step.batch_size, 0):
        with feed.reading_again(position) as iterators:
            if all(math.isfinite(total) for total, _ in job.evaluate(iterators, step.batch_size).values()):
                return True
    return False


def _verdict_of_rerun(job: Trainer, feed: DataLoader, step: StepResult) -> str:
    """A step repeats bit for bit, so another result points to the hardware."""
    if job.args.rerun_mode == "disabled" or job.args.dataloader_type == "external" or not step.is_skipped:
        return ""
    with feed.reading_again(checkpointing.data_position(job.args) - step.batch_size) as iterators:
        again = job.rerun(iterators, step)
    if repr((again.losses, again.grad_norm)) == repr((step.losses, step.grad_norm)):
        return ". A rerun of the step gave the same"
    return f". A rerun of the step gave {again}: the hardware is at fault, unless the script draws at random"


def _diverged(message: str, folder: SaveFolder) -> InputError:
    sound = f". --ckpt-step {folder.last_sound} is the last checkpoint known to be sound" if folder.last_sound else ""
    return InputError(message + sound)


def train(job: Trainer, feeds: DataLoaders, log: Log, stopper: Stopper, profiler: Profiler, folder: SaveFolder) -> bool:
    """Returns whether the run reached its end."""
    args, generators = job.args, Generators(job.args, job.resumed)
    iterators = feeds.train.iterators(checkpointing.data_position(args))
    print_datetime("before the start of training step")
    folder.log_progress("Starting job")
    log.show_progress()
    reason = None
    while not reason and job.iteration < args.train_iters:
        iterators = _pass_over_data(job, feeds.train, iterators)
        if job.fit_last_micro_batches():
            iterators = feeds.train.iterators(checkpointing.data_position(args))
        try:
            with profiler.step(job.iteration + 1):
                step = job.step(iterators)
        except DivergenceError as error:
            folder.tidy(wait=True)
            raise _diverged(str(error) + _verdict_of_rerun(job, feeds.train, error.step), folder) from None
        folder.note_step(step)
        log.step(step)
        if _is_due(job.iteration, args.check_weight_hash_across_dp_replicas_interval):
            rank_checks.compare_weights(job)
        if _is_due(job.iteration, args.eval_interval):
            _validate(job, feeds, log)
        reason = log.failure or stopper.reason(job.iteration)
        is_end = job.iteration == args.train_iters
        is_last = is_end or bool(reason)
        if profile := profiler.report_if_due(job.iteration, is_last):
            with log.progress.aside():
                print(profile, flush=True)
        saves = args.save and (is_last or _is_due(job.iteration, args.save_interval))
        state = checkpointing.state_of(job, feeds) | {"log": log.state(), "rng": generators.state()} if saves else {}
        is_in_doubt = (saves and folder.will_delete) or ((saves or is_end) and not step.has_finite_loss)
        with generators.undisturbed() if is_in_doubt else nullcontext():
            is_sound = _are_weights_sound(job, feeds.train, step) if is_in_doubt else None
        if is_sound is False:
            folder.tidy(wait=True)
            cause = "give a loss that is not finite, and were not saved; lower --lr"
            raise _diverged(f"training diverged: the weights after iteration {job.iteration} {cause}", folder)
        with log.progress.aside() if saves else nullcontext():
            if saves:
                folder.save(job, state)
            if is_sound and is_end:  # no step will follow to show it
                folder.note_sound()
            folder.tidy(wait=is_last)
    if log.failure:
        raise OSError(log.failure + f"; the job has saved iteration {job.iteration}" * bool(args.save))
    with log.progress.aside():
        print_datetime(reason or "after training is done")
    return not reason
