"""What a job reports: a summary at startup, then Megatron's log lines, the history, metrics and scalars."""

import json
import math
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from megac import _C, mpu
from megac.checkpoint import Checkpoint
from megac.checkpoint.metadata import get_model_config
from megac.core.devices import FP8_SPEEDUP, peak_tflops, why_no_cuda
from megac.core.typed_json import Count, get_field
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError, error_message
from megac.global_vars import print_rank_0, print_rank_last
from megac.model import ModelConfig
from megac.model.layer_spec import flops_per_sample, specs_in
from megac.nn import Module
from megac.training import expert_load
from megac.training.progress import History, ProgressBar, progress_bar
from megac.training.trainer import StepResult, Trainer
from megac.training.weights_and_biases import wandb_run

_UNPRINTED_ARGS = "given", "recipe", "model_config", "tokenizer", "is_from_command_line"
_TIMERS = ("forward-backward", "forward-compute", "batch-generator", "optimizer")
# The fields of a log line: the key in the history, the label in the line, and the format. None marks the losses' place.
_LINE_FIELDS = (
    ("consumed samples", "consumed samples", "12d"),
    ("step ms", "elapsed time per iteration (ms)", ".1f"),
    ("tflops", "throughput per GPU (TFLOP/s/GPU)", ".1f"),
    ("learning rate", "learning rate", ".6E"),
    ("global batch size", "global batch size", "5d"),
    None,
    ("max expert load", "max expert load", ".2f"),
    ("dropped tokens", "dropped tokens", ".2%"),
    ("loss scale", "loss scale", ".1f"),
    ("grad norm", "grad norm", ".3f"),
    ("num zeros", "num zeros", ".1f"),
    ("params norm", "params norm", ".3f"),
    ("skipped iterations", "number of skipped iterations", "3d"),
    ("nan iterations", "number of nan iterations", "3d"),
    ("share of peak", "share of peak", ".1%"),
)


def print_datetime(phase: str) -> None:
    print_rank_0(f"[{phase}] datetime: {datetime.now():%Y-%m-%d %H:%M:%S} ")


def _shown_args(args: Namespace) -> dict[str, Any]:
    return {name: x for name, x in sorted(vars(args).items()) if name not in _UNPRINTED_ARGS and not callable(x)}


def print_job_summary(args: Namespace, with_flags: bool) -> None:
    if with_flags:
        lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in _shown_args(args).items()]
        print_rank_0("\n".join([" arguments ".center(59, "-"), *lines, " end of arguments ".center(59, "-")]))
    if args.ignored_flags:
        print_rank_0(f"> these flags have no effect in megac: {', '.join(args.ignored_flags)}")
    if not (args.save or args.skip_train):
        print_rank_0("> no checkpoint is saved, as there is no --save")
    print_rank_0(f"> device: {_C.get_device()} ({_C.describe_device()}), {args.params_dtype.name}")
    if args.fp8:
        print_rank_0(f"> FP8: {args.fp8} format, {args.fp8_recipe} recipe; evaluation runs in bfloat16")
    if args.device == "auto" and _C.get_device() == "cpu":
        print_rank_0(f"> no GPU is used: {why_no_cuda()}")
    context = f"{args.context_parallel_size} context x " * (args.context_parallel_size > 1)
    print_rank_0(
        f"> ranks: {args.world_size} ({args.tensor_model_parallel_size} tensor x {context}"
        f"{args.pipeline_model_parallel_size} pipeline x {args.data_parallel_size} data), ZeRO stage {args.zero_stage}"
    )
    unit = "token" if args.calculate_per_token_loss else "micro-batch (--calculate-per-token-loss weighs tokens)"
    print_rank_0(f"> the loss gives the same weight to each {unit}")
    if padding := args.padded_vocab_size - args.model_config.softmax_vocab_size:
        print_rank_0(f"> {padding} padding rows stay out of the softmax (Megatron's is --padded-vocab-in-softmax)")


def slow_kernels(config: ModelConfig) -> list[str]:
    """A warning for each layer kind that cannot use the device's fastest kernel. The backend says why."""
    warnings = (spec.slow_kernel_warning(config) for spec in specs_in(config.layer_symbols))
    return [warning for warning in warnings if warning]


def print_model_summary(chunks: Sequence[Module]) -> None:
    local_ranks = mpu.get_tensor_model_parallel_rank(), mpu.get_pipeline_model_parallel_rank()
    local_count = sum(parameter.local_size for chunk in chunks for parameter in chunk.parameters())
    for ranks, count in mpu.get_model_parallel_group().all_gather_object((local_ranks, local_count)):
        print_rank_0(f" > number of parameters on (tensor, pipeline) model parallel rank {ranks}: {count}")
    for warning in slow_kernels(config) if (config := get_model_config(list(chunks))) else ():
        print_rank_0(f"WARNING: {warning}")


@dataclass
class IntervalStats:
    """Accumulates the steps since the last log line. A checkpoint stores their losses, but not their times."""

    losses: dict[str, list[float]] = field(default_factory=dict)  # of the steps that were not skipped
    skipped: int = 0
    nans: int = 0
    timed_steps: int = 0
    seconds: float = 0.0
    flops: float = 0.0

    def add(self, result: StepResult, flops: float) -> None:
        for key, loss in result.losses.items():
            self.losses.setdefault(key, []).extend([] if result.is_skipped else [loss])
        self.skipped += result.is_skipped
        self.nans += result.is_skipped and not result.has_finite_loss
        self.timed_steps += 1
        self.seconds += result.seconds
        self.flops += flops

    def mean_losses(self) -> dict[str, float | None]:
        return {key: sum(values) / len(values) if values else None for key, values in self.losses.items()}

    def state(self) -> dict[str, Any]:
        """JSON has no NaN or infinity, so those are stored as strings."""
        losses = {key: [x if math.isfinite(x) else str(x) for x in values] for key, values in self.losses.items()}
        return {"losses": losses, "skipped": self.skipped, "nans": self.nans}

    @staticmethod
    def from_checkpoint(saved: Checkpoint) -> "IntervalStats":
        if (state := get_field(saved.state, "log", dict | None, saved.folder)) is None:
            return IntervalStats()
        losses = get_field(state, "losses", dict[str, list[float | Literal["nan", "inf", "-inf"]]], saved.folder)
        skipped, nans = (get_field(state, key, Count, saved.folder) for key in ("skipped", "nans"))
        return IntervalStats({key: list(map(float, values)) for key, values in losses.items()}, skipped, nans)


class MetricsFile:
    """--metrics-file: one JSON object on each line. With `overwrite`, the first record replaces the old contents."""

    _PREFIX = b'{"iteration": '

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_fifo():  # Opening a FIFO would block until it has a reader, and closing it would end that reader.
            return
        path.open("a").close()
        if self._is_regular_file():
            with path.open("rb") as file:
                start = file.read(len(self._PREFIX))
            if start and start != self._PREFIX:
                raise InputError(f"--metrics-file {path} holds something other than a job's metrics; name another file")

    def _is_regular_file(self) -> bool:
        return self._path.is_file() and str(self._path) not in ("/dev/stdout", "/dev/stderr")

    def append(self, record: Mapping[str, Any]) -> None:
        """If a crash left the last line incomplete, the record starts a new line."""
        finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
        is_regular = self._is_regular_file()
        try:
            with self._path.open(("wb" if self._overwrite else "a+b") if is_regular else "ab") as file:
                is_incomplete = is_regular and file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
                file.write((b"\n" if is_incomplete else b"") + json.dumps(finite).encode() + b"\n")
        except OSError as error:
            error.filename = str(self._path)
            raise
        self._overwrite = False


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 20))


class Logger:
    """Logs steps and evaluations. Every rank keeps the history; only the last rank prints and writes files."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._args, self._stack = trainer, trainer.args, ExitStack()
        self._is_writer, self.history = mpu.get_world_group().is_last, History()
        resumed = trainer.resumed_from
        self._interval = IntervalStats.from_checkpoint(resumed) if resumed else IntervalStats()
        self._metrics: MetricsFile | None = None
        self.tensorboard: Any = None
        self.wandb: Any = None
        self.progress = ProgressBar()
        self.write_error: str | None = None  # why a log file cannot be written; the same on every rank

    def __enter__(self) -> Self:
        with self._stack as opened:
            run_on_all_ranks(self._open_files if self._is_writer else lambda: None)
            self._stack = opened.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _open_files(self) -> None:
        args = self._args
        if args.metrics_file:
            self._metrics = MetricsFile(Path(args.metrics_file), args.overwrite and not self._trainer.resumed_from)
        if args.tensorboard_dir:
            from megac.training.tensorboard import TensorBoardWriter  # tensorboardX is slow to import.

            self.tensorboard = self._stack.enter_context(TensorBoardWriter(args.tensorboard_dir))
        if args.wandb_project:
            self.wandb = self._stack.enter_context(wandb_run(args, _shown_args(args)))

    def state(self) -> dict[str, Any]:
        """What a resumed job needs in order to log the same next line as this one."""
        return self._interval.state()

    def start_progress_bar(self) -> None:
        """The bar stays until the logger is closed, so that a notebook's plot includes the final evaluation."""
        if self._is_writer:
            bar = progress_bar(self._trainer.iteration, self._trainer.train_iters, self.history)
            self.progress = self._stack.enter_context(bar)

    def log_step(self, result: StepResult) -> None:
        args, trainer, iteration = self._args, self._trainer, self._trainer.iteration
        flops = result.batch_size * flops_per_sample(args.model_config, trainer.seq_length, args.padded_vocab_size)
        if tokens := sum(trainer.packed_lengths):
            length = max(round(sum(n * n for n in trainer.packed_lengths) / tokens), 1)  # of the mean token's sequence
            per_token = flops_per_sample(args.model_config, length, args.padded_vocab_size) / length
            flops, trainer.packed_lengths = result.batch_size * trainer.seq_length * per_token, []
        self._interval.add(result, flops)
        self.progress.update(iteration, result.losses)
        ends_interval = iteration % args.log_interval == 0
        prints_line = ends_interval or iteration == 1
        writes_scalars = (args.tensorboard_dir or args.wandb_project) and iteration % args.tensorboard_log_interval == 0
        metrics = self._step_metrics(result) if prints_line or writes_scalars else {}
        if writes_scalars:
            self._add_step_scalars(result, metrics)
        if prints_line:
            with self.progress.paused():
                self._log_interval(metrics, ends_interval)
        elif result.is_skipped:
            with self.progress.paused():
                print_rank_last(f"WARNING: iteration {iteration} was skipped, as its gradient was not finite")
        if iteration == trainer.start_iteration + 1 or iteration % (args.log_memory_interval or math.inf) == 0:
            with self.progress.paused():
                self._report_memory()
        if ends_interval:
            self._interval = IntervalStats()

    def log_evaluation(self, losses: Mapping[str, float], split: str, is_final: bool) -> None:
        iteration = self._trainer.iteration
        self.history.evaluations.append({"iteration": iteration, "split": split, **losses})
        fields = (f"{key} value: {loss:.6E} | {key} PPL: {_perplexity(loss):.6E} | " for key, loss in losses.items())
        line = f" validation loss at iteration {iteration}{f' on {split} set' if is_final else ''} | {''.join(fields)}"
        with self.progress.paused():
            print_rank_last("\n".join(["-" * (len(line) + 1), line, "-" * (len(line) + 1)]))
        for key, loss in losses.items():
            perplexity = _perplexity(loss) if self._args.log_validation_ppl_to_tensorboard else None
            self._add_scalars({f"{key} {split}": loss, f"{key} {split} ppl": perplexity})

    def _step_metrics(self, result: StepResult) -> dict[str, Any]:
        args, trainer = self._args, self._trainer
        metrics = {
            "learning rate": trainer.learning_rate,
            "global batch size": result.batch_size,
            "loss scale": trainer.loss_scaler.scale,
            "grad norm": None if result.is_skipped else result.grad_norm,
        }
        if args.model_config.num_experts:
            metrics |= expert_load.load_metrics(trainer.chunks, bool(args.model_config.moe_expert_capacity_factor))
        if args.log_num_zeros_in_grad:
            metrics["num zeros"] = trainer.optimizer.count_zero_gradients()
        if args.log_params_norm:
            metrics["params norm"] = trainer.optimizer.parameter_norm()
        return metrics

    def _log_interval(self, metrics: Mapping[str, Any], ends_interval: bool) -> None:
        args, trainer, interval, world = self._args, self._trainer, self._interval, mpu.get_world_group()
        local = interval.seconds, _C.memory_stats()["max_allocated"]
        seconds, peak_bytes = map(max, zip(*world.all_gather_object(local), strict=True))
        losses, tflops = interval.mean_losses(), interval.flops / (seconds * args.world_size * 1e12)
        record = {"iteration": trainer.iteration, **losses, **metrics} | {
            "consumed samples": trainer.consumed_train_samples,
            "step ms": 1000 * seconds / interval.timed_steps,
            "peak bytes": peak_bytes,
            "skipped iterations": interval.skipped,
            "nan iterations": interval.nans,
        }
        if args.log_throughput:
            peak = peak_tflops(_C.describe_device(), args.params_dtype) if _C.get_device() == "cuda" else None
            speedup = FP8_SPEEDUP if args.fp8 else 1
            record |= {"tflops": tflops} | ({"share of peak": tflops / (peak * speedup)} if peak else {})
        self.history.append(record)
        print_rank_last(self._format_line(record, list(losses)))
        if args.moe_per_layer_logging and "expert load" in metrics:
            print_rank_last(expert_load.format_loads(metrics["expert load"]))
        timers = trainer.timers
        times = timers.gather(_TIMERS, interval.timed_steps, reset=ends_interval) if timers.level else {}
        if times:
            print_rank_last(timers.format(times))
        if args.log_timers_to_tensorboard:
            slowest = {f"{name}-time": max(by_rank.values()) for name, by_rank in times.items()}
            speed = {"iteration-time": seconds / interval.timed_steps, "throughput": tflops}
            self._add_scalars(speed | slowest, also_by_samples=False)
        if args.metrics_file or args.tensorboard_dir:
            self.write_error = world.all_gather_object(self._write_files(record))[-1]

    def _format_line(self, record: Mapping[str, Any], loss_keys: list[str]) -> str:
        loss_fields = [(key, key, ".6E") for key in loss_keys]
        fields = [each for field in _LINE_FIELDS for each in ([field] if field else loss_fields)]
        text = "".join(
            f" {label}: {record[key]:{spec}} |" for key, label, spec in fields if record.get(key) is not None
        )
        now = f"{datetime.now():%Y-%m-%d %H:%M:%S.%f}"
        return f" [{now}] iteration {record['iteration']:8d}/{self._trainer.train_iters:8d} |{text}"

    def _write_files(self, record: Mapping[str, Any]) -> str | None:
        """Returns an error's message instead of raising it, so that the job can save before it stops."""
        try:
            if self._metrics:
                self._metrics.append(record)
            if self.tensorboard:
                self.tensorboard.flush()
                self.tensorboard.raise_if_failed()
        except OSError as error:
            return error_message(error)
        return None

    def _report_memory(self) -> None:
        stats, names = _C.memory_stats(), ("allocated", "max_allocated", "reserved", "max_reserved")
        sizes = "".join(f" | {name.replace('_', ' ')}: {stats[name] / 2**20:.2f}" for name in names)
        line = f"[Rank {mpu.get_world_group().rank}] (after {self._trainer.iteration} iterations) memory (MB){sizes}"
        print_rank_0("\n".join(mpu.get_model_parallel_group().all_gather_object(line)))

    def _add_scalars(self, scalars: Mapping[str, float | None], also_by_samples: bool = True) -> None:
        iteration, samples = self._trainer.iteration, self._trainer.consumed_train_samples
        finite = {name: value for name, value in scalars.items() if value is not None and math.isfinite(value)}
        if self.wandb:
            self.wandb.log(finite | {"samples vs steps": samples}, iteration)
        for name, value in finite.items() if self.tensorboard else ():
            self.tensorboard.add_scalar(name, value, iteration)
            if also_by_samples:
                self.tensorboard.add_scalar(f"{name} vs samples", value, samples)

    def _add_step_scalars(self, result: StepResult, metrics: Mapping[str, Any]) -> None:
        args = self._args
        scalars = {key.removeprefix("global ").replace(" ", "-"): value for key, value in metrics.items()}
        if (loads := scalars.pop("expert-load", None)) and self.tensorboard:
            expert_load.add_load_histograms(self.tensorboard, loads, self._trainer.iteration)
        if args.moe_per_layer_logging:
            by_layer = {f"moe/{name}_layer_{layer}": loss for (name, layer), loss in result.losses_by_layer.items()}
            self._add_scalars(by_layer, also_by_samples=False)
        if not args.log_loss_scale_to_tensorboard:
            del scalars["loss-scale"]
        if not args.log_learning_rate_to_tensorboard:
            del scalars["learning-rate"]
        if args.log_world_size_to_tensorboard:
            scalars["world-size"] = args.world_size
        self._add_scalars(result.losses | scalars)
        if args.log_memory_to_tensorboard:
            stats, names = _C.memory_stats(), ("reserved", "allocated", "max_allocated")
            sizes = {f"mem-{name.replace('_', '-')}-bytes": stats[name] for name in names}
            self._add_scalars(sizes | {"mem-allocated-count": stats["allocations"]}, also_by_samples=False)
