"""--full-validation: evaluates every sample of the validation set exactly once, on any layout."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from megac import mpu
from megac.training.data_iterators import DataLoader
from megac.training.trainer import Trainer


@contextmanager
def micro_batch_size(trainer: Trainer, size: int) -> Iterator[None]:
    """Evaluation may have another micro-batch size than training."""
    before, trainer.micro_batch_size = trainer.micro_batch_size, size
    try:
        yield
    finally:
        trainer.micro_batch_size = before


def rounds(samples: int, ranks: int, max_micro_batches: int) -> Iterator[tuple[int, int, int]]:
    """Yields each round's first sample, how many data-parallel ranks get different samples, and its micro-batches.

    All ranks must run equally many micro-batches. So when fewer samples than ranks are left, each sample goes to the
    same number of ranks. That keeps the mean right even if the script averages its loss over the ranks.
    """
    position = 0
    while left := samples - position:
        distinct = next(n for n in range(min(ranks, left), 0, -1) if ranks % n == 0)
        count = min(left // distinct, max_micro_batches)
        yield position, distinct, count
        position += distinct * count


def evaluate_every_sample(trainer: Trainer, loader: DataLoader) -> dict[str, float]:
    """Returns the mean of each reported loss. A micro-batch is one sample, so no batch size changes the result."""
    ranks = trainer.args.data_parallel_size
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    with micro_batch_size(trainer, 1):
        for position, distinct, count in rounds(loader.num_samples, ranks, trainer.args.global_batch_size // ranks):
            rank = mpu.get_data_parallel_rank() % distinct
            with loader.temporary_iterators(position, kind="single", data_rank=rank, data_size=distinct) as iterators:
                for key, (total, weight) in trainer.eval_step(iterators, count * ranks).items():
                    sums[key] += total * distinct / ranks
                    counts[key] += weight * distinct / ranks
    return {key: total / counts[key] for key, total in sums.items() if counts[key]}
