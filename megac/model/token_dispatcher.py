"""Takes tokens to the ranks that hold their experts, and brings the sums of the results back.

The experts are spread over the expert-parallel and the expert-tensor-parallel ranks together. Every rank of that group
runs the same collectives, forward and backward, whether it has tokens or not.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac import _C, mpu
from megac._C import Tensor
from megac.distributed.comm import TensorMapping
from megac.errors import InputError
from megac.model.config import ModelConfig
from megac.model.forward_context import get_forward_context
from megac.nn.batch import Batch

RunExperts: TypeAlias = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # as Experts.forward
_GATHER = TensorMapping.ALL_GATHER, TensorMapping.REDUCE_SCATTER
_COPY = TensorMapping.IDENTITY, TensorMapping.ALL_REDUCE
_SCATTER = TensorMapping.SCATTER, TensorMapping.ALL_GATHER


def _pad_rows(x: Tensor, rows: int) -> Tensor:
    """Records the same ops whatever `rows` is."""
    return _C.cat([x, _C.full((rows - len(x), *x.shape[1:]), 0, x.dtype, x.device)])


def own_experts(config: ModelConfig) -> range:
    group = mpu.get_expert_model_parallel_group()
    count, remainder = divmod(config.num_experts or 0, group.size)
    if remainder:
        raise InputError(f"num_experts {config.num_experts} does not divide among {group.size} expert-parallel ranks")
    return range(group.rank * count, (group.rank + 1) * count)


class TokenDispatcher:
    def __init__(self, config: ModelConfig) -> None:
        self.tp, self.ep = mpu.get_tensor_model_parallel_group(), mpu.get_expert_model_parallel_group()
        self.group, self.sequence_parallel = mpu.get_expert_tensor_and_model_parallel_group(), config.sequence_parallel
        self.own = own_experts(config)
        # Otherwise the experts are sharded like a dense MLP, among ranks that have the same micro-batch.
        self.exchanges_tokens = self.ep.size > 1 or self.group.size != self.tp.size
        self.uses_all_to_all = self.ep.size > 1 and config.moe_token_dispatcher_type != "allgather"

    def run(self, experts: RunExperts, x: Tensor, ids: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        """x and the result have this rank's rows, and `ids` and `weights` all the batch's tokens.

        Under sequence parallelism the weights' gradient stays a partial sum, which the router reduce-scatters.
        """
        if not self.exchanges_tokens:
            enter = _GATHER if self.sequence_parallel else _COPY
            weights = weights if self.sequence_parallel else self.tp.apply_mapping(weights, *_COPY)
            y = experts(self.tp.apply_mapping(x, *enter, batch.tokens), ids, weights, -1)
            return self.tp.apply_mapping(y, enter[1], enter[0])
        if get_forward_context().is_generating:
            raise InputError(
                "generation needs an expert_model_parallel_size of 1, and an expert_tensor_parallel_size equal to the "
                "tensor-parallel size; save a checkpoint, which loads under such a layout"
            )
        choices = _C.cat([weights, (ids + 1).float()], 1)  # so a row of zeros chooses no expert
        if self.sequence_parallel:
            first = self.tp.rank * len(x)
            choices = _pad_rows(choices[first : first + len(x)], len(x))
        else:
            x, choices = (self.tp.apply_mapping(each, *_SCATTER) for each in (x, choices))
        if self.uses_all_to_all:
            y = self._through_all_to_all(experts, x, choices)
        else:
            y = self._through_all_gather(experts, x, choices, batch)
        return y if self.sequence_parallel else self.tp.apply_mapping(y, _SCATTER[1], _SCATTER[0], batch.tokens)

    def _run_own_experts(self, experts: RunExperts, x: Tensor, choices: Tensor, max_rows: int = -1) -> Tensor:
        """Other ranks' choices get the id -1, so that a user's own module need not know the layout."""
        ids, weights = _ids_in(choices), choices[:, : choices.size(1) // 2]
        return experts(x, _C.where((ids >= self.own.start) & (ids < self.own.stop), ids, -1).int(), weights, max_rows)

    def _through_all_gather(self, experts: RunExperts, x: Tensor, choices: Tensor, batch: Batch) -> Tensor:
        """The hosts agree on the most rows of any rank, once for a micro-batch. That waits for no kernel."""
        if batch._most_dispatched_rows is None:
            batch._most_dispatched_rows = max(self.group.all_gather_object(len(x)))
        rows = batch._most_dispatched_rows
        gathered = [self.group.apply_mapping(_pad_rows(each, rows), *_GATHER) for each in (x, choices)]
        y = self._run_own_experts(experts, gathered[0], gathered[1])
        return self.group.apply_mapping(y, _GATHER[1], _GATHER[0])[: len(x)]

    def _through_all_to_all(self, experts: RunExperts, x: Tensor, choices: Tensor) -> Tensor:
        """A token goes once to each rank that has a shard of any of its experts."""
        group, ids = self.group, _ids_in(choices)
        shards, ranks = group.size // self.ep.size, Tensor(np.arange(group.size, dtype=np.int32), device=x.device)
        needed = ((ids // len(self.own)).unsqueeze(2) == ranks // shards).sum(1)  # [tokens, ranks]: how many experts
        rows, tokens, offsets = _C.sort_by_rank(_C.where(needed > 0, ranks, -1).int())
        own_counts = _C.cat([offsets[1:] - offsets[:-1], needed.sum(0).int()]).view(2, group.size)
        counts = group.all_gather_counts(own_counts, partial(self._worst_counts, *ids.shape))
        sent, received = counts[group.rank], counts[:, :, group.rank].T
        plan = group, rows, tokens, Tensor(np.stack([sent[0], received[0]]), np.int64, "cpu")
        y = self._run_own_experts(experts, _C.dispatch(x, *plan), _C.dispatch(choices, *plan), int(received[1].sum()))
        return _C.combine(y, *plan)

    def _worst_counts(self, tokens: int, topk: int) -> NDArray[np.int64]:
        """Bounds the rows and the choices that each rank sends to each, for the most memory on this one."""
        owners = np.arange(self.group.size) // (self.group.size // self.ep.size)
        rows = tokens * ((owners - self.ep.rank) % self.ep.size < topk)
        return np.tile([rows, rows * min(topk, len(self.own))], (self.group.size, 1, 1))


def _ids_in(choices: Tensor) -> Tensor:
    return choices.detach()[:, choices.size(1) // 2 :].int() - 1
