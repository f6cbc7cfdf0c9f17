"""The flags of mixture-of-experts layers and their routers."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from megac.errors import InputError
from megac.flags.layer_freq import layer_freq
from megac.flags.types import FlagGroup, finite_float, fraction, nonneg_float, nonneg_int, pos_float, pos_int
from megac.model.config import BALANCE_LOSSES, DROP_POLICIES, SCORE_FUNCTIONS
from megac.model.experts_spec import EXPERT_SETTINGS

# These are ignored in a dense model. With experts they would change the result or the weights' layout.
_NOT_IMPLEMENTED = """--moe-enable-routing-replay --moe-expert-rank-capacity-factor --moe-mlp-glu-interleave-size
    --moe-shared-expert-glu-interleave-size --moe-token-dropping"""


def _boolean(text: str) -> bool:
    if text not in ("true", "false"):
        raise ArgumentTypeError(f"got {text!r}, expected true or false")
    return text == "true"


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Mixture of experts")
    add.value("--num-experts", nonneg_int, None, "the routed experts of an expert layer; 0 is a dense model")
    add.value("--moe-router-topk", pos_int, 2, "the experts that each token takes")
    add.value("--moe-ffn-hidden-size", pos_int, None, "an expert's intermediate size; --ffn-hidden-size")
    add.value("--moe-layer-freq", layer_freq, 1, "every Nth layer has experts; or a list, as in ([0]*3+[1]*58)")
    add.value("--moe-shared-expert-intermediate-size", pos_int, None, "the width of an MLP that every token takes")
    add.switch("--moe-shared-expert-gate", "multiply the shared expert's output by a learned sigmoid gate")
    add.value("--moe-latent-size", pos_int, None, "the routed experts work at this size, between two projections")
    add.switch("--moe-apply-probs-on-input", "scale an expert's input by its weight, not its output; top-1 only")

    add = FlagGroup(parser, "Routing")
    add.value("--moe-router-score-function", tuple(SCORE_FUNCTIONS), "softmax", "turns the logits into scores")
    add.switch("--moe-router-pre-softmax", "take the softmax over all experts, before the top-k")
    normalizes = "divide the chosen sigmoid or sqrtsoftplus scores by their sum; true unless the top-k is 1"
    add.value("--moe-router-norm-topk-prob", _boolean, None, normalizes, metavar="{true,false}")
    add.value("--moe-router-topk-scaling-factor", pos_float, None, "multiply the chosen experts' weights by this")
    add.value("--moe-router-num-groups", pos_int, None, "group-limited routing: the number of groups of experts")
    add.value("--moe-router-group-topk", pos_int, None, "the groups from which a token's experts may come")
    group_score = "a group's score is the sum of this many of its best; top-k / --moe-router-group-topk"
    add.value("--moe-router-group-score-topk", pos_int, None, group_score)
    kinds = (*BALANCE_LOSSES, "sinkhorn", "none")
    add.value("--moe-router-load-balancing-type", kinds, "aux_loss", "losses, which add up, or Sinkhorn", nargs="+")
    add.value("--moe-aux-loss-coeff", nonneg_float, 0.0, "the coefficient of each balance loss", nargs="+")
    add.value("--moe-z-loss-coeff", nonneg_float, None, "the coefficient of the router's z loss")
    add.switch("--moe-router-enable-expert-bias", "balance without a loss, by a bias on the scores for the top-k")
    add.value("--moe-router-bias-update-rate", nonneg_float, 1e-3, "what a step adds to or takes from that bias")
    capacity = "an expert drops the tokens past this times its even share of a micro-batch; negative for no limit"
    add.value("--moe-expert-capacity-factor", finite_float, None, capacity)
    add.value("--moe-token-drop-policy", DROP_POLICIES, "probs", "drop the smallest weights, or the last tokens")
    add.value("--moe-input-jitter-eps", fraction, None, "in training, multiply the router's input by 1 +- this")
    add.switch("--moe-router-force-load-balancing", "for benchmarks: train with random logits")
    skew = "for benchmarks: add offsets of this standard deviation to the logits; if negative, the same at every step"
    add.value("--moe-router-force-biased", finite_float, None, skew)

    add = FlagGroup(parser, "Logs of routing")
    add.switch("--moe-per-layer-logging", "print each expert's load, and write each layer's losses to TensorBoard")


def resolve(args: Namespace) -> None:
    args.num_experts = args.num_experts or None
    if args.moe_expert_capacity_factor == 0:
        raise InputError("--moe-expert-capacity-factor 0 would drop every token; a negative one drops none")
    if (args.moe_expert_capacity_factor or 0) < 0:
        args.moe_expert_capacity_factor = None


def model_settings(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in EXPERT_SETTINGS}


def blockers(given: list[str]) -> list[str]:
    reason = "megac does not implement this setting of experts; a script can have its own router (docs/experts.md)"
    return [f"{name} is refused: {reason}" for name in _NOT_IMPLEMENTED.split() if name in given]


def refuse_unimplemented(args: Namespace) -> None:
    """For a model whose experts come from a checkpoint."""
    if args.model_config.num_experts and (found := blockers(args.ignored_flags)):
        raise InputError("; ".join(found))
