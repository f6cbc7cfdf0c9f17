"""The flags of the batch size, the run's length, the schedules and the optimizer."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from megac.errors import InputError
from megac.flags.types import (
    FlagGroup,
    fraction,
    mutually_exclusive,
    nonneg_float,
    nonneg_int,
    pos_float,
    pos_int,
    pos_int64,
    require,
    seed,
)
from megac.optim.schedules import ANNEALS, DECAYS, BatchSchedule, LRSchedule


def _steps(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise ArgumentTypeError(f"got {text!r}, expected FIRST-LAST, counted from 1")
    return int(match[1]), int(match[2] or match[1])


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Batches and length")
    add.value("--micro-batch-size", pos_int, None, "samples in one pass on one data rank (required)")
    add.value("--global-batch-size", pos_int, None, "samples in a step; one micro-batch on each data rank")
    ramp = ("START", "STEP", "SAMPLES")
    add.value("--rampup-batch-size", nonneg_int, None, "grow the batch over the first samples", nargs=3, metavar=ramp)
    add.value("--step-batch-size-schedule", str, None, "sizes by tokens seen: '0:768 250B:1536'", metavar="TEXT")
    add.value("--train-iters", nonneg_int, None, "steps, counted from the start and not from a resumption")
    add.value("--train-samples", nonneg_int, None, "the same in samples")
    skip = "pass over the data of these steps"
    add.value("--skip-train-iteration-range", _steps, None, skip, nargs="+", metavar="FIRST-LAST")
    add.value("--seed", seed, 1234, "decides the initial weights, dropout and the order of samples")

    add = FlagGroup(parser, "Learning rate and weight decay")
    add.value("--lr", nonneg_float, None, "the peak rate (required)")
    add.value("--min-lr", nonneg_float, 0.0, "the floor")
    add.value("--lr-decay-style", DECAYS, "linear", "how the rate falls after the warm-up")
    add.value("--lr-decay-iters", pos_int64, None, "steps until the floor, warm-up included; the whole run")
    add.value("--lr-decay-samples", pos_int64, None, "the same in samples")
    add.value("--lr-warmup-iters", nonneg_int, 0, "steps of linear warm-up")
    add.value("--lr-warmup-samples", nonneg_int, 0, "the same in samples")
    add.value("--lr-warmup-fraction", fraction, None, "the same as a share of the decay's length")
    add.value("--lr-warmup-init", nonneg_float, 0.0, "the rate that the warm-up starts from")
    add.value("--lr-wsd-decay-iters", pos_int64, None, "steps of WSD's last phase")
    add.value("--lr-wsd-decay-samples", pos_int64, None, "the same in samples")
    add.value("--lr-wsd-decay-style", tuple(ANNEALS), "exponential", "its shape")
    add.value("--weight-decay", nonneg_float, 0.01, "on parameters of two or more axes")
    add.value("--weight-decay-incr-style", ("constant", "linear", "cosine"), "constant", "how it changes")
    add.value("--start-weight-decay", nonneg_float, None, "from this")
    add.value("--end-weight-decay", nonneg_float, None, "to this")

    add = FlagGroup(parser, "Optimizer")
    add.value("--optimizer", ("adam", "sgd"), "adam", "adam is AdamW")
    add.value("--adam-beta1", fraction, 0.9, "decay of the first moment")
    add.value("--adam-beta2", fraction, 0.999, "decay of the second moment")
    add.value("--adam-eps", pos_float, 1e-8, "added to the second moment's root")
    add.value("--sgd-momentum", fraction, 0.9, "SGD's momentum")
    add.value("--clip-grad", nonneg_float, 1.0, "the largest norm of all gradients together; 0 for no clipping")
    add.switch("--calculate-per-token-loss", "weigh every token alike, rather than every micro-batch")
    add.value("--loss-scale", pos_float, None, "a fixed loss scale for --fp16; else it adapts")
    add.value("--initial-loss-scale", pos_float, 2**32, "where it starts")
    add.value("--min-loss-scale", pos_float, 1.0, "its floor")
    add.value("--loss-scale-window", pos_float, 1000, "it doubles after this many steps without overflow")
    add.value("--hysteresis", pos_int, 2, "it starts to halve at this many overflows")
    add.switch(
        "--no-check-for-nan-in-loss-and-grad",
        "skip a step whose loss or gradient is not finite, rather than stop",
        "check_for_nan_in_loss_and_grad",
    )


def _resolve_batches(args: Namespace) -> None:
    require(args, "micro_batch_size")
    mutually_exclusive(args, "step_batch_size_schedule", "global_batch_size")
    mutually_exclusive(args, "step_batch_size_schedule", "rampup_batch_size")
    if args.step_batch_size_schedule:
        require(args, "seq_length")
    unit = args.micro_batch_size * args.data_parallel_size
    args.global_batch_size = args.global_batch_size or unit
    batches = BatchSchedule.from_args(args)
    args.global_batch_size = batches.final_size
    if uneven := batches.first_size_not_divisible_by(unit):
        raise InputError(
            f"a --global-batch-size of {uneven} does not divide by --micro-batch-size {args.micro_batch_size} "
            f"times {args.data_parallel_size} data-parallel ranks"
        )
    if args.train_samples is not None:
        args.train_iters = batches.steps_within(args.train_samples)
        if args.train_samples and not args.train_iters:
            raise InputError(f"--train-samples {args.train_samples} is less than one batch of {batches.size(0)}")


def _check_units(args: Namespace) -> None:
    for length in ("lr_decay", "lr_warmup", "lr_wsd_decay", "train"):
        mutually_exclusive(args, "train_iters", f"{length}_samples")
        mutually_exclusive(args, "train_samples", f"{length}_iters")
    mutually_exclusive(args, "train_iters", "rampup_batch_size")
    mutually_exclusive(args, "lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples")


def resolve(args: Namespace) -> None:
    _check_units(args)
    _resolve_batches(args)
    if args.weight_decay_incr_style != "constant":
        require(args, "start_weight_decay", "end_weight_decay", by="--weight-decay-incr-style")
    elif args.start_weight_decay is not None or args.end_weight_decay is not None:
        raise InputError("--start-weight-decay and --end-weight-decay need --weight-decay-incr-style linear or cosine")
    else:
        args.start_weight_decay = args.end_weight_decay = args.weight_decay
    if args.lr is not None and args.train_iters:
        LRSchedule.from_args(args).check()
