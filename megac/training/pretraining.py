"""`pretrain`: parses the flags, builds the model, the optimizer and the datasets, and runs the training loop."""

import enum
import gc
import random
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from megac import _C, checkpoint, global_vars, mpu
from megac.core.devices import set_device
from megac.core.random import seeded
from megac.distributed import backends
from megac.errors import InputError, reported
from megac.flags.from_checkpoint import find_start_checkpoint
from megac.flags.types import require
from megac.model.placement import embedding_ranks
from megac.nn import Module
from megac.training import checkpointing, loop, rank_checks
from megac.training.config import (
    EmbeddingRanks,
    ExtraArgsProvider,
    PretrainConfigContainer,
    build_chunks,
    check_embedding_ranks,
    parse_job_args,
    print_startup_times,
    start_job,
)
from megac.training.data_iterators import DataLoaders, DatasetsProvider
from megac.training.forward_backward import ForwardStep
from megac.training.logging import Logger, print_job_summary, print_model_summary
from megac.training.optimizers import OptimizerProvider
from megac.training.profiler import Profiler
from megac.training.progress import History
from megac.training.timers import Timers
from megac.training.trainer import ModelProvider, Trainer, get_model

# Megatron's scripts may pass None for these.
_NOT_IMPLEMENTED = (
    *("process_non_loss_data_func", "non_loss_data_func", "get_position_embedding_ranks", "store"),
    *("inprocess_call_wrapper", "p2p_communicator", "pg_collection", "skip_model_parallel_init"),
)


class ModelType(enum.Enum):
    encoder_or_decoder = 1


class Result(NamedTuple):
    model: Any  # this rank's part, in evaluation mode; with an interleaved pipeline, the list of its chunks
    history: History


def pretrain(train_valid_test_dataset_provider: Any, model_provider: Any, *rest: Any, **keywords: Any) -> Result:
    """pretrain(datasets_provider, model_provider, forward_step, extra_args_provider=, args_defaults=, argv=)
    pretrain(config_container, datasets_provider, model_type, forward_step, model_provider=None)

    The first form may have a ModelType before `forward_step`. Without `argv` the flags come from the command line, and
    bad input ends the process with one message; with it, bad input raises InputError.

    The keyword `optimizer_provider` replaces --optimizer. It is called with this rank's model chunks, and the keywords
    of megac's optimizers that the flags give: lr, weight_decay, clip_grad, zero_stage and perhaps precision.
    """
    keywords.pop("model_type", None)
    if rest and not callable(rest[0]):
        if isinstance(train_valid_test_dataset_provider, PretrainConfigContainer):
            rest = rest[1:]
        else:
            keywords |= {"process_non_loss_data_func": rest[2]} if len(rest) > 2 else {}
            rest = (*rest[1:2], *rest[3:])
    for name in _NOT_IMPLEMENTED:
        if keywords.pop(name, None):
            raise TypeError(f"pretrain does not implement {name}")
    run: Callable[..., Result] = _pretrain
    is_command = keywords.get("argv") is None
    if isinstance(container := train_valid_test_dataset_provider, PretrainConfigContainer):
        run, is_command = _pretrain_from_container, container.args.is_from_command_line
    with reported() if is_command else nullcontext():
        try:
            return run(train_valid_test_dataset_provider, model_provider, *rest, **keywords)
        except (KeyboardInterrupt, MemoryError) as error:
            # A notebook keeps the last traceback, whose frames would keep the job's tensors alive.
            error.add_note("Raised in:\n" + "".join(traceback.format_tb(error.__traceback__, limit=-4)))
            raise error.with_traceback(None) from None


def _pretrain(
    train_valid_test_dataset_provider: DatasetsProvider,
    model_provider: ModelProvider,
    forward_step_func: ForwardStep,
    extra_args_provider: ExtraArgsProvider | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    *,
    argv: Sequence[Any] | str | None = None,
    optimizer_provider: OptimizerProvider | None = None,
    get_embedding_ranks: EmbeddingRanks | None = None,
) -> Result:
    args, build = parse_job_args(argv, extra_args_provider, args_defaults), partial(get_model, model_provider)
    return _run(
        args, train_valid_test_dataset_provider, build, forward_step_func, optimizer_provider, get_embedding_ranks
    )


def _pretrain_from_container(
    container: PretrainConfigContainer,
    datasets_provider: DatasetsProvider,
    forward_step_func: ForwardStep,
    model_provider: ModelProvider | None = None,
    *,
    optimizer_provider: OptimizerProvider | None = None,
    get_embedding_ranks: EmbeddingRanks | None = None,
) -> Result:
    args, build = start_job(container), partial(build_chunks, container.model, model_provider)
    return _run(args, datasets_provider, build, forward_step_func, optimizer_provider, get_embedding_ranks)


def _run(
    args: Namespace,
    train_valid_test_dataset_provider: DatasetsProvider,
    build: Callable[[], list[Module]],
    forward_step_func: ForwardStep,
    optimizer_provider: OptimizerProvider | None,
    get_embedding_ranks: EmbeddingRanks | None,
) -> Result:
    _check_training_flags(args)
    timers = Timers(args.timing_log_level, args.timing_log_option)
    with ExitStack() as stack:
        exit_conditions = stack.enter_context(loop.ExitConditions(args))
        stack.enter_context(_initialize_distributed_and_seeds(args))
        stack.enter_context(global_vars.temporarily_set(args=args, tokenizer=args.tokenizer, timers=timers))
        stack.enter_context(checkpointing.lock_save_directory(args))
        start = find_start_checkpoint(args)
        rank_checks.compare_checkpoints(start and start.checkpoint)
        if start:
            args.finetune = not start.resumes
        checkpoints = checkpointing.CheckpointManager(args, start)
        print_job_summary(args, with_flags=args.is_from_command_line and args.print_args)
        profiler = Profiler(args)

        if get_embedding_ranks:
            check_embedding_ranks(get_embedding_ranks, args.model_config)
        chunks = build()
        print_model_summary(chunks)
        trainer = Trainer(args, chunks, forward_step_func, timers, global_vars.current_step_callback())
        trainer.optimizer_provider = optimizer_provider
        stack.enter_context(global_vars.temporarily_set(trainer=trainer))
        trainer.check_memory()
        checkpointing.setup_model_and_optimizer(trainer, start)
        data = stack.enter_context(closing(DataLoaders(trainer, train_valid_test_dataset_provider)))
        checkpointing.warn_if_data_order_changed(trainer, data)

        logger = stack.enter_context(Logger(trainer))
        stack.enter_context(
            global_vars.temporarily_set(tensorboard_writer=logger.tensorboard, wandb_writer=logger.wandb)
        )
        stack.enter_context(_finish_async_save_on_exit())
        print_startup_times()
        if args.skip_train or loop.train(trainer, data, logger, exit_conditions, profiler, checkpoints):
            loop.final_evaluation(trainer, data, logger)
        trainer.gather_exact_weights()
    for chunk in chunks:
        chunk.eval()
    return Result(chunks[0] if len(chunks) == 1 else chunks, logger.history)


def _check_training_flags(args: Namespace) -> None:
    """Checks what only training needs. `megac plan` and the server parse the same flags without it."""
    if args.skip_train:
        return
    require(args, "lr")
    if args.train_iters is None:
        raise InputError("--train-iters or --train-samples must be given")
    if not args.save and args.save_interval and args.save_interval <= args.train_iters:
        raise InputError("--save-interval needs --save, the folder to save in")
    if not args.save and args.exit_signal_handler:
        raise InputError("--exit-signal-handler needs --save, the folder to save in")


@contextmanager
def _initialize_distributed_and_seeds(args: Namespace) -> Iterator[None]:
    """Undoes all of it on exit, except the choice of device: the model that `pretrain` returns lives there."""
    set_device(args.device)
    if _C.memory_stats()["allocated"]:
        gc.collect()  # An earlier job's tensors must not count in this job's peak memory.
    _C.reset_peak_memory()
    rank_checks.compare_flags(backends.init_world(60 * args.distributed_timeout_minutes), args)
    mpu.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        use_tp_pp_dp_mapping=args.use_tp_pp_dp_mapping,
        embedding_stages=embedding_ranks(
            args.model_config, args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size or 1
        ),
        timeout_minutes=args.distributed_timeout_minutes,
    )
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        random.seed(args.seed)
        np.random.seed(args.seed)
        with seeded(args.seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        mpu.destroy_model_parallel()


@contextmanager
def _finish_async_save_on_exit() -> Iterator[None]:
    """Finishing a save is a collective. After an error the other ranks may never join it, so it needs a single rank."""
    try:
        yield
    except BaseException:
        if mpu.get_world_group().size == 1:
            checkpoint.finish_saving()
        raise
    checkpoint.finish_saving()
