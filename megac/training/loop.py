"""The order of things in a run: step, log, evaluate, save, and perhaps stop."""

import math
from contextlib import nullcontext

from megac.context import print_rank_0
from megac.errors import InputError
from megac.training import agreement, resuming
from megac.training.feeds import Feed, Feeds
from megac.training.generators import Generators
from megac.training.job import DivergenceError, Iterators, Job, Step
from megac.training.log import Log
from megac.training.opening import print_datetime
from megac.training.profiler import Profiler
from megac.training.save_folder import SaveFolder
from megac.training.stopping import Stopper


def _is_due(iteration: int, interval: int | None) -> bool:
    return bool(interval and iteration % interval == 0)


def evaluate(job: Job, feed: Feed, consumed: int) -> tuple[dict[str, float], int]:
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


def _validate(job: Job, feeds: Feeds, log: Log, is_final: bool = False) -> None:
    if job.args.eval_iters and feeds.valid.exists:
        losses, job.args.consumed_valid_samples = evaluate(job, feeds.valid, job.args.consumed_valid_samples)
        log.evaluation(losses, "validation", is_final)


def evaluate_at_the_end(job: Job, feeds: Feeds, log: Log) -> None:
    _validate(job, feeds, log, is_final=True)
    if job.args.eval_iters and feeds.test.exists:
        log.evaluation(evaluate(job, feeds.test, 0)[0], "test", is_final=True)


def _pass_over_data(job: Job, feed: Feed, iterators: Iterators) -> Iterators:
    """Applies --skip-train-iteration-range, which moves the data on and nothing else."""
    args = job.args
    for first, last in args.skip_train_iteration_range or ():
        if first == job.iteration + 1:
            samples = (last - first + 1) * job.batches.size(args.consumed_train_samples)
            args.skipped_train_samples += samples
            print_rank_0(f"passing over the {samples} samples of iterations {first} to {last}")
            iterators = feed.iterators(resuming.data_position(args))
    return iterators


def _are_weights_sound(job: Job, feed: Feed, step: Step) -> bool | None:
    """Whether they give a finite loss on the last batch, or else on the first. None if the data cannot be reread."""
    if job.args.dataloader_type == "external":
        return None
    for position in (resuming.data_position(job.args) - step.batch_size, 0):
        with feed.reading_again(position) as iterators:
            if all(math.isfinite(total) for total, _ in job.evaluate(iterators, step.batch_size).values()):
                return True
    return False


def _verdict_of_rerun(job: Job, feed: Feed, step: Step) -> str:
    """A step repeats bit for bit, so another result points to the hardware."""
    if job.args.rerun_mode == "disabled" or job.args.dataloader_type == "external" or not step.is_skipped:
        return ""
    with feed.reading_again(resuming.data_position(job.args) - step.batch_size) as iterators:
        again = job.rerun(iterators, step)
    if repr((again.losses, again.grad_norm)) == repr((step.losses, step.grad_norm)):
        return ". A rerun of the step gave the same"
    return f". A rerun of the step gave {again}: the hardware is at fault, unless the script draws at random"


def _diverged(message: str, folder: SaveFolder) -> InputError:
    sound = f". --ckpt-step {folder.last_sound} is the last checkpoint known to be sound" if folder.last_sound else ""
    return InputError(message + sound)


def train(job: Job, feeds: Feeds, log: Log, stopper: Stopper, profiler: Profiler, folder: SaveFolder) -> bool:
    """Returns whether the run reached its end."""
    args, generators = job.args, Generators(job.args, job.resumed)
    iterators = feeds.train.iterators(resuming.data_position(args))
    print_datetime("before the start of training step")
    folder.log_progress("Starting job")
    log.show_progress()
    reason = None
    while not reason and job.iteration < args.train_iters:
        iterators = _pass_over_data(job, feeds.train, iterators)
        if job.fit_last_micro_batches():
            iterators = feeds.train.iterators(resuming.data_position(args))
        try:
            with profiler.step(job.iteration + 1):
                step = job.step(iterators)
        except DivergenceError as error:
            folder.tidy(wait=True)
            raise _diverged(str(error) + _verdict_of_rerun(job, feeds.train, error.step), folder) from None
        folder.note_step(step)
        log.step(step)
        if _is_due(job.iteration, args.check_weight_hash_across_dp_replicas_interval):
            agreement.compare_weights(job)
        if _is_due(job.iteration, args.eval_interval):
            _validate(job, feeds, log)
        reason = log.failure or stopper.reason(job.iteration)
        is_end = job.iteration == args.train_iters
        is_last = is_end or bool(reason)
        if profile := profiler.report_if_due(job.iteration, is_last):
            with log.progress.aside():
                print(profile, flush=True)
        saves = args.save and (is_last or _is_due(job.iteration, args.save_interval))
        state = resuming.state_of(job, feeds) | {"log": log.state(), "rng": generators.state()} if saves else {}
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
