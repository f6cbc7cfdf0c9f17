"""The router of an expert layer. It chooses each token's experts, and keeps them in balance with losses or a bias."""

import math

from megac import _C, mpu
from megac._C import Tensor
from megac.core import random
from megac.core.dtypes import float32
from megac.core.functional import as_tensor
from megac.distributed.comm import TensorMapping
from megac.model import sinkhorn
from megac.model.config import SCORE_FUNCTIONS, ModelConfig
from megac.model.forward_context import get_forward_context
from megac.model.layers import JITTER_SITE, RANDOM_LOGITS_SITE, SITES_PER_LAYER
from megac.nn import Module, Parameter, init
from megac.nn.batch import Batch, collect_aux_losses, record_loss


class Router(Module):
    """Megatron's TopKRouter. A subclass overrides `gating`, `routing` or `update_bias`.

    Under sequence parallelism each rank computes its own tokens' logits, and then routes the whole micro-batch. So the
    losses, the load and the capacity do not depend on the layout. Under context parallelism the losses use all
    ranks' counts, and only a capacity needs all ranks' logits.
    """

    expert_bias: Tensor | None

    def __init__(self, config: ModelConfig, number: int) -> None:
        experts, fill, dtype = config.num_experts or 0, init.normal(config.init_method_std), config.params_dtype
        self.config, self.number, self.num_experts = config, number, experts
        self.weight = Parameter.described((experts, config.hidden_size), fill, dtype)
        self.bias = Parameter.described((experts,), fill, dtype) if config.add_bias_linear else None
        self.score_function, self.topk = SCORE_FUNCTIONS[config.moe_router_score_function], config.moe_router_topk
        self.normalize, self.scale = config.normalizes_topk, config.moe_router_topk_scaling_factor or 1.0
        self.num_groups, self.group_topk, self.group_score_topk = config.router_groups
        self.group, self.sequence_parallel = mpu.get_tensor_model_parallel_group(), config.sequence_parallel
        self.register_buffer("expert_bias", _zeros(experts) if config.moe_router_enable_expert_bias else None)
        self._previous_bias = _zeros(experts) if config.moe_router_enable_expert_bias else None
        # For global_aux_loss: the counts of this step's micro-batches so far, and then their number.
        self._step_counts = _zeros(experts + 1) if "global_aux_loss" in config.balance_losses else None
        self._fixed_skew = None
        if (skew := config.moe_router_force_biased or 0) < 0:
            with random.keyed_by(random.initial_seed(), f"router {number}"):
                self._fixed_skew = _zeros(experts).normal_(0, -skew)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the weights and the ids of the experts, [batch.tokens, k] each. A dropped choice has the id -1."""
        config = self.config
        if self.training and (eps := config.moe_input_jitter_eps):
            x = x * self._noise(batch, JITTER_SITE, x.size(1), False, 1 - eps, 2 * eps).to(x.dtype)
        logits = self.gating(x).float()
        if self.training and config.moe_router_force_load_balancing:
            logits = logits - logits.detach() + self._noise(batch, RANDOM_LOGITS_SITE, self.num_experts, True, 0, 1)
        if self.sequence_parallel:
            gather, scatter = TensorMapping.ALL_GATHER, TensorMapping.REDUCE_SCATTER
            logits = self.group.apply_mapping(logits, gather, scatter, batch.tokens)
        if self.training and config.moe_router_force_biased:
            logits = logits + self._skew()
        if self.training and (config.balance_losses or config.moe_z_loss_coeff):
            self._add_losses(logits, batch)
        if config.moe_expert_capacity_factor is None:
            return self.routing(logits, batch)
        weights, ids = self.routing(batch.gather_tokens(logits), batch.whole)
        return batch.own_tokens(weights), batch.own_tokens(as_tensor(ids))

    def gating(self, x: Tensor) -> Tensor:
        """Returns the logits [rows, experts] of this rank's rows of hidden states."""
        return _C.router_logits(x, self.weight, self.bias)

    def routing(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Turns the fp32 logits of all the batch's tokens into the result of `forward`."""
        capacity, by_position = self._capacity(len(logits)), self.config.moe_token_drop_policy == "position"
        if self.training and self.config.uses_sinkhorn:
            return sinkhorn.route(logits, self.topk, mpu.get_context_parallel_group(), capacity, by_position)
        return _C.route(
            logits,
            self.score_function,
            self.topk,
            normalize=self.normalize,
            scale=self.scale,
            bias=self.expert_bias,
            groups=self.num_groups,
            group_topk=self.group_topk,
            group_score_topk=self.group_score_topk,
            capacity=capacity,
            drops_by_position=by_position,
        )

    def update_bias(self, load: Tensor) -> None:
        """Called once a step with each expert's tokens in the global batch, as int64. A frozen router is skipped."""
        if self.expert_bias is not None and self.weight.requires_grad:
            shortfall = load.sum() - load * self.num_experts
            sign = shortfall.clamp(-1, 1).float()
            self.expert_bias.copy_(self.expert_bias + sign * self.config.moe_router_bias_update_rate)

    def _finish_step(self, load: Tensor) -> None:
        if self._previous_bias is not None and self.expert_bias is not None:
            self._previous_bias.copy_(self.expert_bias)
        if not self.config.lora_rank:  # an adapter holds all that LoRA changes
            self.update_bias(load)
        if self._step_counts is not None:
            self._step_counts.zero_()

    def _undo_step(self) -> None:
        if self._previous_bias is not None and self.expert_bias is not None:
            self.expert_bias.copy_(self._previous_bias)

    def _capacity(self, tokens: int) -> int:
        """0 stands for no limit. Inference has none, or a sequence's result would depend on the others in its batch."""
        factor = self.config.moe_expert_capacity_factor
        if factor is None or get_forward_context().is_inference:
            return 0
        capacity = math.ceil(tokens * self.topk / self.num_experts * factor)
        return capacity if capacity < tokens else 0

    def _noise(self, batch: Batch, site: int, columns: int, normal: bool, shift: float, scale: float) -> Tensor:
        return _C.token_noise(batch, self.number * SITES_PER_LAYER + site, columns, normal, shift, scale)

    def _skew(self) -> Tensor:
        """A random offset for each expert's logit, the same on all ranks: fixed, or drawn again at each step."""
        if self._fixed_skew is not None:
            return self._fixed_skew
        with random.keyed_by(random.initial_seed(), f"router {self.number} step {get_forward_context().iteration}"):
            return _zeros(self.num_experts).normal_(0, self.config.moe_router_force_biased or 0)

    def _add_losses(self, logits: Tensor, batch: Batch) -> None:
        """A balance loss is E / (k T^2) times the sum over the experts of their counts times their probabilities."""
        sums, counts, lse = _C.balance_terms(logits, batch, self.score_function, self.topk)
        tokens, factor = max(batch.tokens, 1), self.num_experts / self.topk
        coefficients, all_tokens = self.config.balance_losses, max(batch.whole.tokens, 1)
        if coefficients.keys() - {"global_aux_loss"}:
            all_counts = batch.sum_over_ranks(counts.detach())
        if coefficient := coefficients.get("aux_loss"):
            loss = (sums * all_counts.sum(0)).sum() * (factor / (tokens * all_tokens))
            batch.add_loss("load_balancing_loss", loss, coefficient, self.number)
        if coefficient := coefficients.get("seq_aux_loss"):
            loss = (sums * all_counts).sum() * (factor * batch.samples / (tokens * all_tokens))
            batch.add_loss("seq_load_balancing_loss", loss, coefficient, self.number)
        if coefficient := coefficients.get("global_aux_loss"):
            self._add_global_loss(sums, counts.sum(0), batch, coefficient)
        if coefficient := self.config.moe_z_loss_coeff:
            batch.add_loss("z_loss", lse.square().sum() / tokens, coefficient, self.number)

    def _add_global_loss(self, sums: Tensor, counts: Tensor, batch: Batch, coefficient: float) -> None:
        """Each data-parallel rank adds its own tokens' part of the loss, times the ranks over which the step averages.

        Under a per-token loss those parts must weigh the same, whatever the ranks' padding.
        """
        assert self._step_counts is not None
        replicas = mpu.get_data_parallel_group(with_context_parallel=True)
        counts = replicas.all_reduce(counts)
        so_far = self._step_counts + _C.cat([counts, _C.full((1,), 1, float32, counts.device)])
        self._step_counts.copy_(so_far)
        tokens, factor = (counts.sum() / self.topk).clamp(min=1), replicas.size * self.num_experts / self.topk
        factor /= batch.loss_weight or 1  # which add_loss applies
        loss = (sums * so_far[:-1]).sum() * (factor / (so_far[-1] * tokens * tokens))
        with collect_aux_losses() as added:
            batch.add_loss("global_load_balancing_loss", loss, coefficient, self.number)
        record_loss(added[0]._replace(tokens=tokens / mpu.get_data_parallel_world_size()))


def _zeros(size: int) -> Tensor:
    return _C.full((size,), 0, float32, None)
