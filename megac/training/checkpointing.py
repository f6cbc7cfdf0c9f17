"""Checkpointing in a training job: the Trainer's saved state, resuming from it, and managing the --save directory.

`megac.checkpoint` reads and writes the files.
"""

import os
import random
from argparse import Namespace
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from megac import checkpoint, mpu
from megac.checkpoint import Checkpoint, data_flags, directories
from megac.checkpoint.directories import lock_directory
from megac.checkpoint.saving import is_saving
from megac.core.typed_json import Count, get_field
from megac.distributed.comm import run_on_rank_0
from megac.errors import InputError
from megac.flags.from_checkpoint import StartCheckpoint, finetune_id, is_same_folder
from megac.global_vars import print_rank_0
from megac.model.custom_layers import changed_layers
from megac.optim.schedules import DECAY_CURVES, LR_DECAY_STYLES, LRSchedule
from megac.training.data_iterators import DataLoaders
from megac.training.trainer import StepResult, Trainer

_COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples", "scheduled_samples")
_SCHEDULE_CHOICES = {"lr_decay_style": LR_DECAY_STYLES, "lr_wsd_decay_style": tuple(DECAY_CURVES)}


def trainer_state(trainer: Trainer, data: DataLoaders) -> dict[str, Any]:
    """What a checkpoint stores beside its tensors. The keys are part of the checkpoint format."""
    scaler = trainer.loss_scaler
    scale = {"value": scaler.scale, "clean_steps": scaler.growth_tracker, "overflows_left": scaler.hysteresis_tracker}
    return {name: getattr(trainer, name) for name in _COUNTERS} | {
        "schedule": asdict(trainer.lr_schedule),
        "loss_scale": scale if scaler.is_dynamic else None,
        "futile_steps": trainer.consecutive_skips,
        "cuts_last_batch": trainer.end_sample is not None,
        "data_order": data.train.order_fingerprint,
        "origin": trainer.finetune_id,
        "seq_length": trainer.args.seq_length,
    }


def _load_trainer_state(trainer: Trainer, saved: Checkpoint) -> None:
    state, where, scaler = saved.state, saved.folder, trainer.loss_scaler
    trainer.resumed_from, trainer.finetune_id = saved, get_field(state, "origin", str | None, where)
    trainer.iteration = trainer.start_iteration = saved.iteration
    for name in _COUNTERS:
        setattr(trainer, name, get_field(state, name, Count, where))
    if trainer.args.skip_train:
        trainer.consumed_valid_samples = 0
        return
    trainer.lr_schedule = _choose_lr_schedule(trainer, saved)
    trainer.update_train_iters(get_field(state, "cuts_last_batch", bool, where, default=False))
    trainer.consecutive_skips = get_field(state, "futile_steps", int, where, default=0)
    if scaler.is_dynamic and (scale := get_field(state, "loss_scale", dict | None, where)):
        scaler.scale = get_field(scale, "value", float, where)
        scaler.growth_tracker = get_field(scale, "clean_steps", int, where)
        scaler.hysteresis_tracker = get_field(scale, "overflows_left", int, where)
        if scaler.scale <= 0:
            raise InputError(f"{where}: the loss scale is {scaler.scale}, expected a positive number")


def _choose_lr_schedule(trainer: Trainer, saved: Checkpoint) -> LRSchedule:
    """Returns the checkpoint's schedule or that of the flags. If they differ, a flag must say which."""
    args, record = trainer.args, get_field(saved.state, "schedule", dict, saved.folder)
    old = {field.name: get_field(record, field.name, field.type, saved.folder) for field in fields(LRSchedule)}
    if args.use_checkpoint_opt_param_scheduler:
        for name, value in old.items():
            if value not in _SCHEDULE_CHOICES.get(name, [value]) or (not isinstance(value, str) and (value or 0) < 0):
                raise InputError(f"{saved.folder}: the schedule's {name} cannot be {value!r:.80}")
        (schedule := LRSchedule(**old)).check()
        return schedule
    new = asdict(trainer.lr_schedule)
    unused = "lr_decay_samples" if trainer.lr_schedule.lr_decay_style == "constant" else None
    changes = [f"{name} {old[name]} (not {new[name]})" for name in old if name != unused and old[name] != new[name]]
    if changes and not (args.override_opt_param_scheduler or args.no_load_optim):
        raise InputError(
            f"the schedule differs from {saved.folder}, which has {', '.join(changes)}; pass "
            "--override-opt_param-scheduler to follow the flags, or --use-checkpoint-opt_param-scheduler"
        )
    return trainer.lr_schedule


def _check_custom_layers(trainer: Trainer, saved: Checkpoint) -> None:
    """Custom layers may have the same parameters as the built-in ones, so loading the weights would not notice."""
    if saved.changed_layers and not changed_layers(trainer.chunks):
        raise InputError(
            f"{saved.folder} was saved from a model with changes to {saved.changed_layers[0]}, and this job's model "
            "is the built-in one: run the script that made it, or pass --finetune. If the changes leave the logits "
            f"alone, delete changed_layers from its {directories.MANIFEST}"
        )


def _verify(saved: Checkpoint, resumes: bool) -> None:
    """Imported weights have no checksums, and must not keep a fine-tune from saving its own."""
    if checkpoint.verify(saved.folder):
        print_rank_0(f"  verified the checksums of {saved.folder}")
    elif resumes:
        raise InputError(f"--verify-integrity cannot check {saved.folder}, which was saved without that flag")
    else:
        print_rank_0(f"WARNING: {saved.folder} has no checksums, so --verify-integrity covers only what this job saves")


def setup_model_and_optimizer(trainer: Trainer, start: StartCheckpoint | None) -> None:
    """Builds the optimizer and loads `start`: everything when resuming, and only the weights when fine-tuning."""
    args, (saved, resumes, found_in_save) = trainer.args, start or (None, False, False)
    if saved and args.verify_integrity:
        _verify(saved, resumes)
    if saved and resumes:
        _check_custom_layers(trainer, saved)
        _load_trainer_state(trainer, saved)
        # Whoever reruns a finished fine-tune expects training, perhaps with a changed script.
        if found_in_save and trainer.iteration >= trainer.train_iters:
            raise InputError(
                f"--save {args.save} holds this fine-tune, which has finished: choose another folder, or pass "
                "--overwrite to train it again"
            )
    else:
        trainer.finetune_id = finetune_id(args, saved.folder) if saved else None
        trainer.update_train_iters()
    trainer.mirror_to_args()
    shards_before_loading = args.zero_stage == 3 and not args.skip_train  # Otherwise each rank loads the full model.
    if shards_before_loading:
        trainer.make_optimizer()
    if saved:
        saved.load_weights(trainer.chunks, finetune=not resumes)
    if not args.skip_train:
        if not shards_before_loading:
            trainer.make_optimizer()
        if saved and resumes and not args.no_load_optim:
            saved.load_optimizer(trainer.optimizer)
    if saved:
        print_rank_0(f"  successfully loaded checkpoint from {saved.folder.parent} at iteration {trainer.iteration}")
    elif args.load:
        print_rank_0(f"WARNING: {args.load} holds no checkpoint yet, so this job starts from random weights")


def warn_if_data_order_changed(trainer: Trainer, data: DataLoaders) -> None:
    saved = trainer.resumed_from
    if not saved or trainer.args.skip_train or saved.state.get("data_order") == data.train.order_fingerprint:
        return
    cause = ""
    if flags := get_field(saved.state, "data_flags", dict | None, saved.folder):
        if not (changes := data_flags.changes(flags, vars(trainer.args))):
            return
        cause = f" with {', '.join(changes)}"
    print_rank_0(
        f"WARNING: the order of the training data has changed since {saved.folder} was saved{cause}. Training "
        f"continues from sample {trainer.data_position} of the new order, so some text may be seen again and some "
        "never."
    )


def _to_base64(words: Any) -> str:
    return b64encode(np.asarray(words, "<u4").tobytes()).decode()


def _get_rng_state() -> dict[str, Any]:
    (version, words, gauss), (kind, keys, *rest) = random.getstate(), np.random.get_state()
    return {"python": [version, _to_base64(words), gauss], "numpy": [kind, _to_base64(keys), *rest]}


def _set_rng_state(state: dict[str, Any]) -> None:
    (version, words, gauss), (kind, keys, position, has_gauss, cached) = state["python"], state["numpy"]
    random.setstate((version, tuple(np.frombuffer(b64decode(words), "<u4").tolist()), gauss))
    np.random.set_state((kind, np.frombuffer(b64decode(keys), "<u4"), position, has_gauss, cached))


class HostRNG:
    """Saves and restores Python's and NumPy's global RNGs, which a script may use. megac's own RNG has no state.

    It is created just before the first step. The states are saved only if some rank has used an RNG since then.
    """

    def __init__(self, args: Namespace, resumed: Checkpoint | None) -> None:
        self._args, self._initial_state, rank = args, _get_rng_state(), mpu.get_world_group().rank
        if not resumed or args.no_load_rng:
            return
        if states := get_field(resumed.state, "rng", list | None, resumed.folder):
            try:
                _set_rng_state(states[rank % len(states)])
            except (KeyError, IndexError, TypeError, ValueError, OverflowError):
                raise InputError(f"{resumed.folder}: the RNG states are damaged; pass --no-load-rng") from None

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Restores the RNGs after a forward pass that a job without checkpoints would not have run."""
        state = _get_rng_state()
        yield
        _set_rng_state(state)

    def state(self) -> list[dict[str, Any]] | None:
        """Returns a state for each rank, or a single one if all are equal. Every rank must call this."""
        world, local = mpu.get_world_group(), _get_rng_state()
        if self._args.no_save_rng or not any(world.all_gather_object(local != self._initial_state)):
            return None
        states = world.all_gather_object(local)
        return states[:1] if all(state == local for state in states) else states


@contextmanager
def lock_save_directory(args: Namespace) -> Iterator[None]:
    """Keeps other jobs from saving in --save. Enter it before looking for a checkpoint to resume."""
    with ExitStack() as stack:

        def lock() -> None:
            if Path(args.save).is_dir() and not os.access(args.save, os.W_OK | os.X_OK):
                raise InputError(f"--save {args.save} is not writable")
            stack.enter_context(lock_directory(Path(args.save)))

        if args.save and not args.skip_train:
            run_on_rank_0(lock)
        yield


class CheckpointManager:
    """Saves into --save, and decides when an old checkpoint may be deleted. Every rank makes the same calls.

    --save-retain-interval deletes a checkpoint only when a newer one is complete and known to be good, which means
    that its weights have given a finite loss.
    """

    def __init__(self, args: Namespace, start: StartCheckpoint | None) -> None:
        self._args, self._path = args, Path(args.save or "")
        # Checkpoints are identified by their iteration. None is the one that Megatron calls "release".
        self._loaded: int | None = None  # the one that the job loaded, if it is in this directory
        self._conflicting: list[int | None] = []  # another run's, or those later than the one that is resumed
        self._latest: int | None = None  # of this run
        self._expired: list[int] = []  # to delete once the latest is known to be good
        self._latest_is_good = self._updated_since_save = self._has_saved = False
        self._pending_progress_line: str | None = None  # of a save that has not completed
        self.last_good: int | None = None
        if args.save and not args.skip_train:
            self._check_existing(start)

    def _check_existing(self, start: StartCheckpoint | None) -> None:
        """Refuses a directory with checkpoints that the job neither resumes nor may overwrite."""
        args, path = self._args, self._path
        is_used, found = run_on_rank_0(lambda: (checkpoint.exists(path), directories.complete_iterations(path)))
        names = {directories.iteration_folder(path, iteration).name: iteration for iteration in found}
        folder = start.checkpoint.folder if start else None
        is_here = folder and folder.name in names and is_same_folder(folder, path / folder.name)
        if start and folder and is_here and (start.resumes or names[folder.name] is None):
            self._loaded = names[folder.name]
            self._conflicting = [iteration for iteration in found if (iteration or 0) > (self._loaded or 0)]
            if start.resumes:
                self._resume_retention(start.checkpoint)
            if start.resumes or not self._conflicting or args.overwrite:
                return
        if is_used and not args.overwrite:
            base = ", and the base model as --pretrained-checkpoint" if args.finetune else ""
            raise InputError(
                f"--save {args.save} holds checkpoints that this job does not resume: to resume them, give it as "
                f"--load too{base}; or choose another folder, or pass --overwrite to replace them"
            )
        if run_on_rank_0((path / directories.MANIFEST).exists):
            raise InputError(f"--save {args.save} is one iteration's folder: name the directory that holds it")
        self._conflicting = found

    def _resume_retention(self, resumed: Checkpoint) -> None:
        """A checkpoint that the flags name explicitly never expires, since the same command may be run again."""
        if not is_same_folder(self._args.load, resumed.folder) and self._args.ckpt_step is None:
            self._latest = resumed.iteration
        expired = get_field(resumed.state, "expired", list[int], resumed.folder, default=[])
        self._expired = [n for n in expired if 0 < n < resumed.iteration and self._is_deletable(n)]

    def _is_deletable(self, iteration: int) -> bool:
        return bool(self._args.save_retain_interval and iteration % self._args.save_retain_interval)

    @property
    def next_save_deletes(self) -> bool:
        """Whether the next save will replace another checkpoint."""
        overwrites = self._args.overwrite and self._conflicting
        return bool(overwrites or self._expired or (self._latest and self._is_deletable(self._latest)))

    def after_step(self, result: StepResult) -> None:
        """The first unskipped step after a save ran on the saved weights, so its loss shows whether they are good."""
        if not (result.is_skipped or self._updated_since_save):
            self._updated_since_save = True
            if result.has_finite_loss:
                self.mark_latest_good()

    def mark_latest_good(self) -> None:
        self._latest_is_good, self.last_good = True, self._latest

    def save(self, trainer: Trainer, state: dict[str, Any]) -> None:
        args, iteration = self._args, trainer.iteration
        self.finalize(wait=True)
        if self._conflicting and not args.overwrite:
            backup = run_on_rank_0(lambda: directories.roll_back(self._path, self._loaded, self._conflicting))
            print_rank_0(f"  the checkpoints past iteration {self._loaded} are now in {backup}")
            self._conflicting = []
        if iteration in self._conflicting:
            self._conflicting.remove(iteration)
            run_on_rank_0(lambda: self._remove_symlinks([iteration]))
        if self._latest and self._is_deletable(self._latest):
            self._expired.append(self._latest)
        self._latest, self._latest_is_good, self._updated_since_save = iteration, False, False
        optimizer, state = None if args.no_save_optim else trainer.optimizer, state | {"expired": self._expired}
        options = {"in_background": args.async_save, "checksums": args.verify_integrity}
        checkpoint.save(args.save, iteration, trainer.chunks, optimizer, state, args.tokenizer, **options)
        self._has_saved = True
        samples = trainer.consumed_train_samples
        self._pending_progress_line = f"Saved checkpoint\tIteration: {iteration}\tSamples: {samples}"

    def _remove_symlinks(self, iterations: list[int | None]) -> None:
        """The target of a symlink belongs to another directory, so nothing may be saved or deleted through it."""
        for iteration in iterations:
            if (folder := directories.iteration_folder(self._path, iteration)).is_symlink():
                folder.unlink()

    def finalize(self, wait: bool = False) -> None:
        """Completes an async save whose files are written, and deletes the checkpoints that are no longer needed."""
        checkpoint.finish_saving(wait)
        if is_saving():
            return
        if self._pending_progress_line:
            self.log_progress(self._pending_progress_line)
            self._pending_progress_line = None
        to_delete: list[int | None] = []
        if self._has_saved:
            to_delete, self._conflicting = self._conflicting, []
        if to_delete:
            run_on_rank_0(lambda: self._remove_symlinks(to_delete))
        if self._latest_is_good:
            to_delete, self._expired = [*to_delete, *self._expired], []
        for iteration in to_delete if mpu.get_world_group().rank == 0 else ():
            directories.remove_checkpoint(directories.iteration_folder(self._path, iteration))

    def log_progress(self, event: str) -> None:
        """With --log-progress, appends a line in Megatron's format to progress.txt."""

        def append() -> None:
            job = f"Job ID: {os.environ.get('SLURM_JOB_ID', '')}\t# GPUs: {self._args.world_size}"
            with (self._path / "progress.txt").open("a") as file:
                file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}\t{job}\t{event}\n")

        if self._args.log_progress and self._args.save:
            run_on_rank_0(append)
