"""The Batch that every layer is given, and the auxiliary losses that a layer can add through it.

A loss goes to the innermost `collect_aux_losses` block. The training step opens one around each micro-batch, and
recomputation opens one to return the losses as outputs. Outside any block, a model attaches them to its own output.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Self, cast

from megac import _C
from megac._C import ProcessGroup, Tensor
from megac.autograd import Function
from megac.distributed.comm import TensorMapping

_HOW_TO_COLLECT = "run the forward pass under `with megac.collect_aux_losses() as aux`, and add aux.total() to the loss"


class Batch(_C.Batch):
    """Batch(samples, columns, positions=None, lo=None, hi=None, keep=None, window=-1) describes a micro-batch's tokens:
    their positions, their sequences, and the keys that each attends to. It goes with [tokens, hidden] activations."""

    _sequence_parallel_group: ProcessGroup | None = None
    _most_dispatched_rows: int | None = None  # of any rank that shares this one's experts, once they have agreed on it
    _windowed: Mapping[int, "Batch"] = {}

    @property
    def whole(self) -> "Batch":
        """The batch of all the tokens. Under context parallelism this one has only a rank's share of them."""
        return self

    @property
    def loss_weight(self) -> float:
        """The factor with which a mean over this rank's tokens, averaged over the ranks, is the mean over all."""
        return 1.0

    def gather_tokens(self, x: Tensor) -> Tensor:
        """From [tokens, ...] to [whole.tokens, ...]. Every context-parallel rank must call."""
        return x

    def own_tokens(self, x: Tensor) -> Tensor:
        """From [whole.tokens, ...] to [tokens, ...]."""
        return x

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        """Sums x over the context-parallel ranks, all of which must call. Differentiable."""
        return x

    def split_for_sequence_parallel(self, group: ProcessGroup, /) -> int:
        """Records that between layers each rank holds a shard of the tokens. Returns the rows of a shard."""
        self._sequence_parallel_group = group
        return super().split_for_sequence_parallel(group)

    def with_other_dropout(self, number: int) -> Self:
        """The same tokens with other dropout masks, for a layer that runs again. Each number gives its own."""
        other = self._fork(number)
        vars(other).update(vars(self))
        other._forget_windows()
        return other

    def with_window(self, window: int) -> Self:
        """The same tokens for a layer whose query i sees at most the keys i - window to i. Layers share the result."""
        if window not in self._windowed:
            other = self._with_window(window)
            vars(other).update(vars(self) | vars(other))
            other._forget_windows()
            self._windowed = {**self._windowed, window: other}
        return cast("Self", self._windowed[window])

    def set_kv_cache_ranges(self, ranges: Any, attends_to_cache: bool, /) -> None:
        self._forget_windows()
        super().set_kv_cache_ranges(ranges, attends_to_cache)

    def _forget_windows(self) -> None:
        self._windowed = {}

    def add_loss(self, name: str, value: Tensor, coefficient: float = 1.0, layer: int | None = None) -> None:
        """Adds an auxiliary loss to the micro-batch's loss. Values of one name are summed, and logged under it.

        `value` is a scalar, or has one element for each row of the hidden states, and is then averaged over the tokens.
        Under sequence parallelism a scalar is averaged over the tensor-parallel ranks, all of which must call.
        Under context parallelism it counts as the mean over this rank's tokens.
        The log leaves out `coefficient`. Given the number of a `layer`, it shows the mean over the layers, not the sum.
        """
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise TypeError(f"add_loss takes a str and a Tensor, got {type(name).__name__} and {type(value).__name__}")
        group = self._sequence_parallel_group
        rows = -(-self.tokens // group.size) if group else self.tokens
        if value.shape not in ((), (rows,)):
            raise ValueError(f"the loss {name!r} has shape {list(value.shape)}, expected a scalar or [{rows}]")
        value = value.float()
        if value.ndim:
            if group:
                value = group.apply_mapping(value, TensorMapping.ALL_GATHER, TensorMapping.SCATTER, self.tokens)
            value = value.sum() / max(self.tokens, 1)
        elif group:
            value = group.apply_mapping(value.view(1), TensorMapping.ALL_REDUCE, TensorMapping.IDENTITY).view(())
            value = value / group.size
        value = value if self.loss_weight == 1 else value * self.loss_weight
        record_loss(AuxLoss(name, value, self.whole.tokens, coefficient, layer))


class AuxLoss(NamedTuple):
    name: str
    value: Tensor  # an fp32 scalar, the same on every tensor-parallel rank
    tokens: int | Tensor  # its weight under a per-token loss: those of its micro-batch
    coefficient: float = 1.0  # its factor in the objective, which the log leaves out
    layer: int | None = None  # if set, the log has the mean of the name's values instead of their sum


class AuxLosses(list[AuxLoss]):
    """The losses that layers have added, in order."""

    def total(self) -> Tensor | float:
        return sum(loss.value * loss.coefficient for loss in self)

    def by_name(self) -> dict[str, Tensor]:
        """Returns the values as the log shows them."""
        sums: dict[str, Tensor] = {}
        for name, value, *_ in self:
            sums[name] = sums[name] + value if name in sums else value
        layers = Counter(loss.name for loss in self if loss.layer is not None)
        return {name: total / layers[name] if name in layers else total for name, total in sums.items()}


_collector: ContextVar[AuxLosses | None] = ContextVar("aux_losses", default=None)


@contextmanager
def collect_aux_losses() -> Iterator[AuxLosses]:
    """Collects what layers pass to `batch.add_loss` inside the block. The caller then adds `total()` to its loss."""
    token = _collector.set(losses := AuxLosses())
    try:
        yield losses
    finally:
        _collector.reset(token)


def record_loss(loss: AuxLoss) -> None:
    """Gives the loss to the innermost `collect_aux_losses` block."""
    if (losses := _collector.get()) is not None:
        losses.append(loss)
    elif loss.value.requires_grad and _C.is_grad_enabled():
        raise RuntimeError(f"a layer adds the loss {loss.name!r}, but nothing collects it: {_HOW_TO_COLLECT}")


class _AttachLoss(Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor, loss_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.loss_gradient = loss_gradient
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.loss_gradient(grad), None


def attach_loss(output: Tensor, loss: Tensor | float, loss_gradient: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns `output`, whose backward pass now also starts from `loss`, as with Megatron's MoEAuxLossAutoScaler.

    `loss_gradient` maps the gradient of the output to that of the loss.
    """
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        return output
    return _AttachLoss.apply(output, loss, loss_gradient)


def run_with_aux_losses(forward: Callable[[], Tensor], returns_losses: bool) -> Tensor:
    """Runs a model's forward pass, so that auxiliary losses count even if the caller does not collect them.

    Their weight is the sum of the weights that the caller gives to the tokens' losses: 1 for a mean, and any factor
    for accumulation or loss scaling. Logits and hidden states imply no weight, so their backward pass raises.
    """
    if _collector.get() is not None or not _C.is_grad_enabled():
        return forward()
    with collect_aux_losses() as losses:
        output = forward()
    names = [loss.name for loss in losses]

    def loss_gradient(grad: Tensor) -> Tensor:
        if not returns_losses:
            raise RuntimeError(f"a layer added the loss {names[0]!r}, but the model has no labels: {_HOW_TO_COLLECT}")
        return grad.float().sum()

    return attach_loss(output, losses.total(), loss_gradient)


class AuxLossesAsOutputs:
    """Wraps a function for recomputation, so that its losses are counted once, and get their gradient in the rerun."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._records: list[Callable[..., AuxLoss]] = []  # each lacks only its value
        self._container: type[tuple[Any, ...] | list[Any]] | None = None

    def __call__(self, *args: Any) -> Any:
        """Returns the function's result, or if it added losses, a tuple of its outputs and then the losses."""
        with collect_aux_losses() as losses:
            result = self._function(*args)
        if not losses:
            return result
        self._records = [
            partial(AuxLoss, loss.name, tokens=loss.tokens, coefficient=loss.coefficient, layer=loss.layer)
            for loss in losses
        ]
        self._container = next((kind for kind in (tuple, list) if isinstance(result, kind)), None)
        return *(result if self._container else [result]), *(loss.value for loss in losses)

    def unwrap(self, result: Any) -> Any:
        """Passes the losses on to the enclosing collector, and returns the function's own result."""
        if not (count := len(self._records)):
            return result
        for record, value in zip(self._records, result[-count:], strict=True):
            record_loss(record(value=value))
        return self._container(result[:-count]) if self._container else result[0]
