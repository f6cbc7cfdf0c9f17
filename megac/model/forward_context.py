"""What a model needs to know about the running step, beyond the arguments that a script's forward_step passes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from megac.distributed.pipeline import StageInput
from megac.nn import Module


class ForwardContext(NamedTuple):
    """The schedule sets one around each pass, and so does generation. Anywhere else the defaults hold."""

    iteration: int = 0  # the number of steps before this one
    curriculum_seqlen: int | None = None  # a model in training mode truncates its inputs to this length
    stage_input: StageInput | None = None
    stage_models: Sequence[Module] = ()  # forward_step may also call a model that is not in the pipeline
    is_generating: bool = False
    is_scoring: bool = False  # in `megac.evaluation`, where all ranks run equally many passes, unlike in generation

    @property
    def is_inference(self) -> bool:
        return self.is_generating or self.is_scoring

    def stage_input_of(self, model: Module) -> StageInput | None:
        return self.stage_input if any(model is each for each in self.stage_models) else None


_current: ContextVar[ForwardContext | None] = ContextVar("forward_context", default=None)


def get_forward_context() -> ForwardContext:
    return _current.get() or ForwardContext()


@contextmanager
def set_forward_context(context: ForwardContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
