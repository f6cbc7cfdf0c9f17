"""A job's --save folder: who may write there, and when an old checkpoint may go."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from megac import checkpoint, mpu
from megac.checkpoint import layout
from megac.checkpoint.files import entry
from megac.checkpoint.locking import locked
from megac.checkpoint.saving import is_saving
from megac.checkpoint.together import together
from megac.errors import InputError
from megac.flags.source import Source, is_same_folder
from megac.global_vars import print_rank_0
from megac.training.trainer import Job, Step


def _on_rank_0(action: Callable[[], Any]) -> Any:
    return together(action if mpu.get_world_group().rank == 0 else lambda: None)[0]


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
            lock.enter_context(locked(Path(args.save)))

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
        is_used, found = _on_rank_0(lambda: (checkpoint.exists(path), layout.whole_iterations(path)))
        names = {layout.folder_of(path, iteration).name: iteration for iteration in found}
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
        if _on_rank_0((path / layout.MANIFEST).exists):
            raise InputError(f"--save {args.save} is one iteration's folder: name the directory that holds it")
        self._in_the_way = found

    def _take_over(self, resumed: checkpoint.Checkpoint) -> None:
        """The checkpoint that a job rolls back to is kept, since the same command may ask for it again."""
        if not is_same_folder(self._args.load, resumed.folder) and self._args.ckpt_step is None:
            self._latest = resumed.iteration
        left = entry(resumed.state, "expired", list | None, resumed.folder) or []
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

    def note_step(self, step: Step) -> None:
        """The first step after a save that is not skipped has run on the saved weights."""
        if not (step.is_skipped or self._has_moved):
            self._has_moved = True
            if step.has_finite_loss:
                self.note_sound()

    def note_sound(self) -> None:
        self._latest_is_sound, self.last_sound = True, self._latest

    def save(self, job: Job, state: dict[str, Any]) -> None:
        args = self._args
        self.tidy(wait=True)
        if self._in_the_way and not args.overwrite:
            aside = _on_rank_0(lambda: layout.roll_back(self._path, self._start, self._in_the_way))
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
            if (folder := layout.folder_of(self._path, iteration)).is_symlink():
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
            layout.remove(layout.folder_of(self._path, iteration))
