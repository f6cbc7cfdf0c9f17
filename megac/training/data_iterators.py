"""From the script's three datasets to one iterator of micro-batches for each chunk of the model."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeAlias

from megac import mpu
from megac.data.loader import batches
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.optim.schedules import BatchSchedule
from megac.training import rank_checks
from megac.training.trainer import Iterators

DatasetsProvider: TypeAlias = Callable[[list[int]], Sequence[Any]]


def wanted_samples(args: Namespace) -> list[int]:
    """What Megatron asks of the training, validation and test sets, and the samples that are passed over."""
    steps, evaluation = args.train_iters or 0, args.eval_iters * args.global_batch_size
    if args.train_samples:  # Megatron takes no last, smaller batch, and the validation set's order depends on its size
        steps = max(steps - 1, BatchSchedule.from_args(args).steps_within(args.train_samples))
    ranges = [
        (first, (last - first + 1) * args.global_batch_size) for first, last in args.skip_train_iteration_range or ()
    ]
    ahead = sum(samples for first, samples in ranges if first > args.iteration)
    passed_over = max(sum(samples for _, samples in ranges), args.skipped_train_samples + ahead)  # alike on resuming
    train = (args.train_samples or steps * args.global_batch_size) + passed_over
    return [train, (steps // args.eval_interval + 1 if args.eval_interval else 1) * evaluation, evaluation]


class DataLoader:
    """One dataset. Every rank knows whether it exists and its length, but only those that built it get iterators."""

    def __init__(self, args: Namespace, dataset: Any, chunks: int) -> None:
        self._args, self._dataset, self._chunks = args, dataset, chunks
        self._readers: list[Generator[Any, None, None]] = []
        self._is_external = args.dataloader_type == "external"
        own = None if dataset is None else 0 if self._is_external else len(dataset)
        lengths = [length for length in mpu.get_world_group().all_gather_object(own) if length is not None]
        self.exists = bool(lengths)
        self.limit = min(lengths) if lengths and args.dataloader_type == "single" else None  # None: it never ends
        if self._is_external and dataset is not None:
            self._external = itertools.tee(dataset, chunks) if chunks > 1 else [iter(dataset)]

    def iterators(self, consumed: int) -> Iterators:
        """From a position on, in place of the last ones. The script's own iterators go on from wherever they are."""
        if self._is_external and self._dataset is not None:
            return self._external
        self.close()
        self._readers = self._open(consumed)
        return self._or_none(self._readers)

    @contextmanager
    def reading_again(self, consumed: int) -> Iterator[Iterators]:
        """Iterators beside those in use."""
        with ExitStack() as stack:
            yield self._or_none([stack.enter_context(closing(reader)) for reader in self._open(consumed)])

    def _or_none(self, readers: Iterators) -> Iterators:
        return readers or [None] * self._chunks

    def _open(self, consumed: int) -> list[Generator[Any, None, None]]:
        args = self._args
        return [
            batches(
                self._dataset,
                kind=args.dataloader_type,
                consumed_samples=consumed,
                micro_batch_size=args.micro_batch_size,
                data_rank=mpu.get_data_parallel_rank(),
                data_size=args.data_parallel_size,
                sharding=args.data_sharding,
            )
            for _ in range(0 if self._dataset is None else self._chunks)
        ]

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    @property
    def order(self) -> str:
        """Changes when the order of the samples does. For a dataset with no `fingerprint`, the flags stand in."""
        args = self._args
        if self._dataset is None or self._is_external:
            return args.dataloader_type
        by_flags = f"{len(self._dataset)} {args.data_path} {args.split} {args.seq_length} {args.seed}"
        order = f"{args.dataloader_type} {getattr(self._dataset, 'fingerprint', by_flags)}"
        if args.dataloader_type == "cyclic":
            order += f" {args.micro_batch_size} {args.data_parallel_size} {args.data_sharding}"
        return order


class DataLoaders:
    def __init__(self, args: Namespace, provider: DatasetsProvider, chunks: int, last_sample: int | None) -> None:
        wanted, datasets = wanted_samples(args), [None, None, None]

        def build() -> None:
            datasets[:] = provider(list(wanted))
            if args.dataloader_type == "external" and any(hasattr(dataset, "fingerprint") for dataset in datasets):
                raise InputError("--dataloader-type external needs a script that gives iterators of batches")

        if getattr(provider, "is_distributed", False):
            build()
        else:
            run_on_all_ranks(build if mpu.get_tensor_model_parallel_rank() == 0 else lambda: None)
        self.train, self.valid, self.test = (DataLoader(args, dataset, chunks) for dataset in datasets)
        rank_checks.compare_data(args, datasets)
        if not args.skip_train:
            self._check_training_set(args, last_sample)
        if args.eval_iters and not self.valid.exists and (args.eval_interval or args.skip_train):
            print_rank_0("> there is no validation set, so no validation loss is logged")
        for name, feed in (("validation", self.valid), ("test", self.test)):
            if args.eval_iters and feed.limit is not None and feed.limit < args.global_batch_size:
                raise InputError(
                    f"the {name} set has {feed.limit} samples, less than one --global-batch-size of "
                    f"{args.global_batch_size}; give it more, or pass --eval-iters 0"
                )

    def close(self) -> None:
        for feed in (self.train, self.valid, self.test):
            feed.close()

    def _check_training_set(self, args: Namespace, last_sample: int | None) -> None:
        if not self.train.exists:
            raise InputError("there is no training data: give --data-path with a --split that starts above 0")
        schedule = BatchSchedule.from_args(args)
        ahead = schedule.samples_after(max(args.train_iters - args.iteration, 0), args.consumed_train_samples)
        needed = (last_sample or ahead) + args.skipped_train_samples
        if self.train.limit is not None and self.train.limit < needed:
            raise InputError(
                f"the training set has {self.train.limit} samples, but {args.train_iters} iterations need {needed}; "
                "--dataloader-type cyclic goes over it again"
            )
