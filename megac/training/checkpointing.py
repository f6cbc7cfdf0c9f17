"""Python's and NumPy's global generators, which a script may draw from. megac's own draws have no state to save.

What a checkpoint holds beside its tensors, and starting from one.
"""

import random
from argparse import Namespace
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from megac import mpu
from megac.checkpoint import Checkpoint, layout
from megac.checkpoint.files import count_in, entry
from megac.errors import InputError
from megac.flags.source import Source, origin
from megac.global_vars import print_rank_0
from megac.model.changes import changed_layers
from megac.optim.schedules import ANNEALS, DECAYS, RateSchedule
from megac.training.data_iterators import Feeds
from megac.training.trainer import Job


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
        if resumed and not args.no_load_rng and (saved := entry(resumed.state, "rng", list | None, resumed.folder)):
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
        if self._args.no_save_rng or not any(world.gather_objects(own != self._at_start)):
            return None
        states = world.gather_objects(own)
        return states[:1] if all(state == own for state in states) else states


_COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
_STYLES = {"lr_decay_style": DECAYS, "lr_wsd_decay_style": tuple(ANNEALS)}
_LOSS_SCALE = {"value": float, "clean_steps": int, "overflows_left": int}


def data_position(args: Namespace) -> int:
    return args.consumed_train_samples + args.skipped_train_samples


def state_of(job: Job, feeds: Feeds) -> dict[str, Any]:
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


def _schedule(job: Job, source: Checkpoint) -> RateSchedule:
    args, record = job.args, entry(source.state, "schedule", dict, source.folder)
    saved = {field.name: entry(record, field.name, field.type, source.folder) for field in fields(RateSchedule)}
    if args.use_checkpoint_opt_param_scheduler:
        for name, value in saved.items():
            if value not in _STYLES.get(name, [value]) or (not isinstance(value, str) and value < 0):
                raise InputError(f"{source.folder}: the schedule's {name} cannot be {value!r:.80}")
        (schedule := RateSchedule(**saved)).check()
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


def _restore_position(job: Job, source: Checkpoint) -> None:
    args = job.args
    job.resumed, job.origin = source, entry(source.state, "origin", str | None, source.folder)
    job.iteration = args.iteration = args.curr_iteration = source.iteration
    vars(args).update({name: count_in(source.state, name, source.folder) for name in _COUNTERS})
    job.scheduled_samples = count_in(source.state, "scheduled_samples", source.folder)
    if args.skip_train:
        args.consumed_valid_samples = 0
        return
    job.rates = _schedule(job, source)
    job.fit_steps_to_samples(bool(entry(source.state, "cuts_last_batch", bool | None, source.folder)))
    job.futile_steps = entry(source.state, "futile_steps", int | None, source.folder) or 0
    if job.loss_scale.adapts and (scale := entry(source.state, "loss_scale", dict | None, source.folder)):
        for name, kind in _LOSS_SCALE.items():
            setattr(job.loss_scale, name, entry(scale, name, kind, source.folder))
        if job.loss_scale.value <= 0:
            raise InputError(f"{source.folder}: the loss scale is {job.loss_scale.value}, expected a positive number")


def _check_layers(job: Job, source: Checkpoint) -> None:
    """Changed layers may have the same parameters as the built-in ones, so the weights would load."""
    if source.changed_layers and not changed_layers(job.chunks):
        raise InputError(
            f"{source.folder} was saved from a model with changes to {source.changed_layers[0]}, and this job's model "
            "is the built-in one: run the script that made it, or pass --finetune. If the changes leave the logits "
            f"alone, delete changed_layers from its {layout.MANIFEST}"
        )


def start(job: Job, start_from: Source | None) -> None:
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


def compare_data(job: Job, feeds: Feeds) -> None:
    args, source = job.args, job.resumed
    if not source or args.skip_train:
        return
    if source.state.get("data_order") != feeds.train.order:
        print_rank_0(
            f"WARNING: the order of the training data has changed since {source.folder} was saved. Training goes on "
            f"from sample {data_position(args)} of the new order, so some text may be seen again and some never."
        )
