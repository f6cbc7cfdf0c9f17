"""Python's and NumPy's global generators, which a script may draw from. megac's own draws have no state to save.

What a checkpoint holds beside its tensors, and starting from one.

A job's --save folder: who may write there, and when an old checkpoint may go.
"""

import os
import random
from argparse import Namespace
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from megac import checkpoint, mpu
from megac.checkpoint import Checkpoint, directories
from megac.checkpoint.directories import lock_directory
from megac.checkpoint.saving import is_saving
from megac.core.typed_json import Count, get_field
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError
from megac.flags.from_checkpoint import Source, is_same_folder, origin
from megac.global_vars import print_rank_0
from megac.model.custom_layers import changed_layers
from megac.optim.schedules import ANNEALS, DECAYS, LRSchedule
from megac.training.data_iterators import DataLoaders
from megac.training.trainer import StepResult, Trainer


def _packed(words: Any) -> str:
    return b64encode(np.asarray(words, "<u4").tobytes()).decode()


def _states() -> dict[str, Any]:
    (version, words, gauss), (kind, keys, *rest) = random.getstate(), np.random.get_state()
    return {"python": [version, _packed(words), gauss], "numpy": [kind, _packed(keys), *rest]}


def _restore(states: dict[str, Any]) -> None:
    (version, words, gauss), (kind, keys, place, has_gauss, cached) = states["python"], states["numpy"]
    random.setstate((version, tuple(np.frombuffer(b64decode(words), "<u4").tolist()), gauss))
    np.random.set_state((kind, np.frombuffer(b64decode(keys), "<u4"), place, has_gauss, cached))


class Generators:
    """Made just before the first step. The states are saved only if some rank has drawn since."""

    def __init__(self, args: Namespace, resumed: Checkpoint | None) -> None:
        self._args, self._at_start, rank = args, _states(), mpu.get_world_group().rank
        if resumed and not args.no_load_rng and (saved := get_field(resumed.state, "rng", list | None, resumed.folder)):
            try:
                _restore(saved[rank % len(saved)])
            except (KeyError, IndexError, TypeError, ValueError, OverflowError):
                raise InputError(f"{resumed.folder}: the generators' states are damaged; pass --no-load-rng") from None

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Around a pass that a job without checkpoints would not run."""
        states = _states()
        yield
        _restore(states)

    def state(self) -> list[dict[str, Any]] | None:
        """One for each rank, or one for all if they are equal. Every rank must call."""
        world, own = mpu.get_world_group(), _states()
        if self._args.no_save_rng or not any(world.all_gather_object(own != self._at_start)):
            return None
        states = world.all_gather_object(own)
        return states[:1] if all(state == own for state in states) else states


_COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
_STYLES = {"lr_decay_style": DECAYS, "lr_wsd_decay_style": tuple(ANNEALS)}
_LOSS_SCALE = {"value": float, "clean_steps": int, "overflows_left": int}


def data_position(args: Namespace) -> int:
    return args.consumed_train_samples + args.skipped_train_samples


def state_of(job: Trainer, feeds: DataLoaders) -> dict[str, Any]:
    args, scale = job.args, job.loss_scale
    return {name: getattr(args, name) for name in _COUNTERS} | {
        "scheduled_samples": job.scheduled_samples,
        "schedule": asdict(job.rates),
        "loss_scale": {name: getattr(scale, name) for name in _LOSS_SCALE} if scale.adapts else None,
        "futile_steps": job.futile_steps,
        "cuts_last_batch": job.last_sample is not None,
        "data_order": feeds.train.order,
        "origin": job.origin,
        "seq_length": args.seq_length,
    }


def _schedule(job: Trainer, source: Checkpoint) -> LRSchedule:
    args, record = job.args, get_field(source.state, "schedule", dict, source.folder)
    saved = {field.name: get_field(record, field.name, field.type, source.folder) for field in fields(LRSchedule)}
    if args.use_checkpoint_opt_param_scheduler:
        for name, value in saved.items():
            if value not in _STYLES.get(name, [value]) or (not isinstance(value, str) and value < 0):
                raise InputError(f"{source.folder}: the schedule's {name} cannot be {value!r:.80}")
        (schedule := LRSchedule(**saved)).check()
        return schedule
    wanted = asdict(job.rates)
    idle = "lr_decay_samples" if job.rates.lr_decay_style == "constant" else None
    changes = [
        f"{name} {old} (not {wanted[name]})" for name, old in saved.items() if name != idle and old != wanted[name]
    ]
    if changes and not (args.override_opt_param_scheduler or args.no_load_optim):
        raise InputError(
            f"the schedule differs from {source.folder}, which has {', '.join(changes)}; pass "
            "--override-opt_param-scheduler to follow the flags, or --use-checkpoint-opt_param-scheduler"
        )
    return job.rates


def _restore_position(job: Trainer, source: Checkpoint) -> None:
    args = job.args
    job.resumed, job.origin = source, get_field(source.state, "origin", str | None, source.folder)
    job.iteration = args.iteration = args.curr_iteration = source.iteration
    vars(args).update({name: get_field(source.state, name, Count, source.folder) for name in _COUNTERS})
    job.scheduled_samples = get_field(source.state, "scheduled_samples", Count, source.folder)
    if args.skip_train:
        args.consumed_valid_samples = 0
        return
    job.rates = _schedule(job, source)
    job.fit_steps_to_samples(bool(get_field(source.state, "cuts_last_batch", bool | None, source.folder)))
    job.futile_steps = get_field(source.state, "futile_steps", int | None, source.folder) or 0
    if job.loss_scale.adapts and (scale := get_field(source.state, "loss_scale", dict | None, source.folder)):
        for name, kind in _LOSS_SCALE.items():
            setattr(job.loss_scale, name, get_field(scale, name, kind, source.folder))
        if job.loss_scale.value <= 0:
            raise InputError(f"{source.folder}: the loss scale is {job.loss_scale.value}, expected a positive number")


def _check_layers(job: Trainer, source: Checkpoint) -> None:
    """Changed layers may have the same parameters as the built-in ones, so the weights would load."""
    if source.changed_layers and not changed_layers(job.chunks):
        raise InputError(
            f"{source.folder} was saved from a model with changes to {source.changed_layers[0]}, and this job's model "
            "is the built-in one: run the script that made it, or pass --finetune. If the changes leave the logits "
            f"alone, delete changed_layers from its {directories.MANIFEST}"
        )


def start(job: Trainer, start_from: Source | None) -> None:
    """Gives the job its weights, its optimizer and its place in the run."""
    args, (source, resumes, is_named) = job.args, start_from or (None, False, True)
    if source and resumes:
        _check_layers(job, source)
        _restore_position(job, source)
        if not is_named and job.iteration >= args.train_iters:  # run again on purpose, perhaps with another script
            raise InputError(
                f"--save {args.save} holds this fine-tune, which has finished: choose another folder, or pass "
                "--overwrite to train it again"
            )
    else:
        job.origin = origin(args, source.folder) if source else None
        job.fit_steps_to_samples()
    shards_first = args.zero_stage == 3 and not args.skip_train  # or each rank would load the whole model
    if shards_first:
        job.make_optimizer()
    if source:
        source.load_weights(job.chunks, finetune=not resumes)
    if not args.skip_train:
        if not shards_first:
            job.make_optimizer()
        if source and resumes and not args.no_load_optim:
            source.load_optimizer(job.optimizer)
    if source:
        print_rank_0(f"  successfully loaded checkpoint from {source.folder.parent} at iteration {job.iteration}")
    elif args.load:
        print_rank_0(f"WARNING: {args.load} holds no checkpoint yet, so this job starts from random weights")


def compare_data(job: Trainer, feeds: DataLoaders) -> None:
    args, source = job.args, job.resumed
    if not source or args.skip_train:
        return
    if source.state.get("data_order") != feeds.train.order:
        print_rank_0(
            f"WARNING: the order of the training data has changed since {source.folder} was saved. Training goes on "
            f"from sample {data_position(args)} of the new order, so some text may be seen again and some never."
        )


def _on_rank_0(action: Callable[[], Any]) -> Any:
    return run_on_all_ranks(action if mpu.get_world_group().rank == 0 else lambda: None)[0]


def check_flags(args: Namespace) -> None:
    """Refuses a job that asks for a save that cannot happen."""
    if args.save or args.skip_train:
        return
    if args.save_interval and args.save_interval <= args.train_iters:
        raise InputError("--save-interval needs --save, the folder to save in")
    if args.exit_signal_handler:
        raise InputError("--exit-signal-handler needs --save, the folder to save in")


@contextmanager
def claimed(args: Namespace) -> Iterator[None]:
    """Keeps other jobs from saving there. Enter it before looking for a checkpoint to resume."""
    with ExitStack() as lock:

        def claim() -> None:
            if Path(args.save).is_dir() and not os.access(args.save, os.W_OK | os.X_OK):
                raise InputError(f"--save {args.save} is not writable")
            lock.enter_context(lock_directory(Path(args.save)))

        if args.save and not args.skip_train:
            _on_rank_0(claim)
        yield


class SaveFolder:
    """Every rank makes the same calls, and rank 0 changes the folder.

    --save-retain-interval deletes a checkpoint only when a newer one is current and its weights are known to be sound.
    """

    def __init__(self, args: Namespace, source: Source | None) -> None:
        self._args, self._path = args, Path(args.save or "")
        self._start: int | None = None  # the iteration that the job loaded from this folder; None is the release
        self._in_the_way: list[int | None] = []  # another run's, or those past the iteration that is resumed
        self._latest: int | None = None  # of this run
        self._latest_is_sound = self._has_moved = self._has_saved = False
        self._expired: list[int] = []
        self._progress: str | None = None  # of the save that has yet to become current
        self.last_sound: int | None = None
        if args.save and not args.skip_train:
            self._look(source)

    def _look(self, source: Source | None) -> None:
        args, path = self._args, self._path
        is_used, found = _on_rank_0(lambda: (checkpoint.exists(path), directories.complete_iterations(path)))
        names = {directories.iteration_folder(path, iteration).name: iteration for iteration in found}
        folder = source.checkpoint.folder if source else None
        is_here = folder and folder.name in names and is_same_folder(folder, path / folder.name)
        if source and folder and is_here and (source.resumes or names[folder.name] is None):
            self._start = start = names[folder.name]
            self._in_the_way = [iteration for iteration in found if (iteration or 0) > (start or 0)]
            if source.resumes:
                self._take_over(source.checkpoint)
            if source.resumes or not self._in_the_way or args.overwrite:
                return
        if is_used and not args.overwrite:
            base = ", and the base model as --pretrained-checkpoint" * args.finetune
            raise InputError(
                f"--save {args.save} holds checkpoints that this job does not resume: to resume them, give it as "
                f"--load too{base}; or choose another folder, or pass --overwrite to replace them"
            )
        if _on_rank_0((path / directories.MANIFEST).exists):
            raise InputError(f"--save {args.save} is one iteration's folder: name the directory that holds it")
        self._in_the_way = found

    def _take_over(self, resumed: checkpoint.Checkpoint) -> None:
        """The checkpoint that a job rolls back to is kept, since the same command may ask for it again."""
        if not is_same_folder(self._args.load, resumed.folder) and self._args.ckpt_step is None:
            self._latest = resumed.iteration
        left = get_field(resumed.state, "expired", list | None, resumed.folder) or []
        self._expired = [n for n in left if type(n) is int and 0 < n < resumed.iteration and self._may_go(n)]

    def log_progress(self, event: str) -> None:
        """For --log-progress. The line starts as Megatron's do."""

        def append() -> None:
            job = f"Job ID: {os.environ.get('SLURM_JOB_ID', '')}\t# GPUs: {self._args.world_size}"
            with (self._path / "progress.txt").open("a") as file:
                file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}\t{job}\t{event}\n")

        if self._args.log_progress and self._args.save:
            _on_rank_0(append)

    def _may_go(self, iteration: int) -> bool:
        return bool(self._args.save_retain_interval and iteration % self._args.save_retain_interval)

    @property
    def will_delete(self) -> bool:
        """Whether the next save is to take the place of another."""
        replaces = self._args.overwrite and self._in_the_way
        return bool(replaces or self._expired or (self._latest and self._may_go(self._latest)))

    def note_step(self, step: StepResult) -> None:
        """The first step after a save that is not skipped has run on the saved weights."""
        if not (step.is_skipped or self._has_moved):
            self._has_moved = True
            if step.has_finite_loss:
                self.note_sound()

    def note_sound(self) -> None:
        self._latest_is_sound, self.last_sound = True, self._latest

    def save(self, job: Trainer, state: dict[str, Any]) -> None:
        args = self._args
        self.tidy(wait=True)
        if self._in_the_way and not args.overwrite:
            aside = _on_rank_0(lambda: directories.roll_back(self._path, self._start, self._in_the_way))
            print_rank_0(f"  the checkpoints past iteration {self._start} are now in {aside}")
            self._in_the_way = []
        if job.iteration in self._in_the_way:
            self._in_the_way.remove(job.iteration)
            _on_rank_0(lambda: self._unlink([job.iteration]))
        self._expired += [self._latest] if self._latest and self._may_go(self._latest) else []
        self._latest, self._latest_is_sound, self._has_moved = job.iteration, False, False
        optimizer, state = None if args.no_save_optim else job.optimizer, state | {"expired": self._expired}
        checkpoint.save(
            args.save, job.iteration, job.chunks, optimizer, state, args.tokenizer, in_background=args.async_save
        )
        self._has_saved = True
        self._progress = f"Saved checkpoint\tIteration: {job.iteration}\tSamples: {args.consumed_train_samples}"

    def _unlink(self, iterations: list[int | None]) -> None:
        """Those that are links. What a link points to belongs to another folder, and no save may go through it."""
        for iteration in iterations:
            if (folder := directories.iteration_folder(self._path, iteration)).is_symlink():
                folder.unlink()

    def tidy(self, wait: bool = False) -> None:
        """Completes a save that ran in the background, and deletes what is no longer needed."""
        checkpoint.finish_saving(wait)
        if is_saving():
            return
        if self._progress:
            self.log_progress(self._progress)
            self._progress = None
        gone: list[int | None] = []
        if self._has_saved:
            gone, self._in_the_way = self._in_the_way, []
        if gone:
            _on_rank_0(lambda: self._unlink(gone))
        if self._latest_is_sound:
            gone, self._expired = [*gone, *self._expired], []
        for iteration in gone if mpu.get_world_group().rank == 0 else ():
            directories.remove_checkpoint(directories.iteration_folder(self._path, iteration))
