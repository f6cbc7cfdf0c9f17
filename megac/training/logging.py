"""Which of a model's layers miss the GPU's fastest kernels. The back end knows; a job says so before its first step.

What a job says about itself before its first step.

The steps since the last line of the log. A checkpoint keeps their losses, but not their times.

Where a job's numbers go: Megatron's lines, the history, the metrics file, TensorBoard and the progress bar.
"""

import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from megac import _C, mpu
from megac.checkpoint import Checkpoint
from megac.checkpoint.metadata import get_model_config
from megac.core.devices import peak_tflops, why_no_cuda
from megac.core.typed_json import Count, get_field
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError, error_message
from megac.global_vars import print_rank_0, print_rank_last
from megac.model import ModelConfig
from megac.model.layer_spec import flops_per_sample, specs_in
from megac.nn import Module
from megac.training import progress, writers
from megac.training.progress import History
from megac.training.trainer import StepResult, Trainer


def slow_kernels(config: ModelConfig) -> list[str]:
    """One sentence for each kind of layer that is slow on the default device, with the cause and the cure."""
    warnings = (spec.slow_kernel_warning(config) for spec in specs_in(config.hybrid_layer_pattern))
    return [warning for warning in warnings if warning]


_UNSHOWN = "given", "recipe", "model_config", "tokenizer"


def print_datetime(phase: str) -> None:
    print_rank_0(f"[{phase}] datetime: {datetime.now():%Y-%m-%d %H:%M:%S} ")


def print_job_summary(args: Namespace, with_flags: bool) -> None:
    if with_flags:
        shown = (item for item in sorted(vars(args).items()) if item[0] not in _UNSHOWN)
        lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in shown if not callable(value)]
        print_rank_0("\n".join([" arguments ".center(59, "-"), *lines, " end of arguments ".center(59, "-")]))
    if args.ignored_flags:
        print_rank_0(f"> these flags have no effect in megac: {', '.join(args.ignored_flags)}")
    if not (args.save or args.skip_train):
        print_rank_0("> no checkpoint is saved, as there is no --save")
    print_rank_0(f"> device: {_C.get_device()} ({_C.describe_device()}), {args.params_dtype.name}")
    if args.device == "auto" and _C.get_device() == "cpu":
        print_rank_0(f"> no GPU is used: {why_no_cuda()}")
    print_rank_0(
        f"> ranks: {args.world_size} ({args.tensor_model_parallel_size} tensor x {args.pipeline_model_parallel_size} "
        f"pipeline x {args.data_parallel_size} data), ZeRO stage {args.zero_stage}"
    )
    rule = "token" if args.calculate_per_token_loss else "micro-batch (--calculate-per-token-loss weighs tokens)"
    print_rank_0(f"> the loss gives the same weight to each {rule}")
    if padding := args.padded_vocab_size - args.model_config.softmax_vocab_size:
        print_rank_0(f"> {padding} padding rows stay out of the softmax (Megatron's is --padded-vocab-in-softmax)")


def print_model_summary(chunks: Sequence[Module]) -> None:
    place = mpu.get_tensor_model_parallel_rank(), mpu.get_pipeline_model_parallel_rank()
    count = sum(parameter.local_size for chunk in chunks for parameter in chunk.parameters())
    for place_of_rank, count_of_rank in mpu.get_model_parallel_group().all_gather_object((place, count)):
        print_rank_0(
            f" > number of parameters on (tensor, pipeline) model parallel rank {place_of_rank}: {count_of_rank}"
        )
    for sentence in slow_kernels(config) if (config := get_model_config(list(chunks))) else ():
        print_rank_0(f"WARNING: {sentence}")


@dataclass
class Interval:
    losses: dict[str, list[float]] = field(default_factory=dict)  # of the steps that were not skipped
    skipped: int = 0
    nans: int = 0
    timed_steps: int = 0
    seconds: float = 0.0
    flops: float = 0.0

    def add(self, step: StepResult, flops: float) -> None:
        for key, loss in step.losses.items():
            self.losses.setdefault(key, []).extend([] if step.is_skipped else [loss])
        self.skipped += step.is_skipped
        self.nans += step.is_skipped and not step.has_finite_loss
        self.timed_steps += 1
        self.seconds += step.seconds
        self.flops += flops

    def mean_losses(self) -> dict[str, float | None]:
        return {key: sum(each) / len(each) if each else None for key, each in self.losses.items()}

    def state(self) -> dict[str, Any]:
        """JSON has no number that is not finite, so those are text."""
        losses = {key: [x if math.isfinite(x) else str(x) for x in each] for key, each in self.losses.items()}
        return {"losses": losses, "skipped": self.skipped, "nans": self.nans}

    @staticmethod
    def saved_in(saved: Checkpoint) -> "Interval":
        if (state := get_field(saved.state, "log", dict | None, saved.folder)) is None:
            return Interval()
        counts = get_field(state, "skipped", Count, saved.folder), get_field(state, "nans", Count, saved.folder)
        try:
            return Interval({key: list(map(float, each)) for key, each in state["losses"].items()}, *counts)
        except (KeyError, AttributeError, TypeError, ValueError, OverflowError):
            raise InputError(f"{saved.folder}: the losses of the log's interval are damaged") from None


_TIMERS = ("forward-backward", "forward-compute", "batch-generator", "optimizer")
# The fields of a line: the record's key, the line's name for it, and its format. None stands for the losses.
_FIELDS = (
    ("consumed samples", "consumed samples", "12d"),
    ("step ms", "elapsed time per iteration (ms)", ".1f"),
    ("tflops", "throughput per GPU (TFLOP/s/GPU)", ".1f"),
    ("learning rate", "learning rate", ".6E"),
    ("global batch size", "global batch size", "5d"),
    None,
    ("loss scale", "loss scale", ".1f"),
    ("grad norm", "grad norm", ".3f"),
    ("num zeros", "num zeros", ".1f"),
    ("params norm", "params norm", ".3f"),
    ("skipped iterations", "number of skipped iterations", "3d"),
    ("nan iterations", "number of nan iterations", "3d"),
    ("share of peak", "share of peak", ".1%"),
)


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 20))


class Log:
    """Every rank keeps the history, and the last one writes."""

    def __init__(self, job: Trainer) -> None:
        self._job, self._args, self._stack = job, job.args, ExitStack()
        self._is_writer, self.history = mpu.get_world_group().is_last, History()
        self._interval = Interval.saved_in(job.resumed) if job.resumed else Interval()
        self._overwrites = job.args.overwrite and not job.resumed
        self.failure: str | None = None  # why a file cannot be written; the same on every rank
        self.tensorboard: Any = None
        self.progress = progress.Progress()

    def __enter__(self) -> Self:
        with self._stack as opened:
            run_on_all_ranks(self._open if self._is_writer else lambda: None)
            self._stack = opened.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _open(self) -> None:
        args = self._args
        if args.metrics_file:
            writers.prepare(Path(args.metrics_file))
        if args.tensorboard_dir:
            from megac.training.writers import Writer

            self.tensorboard = self._stack.enter_context(Writer(args.tensorboard_dir))

    def state(self) -> dict[str, Any]:
        """What a resumed job needs, to log the line that this one would."""
        return self._interval.state()

    def show_progress(self) -> None:
        """From now until the log is closed, so that a notebook's plot gets the last evaluation."""
        if self._is_writer:
            shown = progress.shown(self._job.iteration, self._args.train_iters, self.history)
            self.progress = self._stack.enter_context(shown)

    def step(self, step: StepResult) -> None:
        args, iteration = self._args, self._job.iteration
        length = args.curriculum_seqlen if getattr(args, "curriculum_learning", False) else args.seq_length
        self._interval.add(step, step.batch_size * flops_per_sample(args.model_config, length, args.padded_vocab_size))
        ends_interval, is_first = iteration % args.log_interval == 0, iteration == 1
        is_plotted = args.tensorboard_dir and iteration % args.tensorboard_log_interval == 0
        self.progress.step(iteration, step.losses)
        state = self._state_after(step) if ends_interval or is_first or is_plotted else {}
        if is_plotted:
            self._plot_step(step, state)
        if ends_interval or is_first:
            with self.progress.aside():
                self._write(state, ends_interval)
        elif step.is_skipped:
            with self.progress.aside():
                print_rank_last(f"WARNING: iteration {iteration} was skipped, as its gradient was not finite")
        if iteration == args.iteration + 1:
            with self.progress.aside():
                self._print_memory()
        if ends_interval:
            self._interval = Interval()

    def _state_after(self, step: StepResult) -> dict[str, Any]:
        args, job = self._args, self._job
        state = {
            "learning rate": job.learning_rate,
            "global batch size": step.batch_size,
            "loss scale": job.loss_scale.value,
            "grad norm": None if step.is_skipped else step.grad_norm,
        }
        if args.log_num_zeros_in_grad:
            state["num zeros"] = job.optimizer.count_zero_gradients()
        if args.log_params_norm:
            state["params norm"] = job.optimizer.parameter_norm()
        return state

    def _write(self, state: Mapping[str, Any], ends_interval: bool) -> None:
        args, job, interval = self._args, self._job, self._interval
        own = interval.seconds, _C.memory_stats()["max_allocated"]
        seconds, peak_bytes = map(max, zip(*mpu.get_world_group().all_gather_object(own), strict=True))
        losses, tflops = interval.mean_losses(), interval.flops / (seconds * args.world_size * 1e12)
        record = {"iteration": job.iteration, **losses, **state} | {
            "consumed samples": args.consumed_train_samples,
            "step ms": 1000 * seconds / interval.timed_steps,
            "peak bytes": peak_bytes,
            "skipped iterations": interval.skipped,
            "nan iterations": interval.nans,
        }
        if args.log_throughput:
            peak = peak_tflops(_C.describe_device(), args.params_dtype) if _C.get_device() == "cuda" else None
            record |= {"tflops": tflops} | ({"share of peak": tflops / peak} if peak else {})
        self.history.append(record)
        print_rank_last(self._line(record, list(losses)))
        times = job.timers.gather(_TIMERS, interval.timed_steps, reset=ends_interval) if job.timers.level else {}
        if times:
            print_rank_last(job.timers.table(times))
        if args.log_timers_to_tensorboard:
            slowest = {f"{name}-time": max(of_ranks.values()) for name, of_ranks in times.items()}
            speed = {"iteration-time": seconds / interval.timed_steps, "throughput": tflops}
            self._plot(speed | slowest, by_samples=False)
        if args.metrics_file or args.tensorboard_dir:
            self.failure = mpu.get_world_group().all_gather_object(self._store(record) if self._is_writer else None)[-1]

    def _store(self, record: Mapping[str, Any]) -> str | None:
        """Returns what went wrong, so that the job can save before it stops."""
        try:
            if self._args.metrics_file:
                writers.append(Path(self._args.metrics_file), record, overwrite=self._overwrites)
                self._overwrites = False
        except OSError as error:
            return error_message(error)
        if not self.tensorboard:
            return None
        self.tensorboard.flush()
        return self.tensorboard.events.error and error_message(self.tensorboard.events.error)

    def _line(self, record: Mapping[str, Any], loss_keys: list[str]) -> str:
        fields = [each for field in _FIELDS for each in ([field] if field else [(k, k, ".6E") for k in loss_keys])]
        shown = "".join(f" {name}: {record[key]:{form}} |" for key, name, form in fields if record.get(key) is not None)
        now = f"{datetime.now():%Y-%m-%d %H:%M:%S.%f}"
        return f" [{now}] iteration {record['iteration']:8d}/{self._args.train_iters:8d} |{shown}"

    def _print_memory(self) -> None:
        stats, names = _C.memory_stats(), ("allocated", "max_allocated", "reserved", "max_reserved")
        sizes = "".join(f" | {name.replace('_', ' ')}: {stats[name] / 2**20:.2f}" for name in names)
        line = f"[Rank {mpu.get_world_group().rank}] (after {self._job.iteration} iterations) memory (MB){sizes}"
        print_rank_0("\n".join(mpu.get_model_parallel_group().all_gather_object(line)))

    def _plot(self, scalars: Mapping[str, float | None], by_samples: bool = True) -> None:
        for name, value in scalars.items() if self.tensorboard else ():
            if value is not None and math.isfinite(value):
                self.tensorboard.add_scalar(name, value, self._job.iteration)
                if by_samples:
                    self.tensorboard.add_scalar(f"{name} vs samples", value, self._args.consumed_train_samples)

    def _plot_step(self, step: StepResult, state: Mapping[str, Any]) -> None:
        args = self._args
        scalars = {key.removeprefix("global ").replace(" ", "-"): value for key, value in state.items()}
        if not args.log_loss_scale_to_tensorboard:
            del scalars["loss-scale"]
        if not args.log_learning_rate_to_tensorboard:
            del scalars["learning-rate"]
        self._plot(
            step.losses | scalars | {"world-size": args.world_size if args.log_world_size_to_tensorboard else None}
        )
        if args.log_memory_to_tensorboard:
            stats = _C.memory_stats()
            sizes = {
                f"mem-{key.replace('_', '-')}-bytes": stats[key] for key in ("reserved", "allocated", "max_allocated")
            }
            self._plot(sizes | {"mem-allocated-count": stats["allocations"]}, by_samples=False)

    def evaluation(self, losses: Mapping[str, float], split: str, is_final: bool) -> None:
        iteration = self._job.iteration
        self.history.evaluations.append({"iteration": iteration, "split": split, **losses})
        fields = (f"{key} value: {loss:.6E} | {key} PPL: {_perplexity(loss):.6E} | " for key, loss in losses.items())
        line = f" validation loss at iteration {iteration}{f' on {split} set' * is_final} | {''.join(fields)}"
        with self.progress.aside():
            print_rank_last("\n".join(["-" * (len(line) + 1), line, "-" * (len(line) + 1)]))
        for key, loss in losses.items():
            perplexity = _perplexity(loss) if self._args.log_validation_ppl_to_tensorboard else None
            self._plot({f"{key} {split}": loss, f"{key} {split} ppl": perplexity})
