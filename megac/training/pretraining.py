"""`pretrain`: from a script's three functions and its flags to a trained model."""

import enum
import gc
import random
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from megac import _C, checkpoint, global_vars, mpu
from megac.core.devices import set_device
from megac.core.random import seeded
from megac.distributed import backends
from megac.errors import InputError, reported
from megac.flags import parse_args
from megac.flags.from_checkpoint import find_source
from megac.flags.types import require
from megac.training import checkpointing, logging, loop, rank_checks
from megac.training.data_iterators import DataLoaders, DatasetsProvider
from megac.training.forward_backward import ForwardStep
from megac.training.logging import Log
from megac.training.loop import Stopper
from megac.training.profiler import Profiler
from megac.training.progress import History
from megac.training.timers import Timers
from megac.training.trainer import ModelProvider, Trainer, get_model


class ModelType(enum.Enum):
    encoder_or_decoder = 1


class Result(NamedTuple):
    model: Any  # this rank's part, in evaluation mode; with interleaving, the list of its chunks
    history: History


def pretrain(
    train_valid_test_dataset_provider: DatasetsProvider, model_provider: ModelProvider, *rest: Any, **keywords: Any
) -> Result:
    """pretrain(datasets_provider, model_provider, forward_step, extra_args_provider=, args_defaults=, argv=)

    Megatron's later form, with a ModelType before `forward_step`, works too. Without `argv` the flags are those of
    the command line, and bad input ends the process with one message; with it, bad input raises InputError.
    """
    keywords.pop("model_type", None)
    if rest and not callable(rest[0]):
        keywords |= {"process_non_loss_data_func": rest[2]} if len(rest) > 2 else {}
        rest = (*rest[1:2], *rest[3:])
    if keywords.pop("process_non_loss_data_func", None) is not None:
        raise TypeError("pretrain does not implement process_non_loss_data_func")
    with reported() if keywords.get("argv") is None else nullcontext():
        try:
            return _pretrain(train_valid_test_dataset_provider, model_provider, *rest, **keywords)
        except (KeyboardInterrupt, MemoryError) as error:
            # A notebook keeps the last traceback, whose frames would keep the job's memory.
            error.add_note("Raised in:\n" + "".join(traceback.format_tb(error.__traceback__, limit=-4)))
            raise error.with_traceback(None) from None


def _pretrain(
    train_valid_test_dataset_provider: DatasetsProvider,
    model_provider: ModelProvider,
    forward_step_func: ForwardStep,
    extra_args_provider: Callable[[ArgumentParser], ArgumentParser | None] | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    *,
    argv: Sequence[Any] | str | None = None,
) -> Result:
    args = parse_args(argv, extra_args_provider, args_defaults)
    if not args.skip_train:
        require(args, "lr")
        if args.train_iters is None:
            raise InputError("--train-iters or --train-samples must be given")
    checkpointing.check_flags(args)
    timers = Timers(args.timing_log_level, args.timing_log_option)
    with ExitStack() as stack:
        stopper = stack.enter_context(Stopper(args))
        stack.enter_context(_ranks_and_seeds(args))
        stack.enter_context(global_vars.temporarily_set(args=args, tokenizer=args.tokenizer, timers=timers))
        stack.enter_context(checkpointing.claimed(args))
        source = find_source(args)
        start = source and (source.checkpoint.folder.name, source.checkpoint.state.get("consumed_train_samples"))
        rank_checks.compare(mpu.get_world_group(), {"the checkpoint to load, with its samples,": start})
        if source:
            args.finetune = not source.resumes
        folder = checkpointing.SaveFolder(args, source)
        logging.print_job_summary(args, with_flags=argv is None)
        profiler = Profiler(args)

        chunks = get_model(model_provider)
        logging.print_model_summary(chunks)
        job = Trainer(args, chunks, forward_step_func, timers)
        job.check_memory()
        checkpointing.start(job, source)
        feeds = DataLoaders(args, train_valid_test_dataset_provider, len(chunks), job.last_sample)
        stack.enter_context(closing(feeds))
        checkpointing.compare_data(job, feeds)

        log = stack.enter_context(Log(job))
        stack.enter_context(global_vars.temporarily_set(tensorboard_writer=log.tensorboard))
        stack.enter_context(_saves_finished())
        if args.skip_train or loop.train(job, feeds, log, stopper, profiler, folder):
            loop.evaluate_at_the_end(job, feeds, log)
    for chunk in chunks:
        chunk.eval()
    return Result(chunks[0] if len(chunks) == 1 else chunks, log.history)


@contextmanager
def _ranks_and_seeds(args: Namespace) -> Iterator[None]:
    """The device stays chosen afterwards, since the model that is returned lives on it."""
    set_device(args.device)
    if _C.memory_stats()["allocated"]:
        gc.collect()  # an earlier job's tensors must not count in this one's peak
    _C.reset_peak_memory()
    rank_checks.compare_flags(backends.init_world(60 * args.distributed_timeout_minutes), args)
    mpu.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        use_tp_pp_dp_mapping=args.use_tp_pp_dp_mapping,
        timeout_minutes=args.distributed_timeout_minutes,
    )
    outside = random.getstate(), np.random.get_state()
    try:
        random.seed(args.seed)
        np.random.seed(args.seed)
        with seeded(args.seed):
            yield
    finally:
        random.setstate(outside[0])
        np.random.set_state(outside[1])
        mpu.destroy_model_parallel()


@contextmanager
def _saves_finished() -> Iterator[None]:
    """After a fault the other ranks may be anywhere, so then only a lone process completes a save in progress."""
    try:
        yield
    except BaseException:
        if mpu.get_world_group().size == 1:
            checkpoint.finish_saving()
        raise
    checkpoint.finish_saving()
