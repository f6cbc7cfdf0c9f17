"""Checkpoints: unsharded tensors under global names, written by all ranks and loadable under any parallel layout."""

from megac.checkpoint.integrity import verify
from megac.checkpoint.loading import Checkpoint, exists, find, load
from megac.checkpoint.saving import finish_saving, save

__all__ = ["Checkpoint", "exists", "find", "finish_saving", "load", "save", "verify"]
