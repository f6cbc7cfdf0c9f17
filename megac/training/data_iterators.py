"""Builds the training, validation and test sets, and a data iterator over them for each model chunk."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeAlias

from megac import mpu
from megac.data.loader import batches
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.training import rank_checks
from megac.training.trainer import DataIterators, Trainer

DatasetsProvider: TypeAlias = Callable[[list[Any]], Sequence[Any]]


def get_train_valid_test_num_samples(trainer: Trainer) -> list[int | None]:
    """The sizes that Megatron asks of the three datasets, plus the training samples that will be skipped. None asks
    for each sample once."""
    args = trainer.args
    steps, eval_samples = trainer.train_iters or 0, args.eval_iters * args.eval_global_batch_size
    if args.train_samples:  # Megatron has no partial last batch, and the validation set's order depends on its size.
        steps = max(steps - 1, trainer.batch_schedule.steps_within(args.train_samples))
    ranges = [
        (first, (last - first + 1) * args.global_batch_size) for first, last in args.skip_train_iteration_range or ()
    ]
    # A resumed job asks for as many samples as the original one did, unless it needs more.
    still_to_skip = sum(samples for first, samples in ranges if first > trainer.iteration)
    skipped = max(sum(samples for _, samples in ranges), trainer.skipped_train_samples + still_to_skip)
    train_samples = (args.train_samples or steps * args.global_batch_size) + skipped
    evaluations = 1
    if args.eval_interval:
        evaluations += max(steps // args.eval_interval - (args.start_eval_at_iter or 0) // args.eval_interval, 0)
    return [train_samples, None if args.full_validation else evaluations * eval_samples, eval_samples]


class DataLoader:
    """Loads one dataset. Every rank knows its length, but only the ranks that built it get iterators."""

    def __init__(self, trainer: Trainer, dataset: Any) -> None:
        self._trainer, self._args, self._dataset, self._chunks = trainer, trainer.args, dataset, len(trainer.chunks)
        self._open_iterators: list[Generator[Any, None, None]] = []
        self._is_external = self._args.dataloader_type == "external"
        local_length = None if dataset is None else 0 if self._is_external else len(dataset)
        lengths = [length for length in mpu.get_world_group().all_gather_object(local_length) if length is not None]
        self.exists, self.num_samples = bool(lengths), min(lengths, default=0)
        # None if the iterators cycle, or are the script's own.
        self.length = min(lengths) if lengths and self._args.dataloader_type == "single" else None
        if self._is_external and dataset is not None:
            self._external = itertools.tee(dataset, self._chunks) if self._chunks > 1 else [iter(dataset)]

    def iterators(self, position: int) -> DataIterators:
        """Closes the previous iterators and opens new ones at a sample. External iterators continue where they are."""
        if self._is_external and self._dataset is not None:
            return self._external
        self.close()
        self._open_iterators = self._open(position)
        return self._or_none(self._open_iterators)

    @contextmanager
    def temporary_iterators(self, position: int, **sampler: Any) -> Iterator[DataIterators]:
        """Opens iterators for a block, without disturbing those in use. Keywords replace those of `batches`."""
        with ExitStack() as stack:
            yield self._or_none([stack.enter_context(closing(each)) for each in self._open(position, **sampler)])

    def _or_none(self, iterators: DataIterators) -> DataIterators:
        return iterators or [None] * self._chunks

    def _open(self, position: int, **sampler: Any) -> list[Generator[Any, None, None]]:
        args = self._args
        sampler = {
            "kind": args.dataloader_type,
            "consumed_samples": position,
            "micro_batch_size": self._trainer.micro_batch_size,
            "data_rank": mpu.get_data_parallel_rank(),
            "data_size": args.data_parallel_size,
            "sharding": args.data_sharding,
            **sampler,
        }
        return [batches(self._dataset, **sampler) for _ in range(0 if self._dataset is None else self._chunks)]

    def close(self) -> None:
        for iterator in self._open_iterators:
            iterator.close()

    @property
    def order_fingerprint(self) -> str:
        """Changes when the order of the samples does. A dataset with no `fingerprint` is described by the flags."""
        args = self._args
        if self._dataset is None or self._is_external:
            return args.dataloader_type
        from_flags = f"{len(self._dataset)} {args.data_path} {args.split} {args.seq_length} {args.seed}"
        order = f"{args.dataloader_type} {getattr(self._dataset, 'fingerprint', from_flags)}"
        if args.dataloader_type == "cyclic":
            order += f" {self._trainer.micro_batch_size} {args.data_parallel_size} {args.data_sharding}"
        return order


class DataLoaders:
    """Calls the script's dataset provider, and checks that the three datasets are long enough for the job."""

    def __init__(self, trainer: Trainer, provider: DatasetsProvider) -> None:
        args, num_samples, datasets = trainer.args, get_train_valid_test_num_samples(trainer), [None, None, None]

        def build() -> None:
            datasets[:] = provider(num_samples)
            if args.dataloader_type == "external" and any(hasattr(dataset, "fingerprint") for dataset in datasets):
                raise InputError("--dataloader-type external needs a script that gives iterators of batches")

        if getattr(provider, "is_distributed", False):
            build()
        else:
            run_on_all_ranks(build if mpu.get_tensor_model_parallel_rank() == 0 else lambda: None)
        self.train, self.valid, self.test = (DataLoader(trainer, dataset) for dataset in datasets)
        rank_checks.compare_datasets(args, datasets)
        if not args.skip_train:
            self._check_training_set(trainer)
        if args.full_validation and not self.valid.num_samples:
            raise InputError("--full-validation needs a validation set of at least one sample; see --split")
        if args.eval_iters and not self.valid.exists and (args.eval_interval or args.skip_train):
            print_rank_0("> there is no validation set, so no validation loss is logged")
        sampled = {"test": self.test} if args.full_validation else {"validation": self.valid, "test": self.test}
        size_flag = "--eval-global-batch-size" if "eval_global_batch_size" in args.given else "--global-batch-size"
        for name, loader in sampled.items():
            if args.eval_iters and loader.length is not None and loader.length < args.eval_global_batch_size:
                raise InputError(
                    f"the {name} set has {loader.length} samples, less than one {size_flag} of "
                    f"{args.eval_global_batch_size}; give it more, or pass --eval-iters 0"
                )

    def close(self) -> None:
        for loader in (self.train, self.valid, self.test):
            loader.close()

    def _check_training_set(self, trainer: Trainer) -> None:
        if not self.train.exists:
            raise InputError("there is no training data: give --data-path with a --split that starts above 0")
        steps_left = max(trainer.train_iters - trainer.iteration, 0)
        end = trainer.end_sample or trainer.batch_schedule.samples_after(steps_left, trainer.consumed_train_samples)
        needed = end + trainer.skipped_train_samples
        if self.train.length is not None and self.train.length < needed:
            raise InputError(
                f"the training set has {self.train.length} samples, but {trainer.train_iters} iterations need "
                f"{needed}; --dataloader-type cyclic runs several epochs"
            )
