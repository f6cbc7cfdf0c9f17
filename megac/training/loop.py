"""The order of things in a run: step, log, evaluate, save, and perhaps stop."""

from megac import checkpoint
from megac.context import print_rank_0
from megac.training import resuming
from megac.training.feeds import Feed, Feeds
from megac.training.job import Iterators, Job
from megac.training.log import Log
from megac.training.opening import print_datetime
from megac.training.profiler import Profiler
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


def train(job: Job, feeds: Feeds, log: Log, stopper: Stopper, profiler: Profiler) -> bool:
    """Returns whether the run reached its end."""
    args, iterators = job.args, feeds.train.iterators(resuming.data_position(job.args))
    print_datetime("before the start of training step")
    log.show_progress()
    reason = None
    while not reason and job.iteration < args.train_iters:
        iterators = _pass_over_data(job, feeds.train, iterators)
        with profiler.step(job.iteration + 1):
            step = job.step(iterators)
        log.step(step)
        if _is_due(job.iteration, args.eval_interval):
            _validate(job, feeds, log)
        reason = stopper.reason(job.iteration)
        is_last = bool(reason) or job.iteration == args.train_iters
        if profile := profiler.report_if_due(job.iteration, is_last):
            with log.progress.aside():
                print(profile, flush=True)
        if args.save and (is_last or _is_due(job.iteration, args.save_interval)):
            with log.progress.aside():
                resuming.save(job, feeds)
        checkpoint.finish_saving(wait=False)
    with log.progress.aside():
        print_datetime(reason or "after training is done")
    return not reason
