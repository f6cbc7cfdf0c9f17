"""The flags of evaluation, stopping, checkpoints and logs."""

from argparse import ArgumentParser, Namespace

from megac.errors import InputError
from megac.flags.types import FlagGroup, mutually_exclusive, nonneg_int, path, pos_float, pos_int64, require


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Evaluation and stopping")
    add.value("--eval-interval", nonneg_int, None, "steps between evaluations; else only at the end")
    add.value("--eval-iters", nonneg_int, 100, "global batches in an evaluation; 0 for none")
    add.switch("--skip-train", "evaluate only")
    add.value("--exit-interval", pos_int64, None, "save and stop at a multiple of this many steps")
    add.value("--exit-duration-in-mins", pos_float, None, "save and stop after this long")
    add.switch("--exit-signal-handler", "save and stop when any rank gets SIGTERM")

    add = FlagGroup(parser, "Checkpoints")
    add.value("--save", path, None, "the folder to save in", metavar="DIR")
    add.value("--save-interval", pos_int64, None, "steps between saves; else only at the end")
    add.value("--save-retain-interval", pos_int64, None, "delete older checkpoints, but for multiples of this")
    add.switch("--async-save", "write the files while training goes on")
    add.switch("--no-save-optim", "save the weights alone")
    add.switch(
        "--no-save-rng", "leave out the states of Python's and NumPy's generators, if the script draws from them"
    )
    add.switch("--overwrite", "replace another run's checkpoints in --save, and its lines in --metrics-file")
    add.value("--load", path, None, "the folder to resume from", metavar="DIR")
    add.value("--ckpt-step", nonneg_int, None, "load this iteration rather than the latest")
    add.switch("--finetune", "load the weights alone, and start at step 0")
    add.value("--pretrained-checkpoint", path, None, "fine-tune from here while --load holds nothing", metavar="DIR")
    add.switch("--no-load-optim", "resume with a fresh optimizer")
    add.switch("--no-load-rng", "do not restore those generators")
    add.switch("--use-checkpoint-args", "take from the checkpoint the model's settings that are not given")
    add.switch("--replace-tokenizer", "accept a tokenizer that gives the checkpoint's ids another meaning")
    add.switch("--exit-on-missing-checkpoint", "never start fresh, even when --load is also --save")
    add.switch(
        "--override-opt_param-scheduler --override-opt-param-scheduler --override-lr-scheduler",
        "where the saved schedule differs, follow the flags",
    )
    add.switch(
        "--use-checkpoint-opt_param-scheduler --use-checkpoint-opt-param-scheduler --use-checkpoint-lr-scheduler",
        "where it differs, follow the checkpoint",
    )

    add = FlagGroup(parser, "Safety checks")
    hashes = "steps between checks that the data ranks hold the same weights"
    add.value("--check-weight-hash-across-dp-replicas-interval", pos_int64, None, hashes)
    rerun = "rerun a step that diverges, and say whether the hardware is at fault"
    add.value("--rerun-mode", ("validate_results", "disabled"), "validate_results", rerun)

    add = FlagGroup(parser, "Logs")
    add.value("--log-interval", pos_int64, 100, "steps between lines")
    add.value("--metrics-file", path, None, "one line of JSON for each logged step", metavar="FILE")
    add.switch("--log-progress", "note each job's start and each checkpoint in progress.txt, in the --save folder")
    add.switch("--log-throughput", "TFLOP/s for each rank, and the share of the card's peak")
    add.switch("--log-params-norm", "the norm of all parameters")
    add.switch("--log-num-zeros-in-grad", "the number of gradient entries that are 0")
    add.value("--timing-log-level", (0, 1, 2), 0, "timers up to this level run; each waits for the device")
    add.value("--timing-log-option", ("max", "minmax", "all"), "minmax", "which ranks' times to print")
    add.value("--tensorboard-dir", path, None, "the folder for TensorBoard's scalars", metavar="DIR")
    add.value("--tensorboard-log-interval", pos_int64, 1, "steps between scalars")
    add.switch("--log-timers-to-tensorboard", "also step time, throughput and the timers")
    add.switch("--log-memory-to-tensorboard", "also the allocator's bytes")
    add.switch("--log-validation-ppl-to-tensorboard", "also the validation perplexity")
    add.switch("--log-world-size-to-tensorboard", "also the number of ranks")
    add.switch("--no-log-loss-scale-to-tensorboard", "leave out the loss scale", "log_loss_scale_to_tensorboard")
    add.switch("--no-log-learnig-rate-to-tensorboard", "leave out the rate", "log_learning_rate_to_tensorboard")

    add = FlagGroup(parser, "Profiling")
    add.switch("--profile", "print a step's time by op, and write a trace for Perfetto")
    add.value("--profile-step-start", nonneg_int, 10, "begin after this many steps")
    add.value("--profile-step-end", nonneg_int, 12, "end after this many")
    add.value("--profile-ranks", nonneg_int, [], "the ranks that do so; else all", nargs="+")
    add.value("--profile-dir", path, "profile", "the folder for the traces", metavar="DIR")


def resolve(args: Namespace) -> None:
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
