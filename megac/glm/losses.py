"""GLM's loss, and its report by task."""

from typing import Any

from megac._C import Tensor, where
from megac.core.functional import as_tensor
from megac.glm.objective import Task


def masked_loss(losses: Tensor, loss_mask: Any, task_type: Any = None) -> tuple[Tensor, dict[str, Any]]:
    """The mean of the losses [b, s] that the mask selects, or 0 if it selects none; and the (sum, count) pairs to log.

    A task's pair is over its samples' own means. What has no selected token is not counted.
    """
    weights = as_tensor(loss_mask).float()
    sums, tokens = (where(weights != 0, losses.float(), 0) * weights).sum(1), weights.sum(1)
    loss = sums.sum() / _or_one(tokens.sum())
    report = {"lm loss": (loss, (tokens.sum() > 0).float())}
    if task_type is not None:
        tasks, means = as_tensor(task_type).view(-1), sums.detach() / _or_one(tokens)
        for task in map(Task, sorted(set(tasks.tolist()))):
            counted = where(tasks == task.value, (tokens > 0).float(), 0)
            report[f"{task.name} loss"] = (means * counted).sum(), counted.sum()
    return loss, report


def _or_one(count: Tensor) -> Tensor:
    return where(count > 0, count, 1)
