"""What Megatron's scripts call around training: checks of the loss, fault tolerance, prints and versions."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

from megac import global_vars, launch_env
from megac.errors import InputError
from megac.global_vars import current_trainer

_MACHINES: WeakKeyDictionary[Any, "RerunStateMachine"] = WeakKeyDictionary()  # by trainer


class RerunStateMachine:
    """Checks results. A step repeats bit for bit in megac, so none is run again to tell a fault from the data."""

    def __init__(self) -> None:
        self._first_values: dict[str, list[float]] = defaultdict(list)

    def validate_result(
        self,
        result: Any,
        rejection_func: Callable[[Any], Any],
        message: str = "unexpected result",
        *_: Any,
        **options: Any,
    ) -> None:
        """If `rejection_func(result)`, ends the job, or with fatal=False warns. It waits for the device."""
        trainer = current_trainer()
        if not rejection_func(result):
            return
        text = f"{message}{f' in iteration {trainer.iteration + 1}' if trainer else ''}: {result}"
        if options.get("fatal", True) and not (trainer and trainer.loss_scaler.can_decrease):  # which skips the step
            raise InputError(text)
        warnings.warn(text, stacklevel=2)

    def is_unexpectedly_large(self, result: Any, threshold: float, context: str, num_samples: int = 100) -> bool:
        """Says whether a value is `threshold` times the largest of the first `num_samples` of its context."""
        value, first = abs(float(result)), self._first_values[context]
        if len(first) >= num_samples:
            return value >= threshold * max(first)
        if value < float("inf"):
            first.append(value)
        return False


def get_rerun_state_machine() -> RerunStateMachine:
    trainer = current_trainer()
    return _MACHINES.setdefault(trainer, RerunStateMachine()) if trainer else RerunStateMachine()


class StragglerDetector:
    """Megatron's detector as it is without --log-straggler: a context that measures nothing. It cannot be turned on."""

    def configure(self, *_: Any, enabled: bool = False, **settings: Any) -> None:
        if enabled:
            raise NotImplementedError("megac has no straggler detector: --timing-log-option all logs each rank's times")

    def __call__(self, bdata: bool = False) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None


def maybe_wrap_for_inprocess_restart(pretrain: Callable[..., Any]) -> tuple[Callable[..., Any], None]:
    """Returns `pretrain` and no store, as Megatron does without --inprocess-restart, which megac refuses."""
    return pretrain, None


def get_attr_wrapped_model(model: Any, attr: str, allow_none: bool = True, return_model_obj: bool = False) -> Any:
    """Returns an attribute of the model, or of the first `module` inside it that has one."""
    while not (hasattr(model, attr) and (allow_none or getattr(model, attr) is not None)):
        if (model := getattr(model, "module", None)) is None:
            raise AttributeError(f"neither the model nor a module that it wraps has {attr!r}")
    return model if return_model_obj else getattr(model, attr)


def print_rank_0(*message: object) -> None:
    """Scripts call it before `pretrain` has joined the ranks, too."""
    if launch_env.rank() == 0:
        global_vars.print_rank_0(*message)


def print_rank_last(*message: object) -> None:
    if launch_env.rank() == launch_env.size() - 1:
        global_vars.print_rank_last(*message)


def get_unused_library_version() -> str:
    """What a script prints as the version of PyTorch or Transformer Engine."""
    return "not used"
