"""The flags of a training run: data, batch sizes, schedules, loss scaling, evaluation, checkpoints and logs."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from megac.data.blending import DEFAULT_SPLIT, read_data_list
from megac.errors import InputError
from megac.flags import optimizer
from megac.flags.types import (
    FlagGroup,
    fraction,
    mutually_exclusive,
    nonneg_float,
    nonneg_int,
    path,
    pos_float,
    pos_int,
    pos_int64,
    require,
    seed,
)
from megac.optim.schedules import DECAY_CURVES, LR_DECAY_STYLES, BatchSchedule, LRSchedule


def add_flags(parser: ArgumentParser) -> None:
    _add_data_flags(parser)
    _add_optimization_flags(parser)
    optimizer.add_flags(parser)
    _add_checkpoint_flags(parser)
    _add_logging_flags(parser)


def _add_data_flags(parser: ArgumentParser) -> None:
    add, prefixes = FlagGroup(parser, "Data"), {"nargs": "*", "metavar": "P"}
    add.value("--data-path", str, None, "prefixes of .bin/.idx files; to blend, put a weight before each", **prefixes)
    add.value("--data-args-path", str, None, "a file that holds the value of --data-path", metavar="FILE")
    add.value("--split", str, None, "training, validation and test proportions; default 969,30,1", metavar="A,B,C")
    for split, name in (("train", "training"), ("valid", "validation"), ("test", "test")):
        add.value(f"--{split}-data-path", str, None, f"the {name} data, in place of --data-path", **prefixes)
    add.value("--per-split-data-args-path", str, None, "a JSON file with the three lists of paths", metavar="FILE")
    add.value("--mid-level-dataset-surplus", nonneg_float, 0.005, "fraction of extra samples in each blended dataset")
    add.switch("--mock-data", "train on synthetic tokens, with no data files")
    add.value("--data-cache-path", str, None, "the folder for the dataset index cache", metavar="DIR")
    loaders = "a single pass (the default), shuffled epochs, or the script's own iterators"
    add.value("--dataloader-type", ("single", "cyclic", "external"), None, loaders)
    add.switch("--no-data-sharding", "with the cyclic loader, shuffle across data-parallel ranks", "data_sharding")
    add.switch("--reset-position-ids", "restart the position ids after each end-of-document token")
    add.switch("--reset-attention-mask", "keep attention from crossing an end-of-document token")
    add.switch("--dataloader-inter-document-masking", "reset both at the dataset's sequence boundaries, not at EOD")
    add.switch("--eod-mask-loss", "mask the loss at end-of-document tokens")


def _iteration_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise ArgumentTypeError(f"got {text!r}, expected FIRST-LAST, counted from 1")
    return int(match[1]), int(match[2] or match[1])


def _add_optimization_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Batch size and training length")
    add.value("--micro-batch-size", pos_int, None, "samples in one forward pass on one data-parallel rank (required)")
    accumulation = "samples in a step, by gradient accumulation; default one micro-batch on each data-parallel rank"
    add.value("--global-batch-size", pos_int, None, accumulation)
    ramp = {"nargs": 3, "metavar": ("START", "STEP", "SAMPLES")}
    add.value("--rampup-batch-size", nonneg_int, None, "ramp up the global batch size over the first samples", **ramp)
    schedule = "global batch sizes by consumed tokens, such as '0:768 250B:1536'"
    add.value("--step-batch-size-schedule", str, None, schedule, metavar="TEXT")
    add.value("--train-iters", nonneg_int, None, "total iterations, including those before a resume")
    add.value("--train-samples", nonneg_int, None, "total samples, in place of --train-iters")
    ranges = {"nargs": "+", "metavar": "FIRST-LAST"}
    add.value("--skip-train-iteration-range", _iteration_range, None, "skip the data of these iterations", **ranges)
    add.value("--seed", seed, 1234, "the random seed of the initial weights, dropout and the sample order")

    add = FlagGroup(parser, "Learning rate and weight decay")
    add.value("--lr", nonneg_float, None, "the peak learning rate (required)")
    add.value("--min-lr", nonneg_float, 0.0, "the learning rate at the end of the decay")
    add.value("--lr-decay-style", LR_DECAY_STYLES, "linear", "the learning rate schedule after the warmup")
    add.value("--lr-decay-iters", pos_int64, None, "iterations until --min-lr, warmup included; default all")
    add.value("--lr-decay-samples", pos_int64, None, "--lr-decay-iters in samples")
    add.value("--lr-warmup-iters", nonneg_int, 0, "iterations of linear warmup")
    add.value("--lr-warmup-samples", nonneg_int, 0, "samples of linear warmup")
    add.value("--lr-warmup-fraction", fraction, None, "the warmup as a fraction of the decay's length")
    add.value("--lr-warmup-init", nonneg_float, 0.0, "the learning rate at the start of the warmup")
    add.value("--lr-wsd-decay-iters", pos_int64, None, "iterations in the decay phase of warmup-stable-decay (WSD)")
    add.value("--lr-wsd-decay-samples", pos_int64, None, "samples in WSD's decay phase")
    add.value("--lr-wsd-decay-style", tuple(DECAY_CURVES), "exponential", "the curve of WSD's decay phase")
    add.value("--weight-decay", nonneg_float, 0.01, "weight decay of the parameters with two or more dimensions")
    add.switch("--apply-wd-to-qk-layernorm", "also decay the QK norms' parameters, as Qwen3-Next does")
    add.value("--weight-decay-incr-style", ("constant", "linear", "cosine"), "constant", "the weight decay schedule")
    add.value("--start-weight-decay", nonneg_float, None, "the weight decay at the start of that schedule")
    add.value("--end-weight-decay", nonneg_float, None, "the weight decay at the end of that schedule")

    add = FlagGroup(parser, "Gradient clipping and loss scaling")
    add.value("--clip-grad", nonneg_float, 1.0, "gradient clipping by the global L2 norm; 0 turns it off")
    add.switch("--calculate-per-token-loss", "average the loss over tokens rather than over micro-batches")
    add.value("--loss-scale", pos_float, None, "a static loss scale for --fp16; default dynamic loss scaling")
    add.value("--initial-loss-scale", pos_float, 2**32, "the initial dynamic loss scale")
    add.value("--min-loss-scale", pos_float, 1.0, "the lowest dynamic loss scale")
    add.value("--loss-scale-window", pos_float, 1000, "steps without overflow after which the loss scale doubles")
    add.value("--hysteresis", pos_int, 2, "overflows after which the loss scale starts to halve")
    skip = "skip a step whose loss or gradient is NaN or infinite, instead of stopping"
    add.switch("--no-check-for-nan-in-loss-and-grad", skip, "check_for_nan_in_loss_and_grad")


def _add_checkpoint_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Evaluation and stopping")
    add.value("--eval-interval", nonneg_int, None, "iterations between validations; default only at the end")
    add.value("--eval-iters", nonneg_int, 100, "global batches in an evaluation; 0 turns evaluation off")
    add.value("--start-eval-at-iter", nonneg_int, None, "no validation during training before this iteration")
    add.value("--eval-global-batch-size", pos_int, None, "--global-batch-size for evaluation")
    add.value("--eval-micro-batch-size", pos_int, None, "--micro-batch-size for evaluation")
    add.switch("--full-validation", "a validation reads every sample of its set once, whatever --eval-iters is")
    add.switch("--skip-train", "only evaluate")
    add.value("--exit-interval", pos_int64, None, "save and exit when the iteration is a multiple of this")
    add.value("--exit-duration-in-mins", pos_float, None, "save and exit after this many minutes")
    add.switch("--exit-signal-handler", "save and exit when any rank receives --exit-signal")
    add.value("--exit-signal", ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"), "SIGTERM", "the signal for that")

    add = FlagGroup(parser, "Checkpoints")
    add.value("--save", path, None, "the folder to save checkpoints in", metavar="DIR")
    intervals = "--save-interval --persistent-save-interval"
    add.value(intervals, pos_int64, None, "iterations between checkpoints; default only at the end")
    add.value("--save-retain-interval", pos_int64, None, "delete older checkpoints, except at multiples of this")
    add.switch("--async-save", "write checkpoints in the background while training continues")
    add.switch("--no-save-optim", "do not save the optimizer state")
    add.switch("--no-save-rng", "do not save Python's and NumPy's RNG states, which are saved if the script uses them")
    add.switch("--overwrite", "replace another run's checkpoints in --save, and its lines in --metrics-file")
    add.value("--load", path, None, "the checkpoint folder to resume from", metavar="DIR")
    add.value("--ckpt-step", nonneg_int, None, "load this iteration instead of the latest")
    add.switch("--finetune", "load only the weights, and start at iteration 0")
    add.value("--pretrained-checkpoint", path, None, "fine-tune from here if --load has no checkpoint", metavar="DIR")
    add.switch("--no-load-optim", "do not load the optimizer state")
    add.switch("--no-load-rng", "do not load Python's and NumPy's RNG states")
    add.switch("--use-checkpoint-args", "take the model settings that no flag gives from the checkpoint")
    add.switch("--replace-tokenizer", "accept a tokenizer that gives the checkpoint's token ids another meaning")
    add.switch("--exit-on-missing-checkpoint", "never start from random weights, even if --load is also --save")
    add.switch(
        "--override-opt_param-scheduler --override-opt-param-scheduler --override-lr-scheduler",
        "if the checkpoint has another learning rate schedule, use that of the flags",
    )
    add.switch(
        "--use-checkpoint-opt_param-scheduler --use-checkpoint-opt-param-scheduler --use-checkpoint-lr-scheduler",
        "if the checkpoint has another learning rate schedule, use the checkpoint's",
    )

    add = FlagGroup(parser, "Safety checks")
    hashes = "iterations between checks that the data-parallel replicas have identical weights"
    add.value("--check-weight-hash-across-dp-replicas-interval", pos_int64, None, hashes)
    add.switch("--test-mode", "check after every step that all ranks have identical QK norm weights")
    add.switch("--verify-integrity", "save the SHA-256 of each file of a checkpoint, and check them before loading")
    add.switch("--check-for-spiky-loss", "warn of a loss 10 times the largest of the job's first 100 steps")
    add.switch("--check-for-large-grads", "warn of such a gradient norm")
    rerun = "rerun a step that diverges, and report whether the hardware is at fault"
    add.value("--rerun-mode", ("validate_results", "disabled"), "validate_results", rerun)


def _add_logging_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Logs")
    add.value("--log-interval", pos_int64, 100, "iterations between log lines")
    add.switch("--no-print-args", "do not print the list of arguments at the start", "print_args")
    add.value("--metrics-file", path, None, "append each log line to this file as JSON", metavar="FILE")
    add.switch("--log-progress", "record each job's start and each checkpoint in progress.txt, in the --save folder")
    add.switch("--log-throughput", "log TFLOP/s per GPU, and MFU as the share of the GPU's peak")
    add.switch("--log-params-norm", "log the L2 norm of the parameters")
    add.switch("--log-num-zeros-in-grad", "log the number of zeros in the gradient")
    add.value("--log-memory-interval", pos_int64, None, "iterations between reports of memory; default only the first")
    add.value("--timing-log-level", (0, 1, 2), 0, "run the timers up to this level; each synchronizes the device")
    add.value("--timing-log-option", ("max", "minmax", "all"), "minmax", "which ranks' times to print")
    add.value("--tensorboard-dir", path, None, "the folder for TensorBoard's event files", metavar="DIR")
    add.value("--tensorboard-log-interval", pos_int64, 1, "iterations between writes to TensorBoard and W&B")
    add.switch("--log-timers-to-tensorboard", "also write the iteration time, the throughput and the timers")
    add.switch("--log-memory-to-tensorboard", "also write the allocator's memory statistics")
    add.switch("--log-validation-ppl-to-tensorboard", "also write the validation perplexity")
    add.switch("--log-world-size-to-tensorboard", "also write the world size")
    no_loss_scale = "--no-log-loss-scale-to-tensorboard --disable-log-loss-scale-to-tensorboard"
    add.switch(no_loss_scale, "do not write the loss scale", "log_loss_scale_to_tensorboard")
    misspelled_as_in_megatron = "--no-log-learnig-rate-to-tensorboard"
    add.switch(misspelled_as_in_megatron, "do not write the learning rate", "log_learning_rate_to_tensorboard")
    add.value("--wandb-project", str, "", "log to this project of Weights & Biases (W&B)", metavar="NAME")
    add.value("--wandb-exp-name", str, "", "the name of the W&B run; by default W&B chooses one", metavar="NAME")
    add.value("--wandb-entity", str, None, "the W&B user or team that owns the project", metavar="NAME")
    add.value("--wandb-save-dir", str, "", "the folder for W&B's files; default wandb in --save", metavar="DIR")

    add = FlagGroup(parser, "Profiling")
    add.switch("--profile", "print a step's time by op, and write a trace for Perfetto")
    add.value("--profile-step-start", nonneg_int, 10, "start profiling after this many iterations")
    add.value("--profile-step-end", nonneg_int, 12, "stop profiling after this many iterations")
    add.value("--profile-ranks", nonneg_int, [], "the ranks to profile; default all", nargs="+")
    add.value("--profile-dir", path, "profile", "the folder for the traces", metavar="DIR")


def check_checkpoint_and_profile_flags(args: Namespace) -> None:
    """Runs before the checkpoint is looked for."""
    if args.profile and args.profile_step_end <= args.profile_step_start:
        raise InputError(
            f"--profile-step-end {args.profile_step_end} is not above --profile-step-start {args.profile_step_start}"
        )
    mutually_exclusive(args, "override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler")
    if args.finetune and not (args.load or args.pretrained_checkpoint):
        raise InputError("--finetune needs --load or --pretrained-checkpoint")
    if args.ckpt_step is not None:
        require(args, "load", by="--ckpt-step")
    if args.save_retain_interval:
        require(args, "save_interval", by="--save-retain-interval")
        if args.save_retain_interval % args.save_interval:
            raise InputError(
                f"--save-retain-interval {args.save_retain_interval} is not a multiple of "
                f"--save-interval {args.save_interval}"
            )


def resolve(args: Namespace) -> None:
    _resolve_data(args)
    _check_iterations_or_samples(args)
    _resolve_batch_size(args)
    _resolve_eval_batch_size(args)
    _resolve_weight_decay(args)
    optimizer.resolve(args)
    if args.lr is not None and args.train_iters:
        LRSchedule.from_args(args).check()


def _resolve_data(args: Namespace) -> None:
    for per_split in ("train_data_path", "valid_data_path", "test_data_path", "per_split_data_args_path"):
        mutually_exclusive(args, "mock_data", "data_path", "data_args_path", per_split)
        mutually_exclusive(args, "split", per_split)
    if args.data_args_path:
        args.data_path, args.data_args_path = read_data_list(args.data_args_path), None
    if args.data_path or args.mock_data:
        args.split = args.split or DEFAULT_SPLIT
    args.dataloader_type = args.dataloader_type or "single"


def _check_iterations_or_samples(args: Namespace) -> None:
    """A run is measured either in iterations or in samples."""
    for length in ("lr_decay", "lr_warmup", "lr_wsd_decay", "train"):
        mutually_exclusive(args, "train_iters", f"{length}_samples")
        mutually_exclusive(args, "train_samples", f"{length}_iters")
    mutually_exclusive(args, "train_iters", "rampup_batch_size")
    mutually_exclusive(args, "lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples")


def _resolve_batch_size(args: Namespace) -> None:
    require(args, "micro_batch_size")
    mutually_exclusive(args, "step_batch_size_schedule", "global_batch_size")
    mutually_exclusive(args, "step_batch_size_schedule", "rampup_batch_size")
    if args.step_batch_size_schedule:
        require(args, "seq_length")
    smallest = args.micro_batch_size * args.data_parallel_size
    args.global_batch_size = args.global_batch_size or smallest
    schedule = BatchSchedule.from_args(args)
    args.global_batch_size = schedule.final_size
    if indivisible := schedule.first_size_not_divisible_by(smallest):
        raise InputError(
            f"a --global-batch-size of {indivisible} does not divide by --micro-batch-size {args.micro_batch_size} "
            f"times {args.data_parallel_size} data-parallel ranks"
        )
    if args.train_samples is not None:
        args.train_iters = schedule.steps_within(args.train_samples)
        if args.train_samples and not args.train_iters:
            raise InputError(f"--train-samples {args.train_samples} is less than one batch of {schedule.size(0)}")


def _resolve_eval_batch_size(args: Namespace) -> None:
    size = args.eval_global_batch_size = args.eval_global_batch_size or args.global_batch_size
    micro = args.eval_micro_batch_size = args.eval_micro_batch_size or args.micro_batch_size
    if size % (micro * args.data_parallel_size):
        raise InputError(
            f"an --eval-global-batch-size of {size} does not divide by --eval-micro-batch-size {micro} times "
            f"{args.data_parallel_size} data-parallel ranks"
        )


def _resolve_weight_decay(args: Namespace) -> None:
    if args.weight_decay_incr_style != "constant":
        require(args, "start_weight_decay", "end_weight_decay", by="--weight-decay-incr-style")
    elif args.start_weight_decay is not None or args.end_weight_decay is not None:
        raise InputError("--start-weight-decay and --end-weight-decay need --weight-decay-incr-style linear or cosine")
    else:
        args.start_weight_decay = args.end_weight_decay = args.weight_decay
