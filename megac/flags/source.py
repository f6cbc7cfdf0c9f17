"""Which checkpoint a job starts from, and whether it resumes that run or starts one of its own."""

import hashlib
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from megac import checkpoint
from megac.checkpoint import Checkpoint, layout
from megac.errors import InputError


class Source(NamedTuple):
    checkpoint: Checkpoint
    resumes: bool  # else the job takes the weights alone, and starts at step 0
    is_named: bool = True  # else it is a requeued fine-tune's own, found in --save


def is_same_folder(first: str | Path | None, second: str | Path | None) -> bool:
    return first is not None and second is not None and Path(first).resolve() == Path(second).resolve()


def origin(args: Namespace, weights: Path) -> str:
    """What a fine-tune stores, so that the same command knows its own checkpoints when it is requeued."""
    return hashlib.sha256(repr((weights.resolve(), args.recipe)).encode()).hexdigest()[:32]


def _named(args: Namespace) -> Source | None:
    if args.load and (checkpoint.exists(args.load) or args.ckpt_step is not None):
        found = checkpoint.find(args.load, args.ckpt_step)
        is_requeued = args.pretrained_checkpoint and is_same_folder(args.load, args.save)
        return Source(found, "consumed_train_samples" in found.state and bool(is_requeued or not args.finetune))
    if args.pretrained_checkpoint:
        return Source(checkpoint.find(args.pretrained_checkpoint), False)
    needs_weights = args.finetune or args.skip_train or args.exit_on_missing_checkpoint
    if not args.load or (is_same_folder(args.load, args.save) and not needs_weights):
        return None
    return Source(checkpoint.find(args.load), False)  # raises, with the cause


def find_source(args: Namespace) -> Source | None:
    """None means a fresh start, which an empty --load allows only to a job that will save there."""
    source = _named(args)
    if source and not source.resumes and args.save and not (args.overwrite or args.skip_train):
        with suppress(InputError):
            latest, weights = checkpoint.find(args.save), source.checkpoint.folder
            if is_same_folder(latest.folder, weights):  # a fine-tune that saves beside an imported model
                weights = layout.folder_of(Path(args.save), None)
            if latest.state.get("origin") == origin(args, weights):
                return Source(latest, True, is_named=False)
    return source
