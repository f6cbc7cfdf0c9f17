"""The fade between two multitask folders, which needs the step that will read each sample."""

from argparse import Namespace
from bisect import bisect_right
from collections.abc import Callable

from megac.schedules import BatchSchedule


def _step_ends(args: Namespace, steps: range, trained: int, skipped: int) -> list[int]:
    """The position in the data after each of the steps."""
    batches, skips, ends = BatchSchedule.of(args), args.skip_train_iteration_range or (), []
    for step in steps:
        size = batches.size(trained)
        skipped += size * sum(last - first + 1 for first, last in skips if first == step)
        trained += size
        ends.append(trained + skipped)
    return ends


def chance_of_second(args: Namespace) -> Callable[[int], float]:
    """By training sample. A resumed job counts on from its checkpoint, whatever the batch size was before."""
    start, length = args.multitask_data_transform_steps
    counters = "iteration", "consumed_train_samples", "skipped_train_samples"
    done, trained, skipped = (getattr(args, name, 0) for name in counters)
    last = min(start + length, args.train_iters or 0)
    past = _step_ends(args, range(1, min(done, last) + 1), 0, 0)
    coming = _step_ends(args, range(done + 1, last + 1), trained, skipped)

    def chance(index: int) -> float:
        step = 1 + (bisect_right(past, index) if index < trained + skipped else done + bisect_right(coming, index))
        return 1.0 if step >= start + length else max(step - start, 0) / max(length, 1)

    return chance
