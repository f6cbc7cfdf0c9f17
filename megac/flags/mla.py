"""The flags of multi-latent attention (MLA) and of YaRN."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from megac.errors import InputError
from megac.flags.types import FlagGroup, nonneg_float, pos_float, pos_int
from megac.model import ModelConfig, layer_spec
from megac.model.config import YARN_SETTINGS

_LATENT_SYMBOL = "+"


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Multi-latent attention (MLA)")
    add.switch("--multi-latent-attention", "MLA in every attention layer; --qk-layernorm normalizes its latents")
    add.value("--q-lora-rank", pos_int, None, "the width of the queries' latent; by default they have none")
    add.value("--kv-lora-rank", pos_int, 32, "the width of the latent that keys and values are made from")
    add.value("--qk-head-dim", pos_int, 128, "the channels of a query or key head that RoPE does not rotate")
    add.value("--qk-pos-emb-head-dim", pos_int, 64, "the channels that it rotates; all key heads share them")
    add.value("--v-head-dim", pos_int, 128, "the channels of a value head")
    add.value("--mla-norm-epsilon", pos_float, None, "the epsilon of the latents' norms; default --norm-epsilon")
    add.switch("--mla-bias", "biases in the two down projections and the output projection")
    add.switch("--no-mla-rotary-interleaved", "rotate the two halves, not adjacent channels", "mla_rotary_interleaved")
    add.switch("--cache-mla-latents", SUPPRESS)
    add.switch("--mla-down-proj-fusion", SUPPRESS)

    add = FlagGroup(parser, "YaRN")
    add.value("--rope-type", ("rope", "yarn"), None, "default yarn with MLA or --position-embedding-type yarn")
    add.value("--rotary-scaling-factor", pos_float, 1.0, "how many times longer than the original the context is")
    add.value("--yarn-original-max-position-embeddings", pos_int, None, "the original context; default 4096")
    add.value("--yarn-beta-fast", pos_float, None, "pairs that turn more often in it are not scaled; default 32")
    add.value("--yarn-beta-slow", pos_float, None, "pairs that turn less often are scaled fully; default 1")
    rounds = "yarn_correction_range_round_to_int"
    parser.add_argument("--yarn-correction-range-round-to-int", action="store_true", default=True, help=SUPPRESS)
    add.switch("--no-yarn-correction-range-round-to-int", "do not round the ends of the ramp", rounds)
    add.value("--mscale", nonneg_float, 1.0, "multiply cos and sin by m(this), where m(x) = 1 + 0.1 x ln(factor)")
    add.value("--mscale-all-dim", nonneg_float, 0.0, "divide cos and sin by m(this); MLA's scores gain its square")
    add.value("--yarn-attention-factor", pos_float, None, "multiply cos and sin by this instead")


def resolve_aliases(args: Namespace) -> None:
    """Rewrites two other spellings: the position type yarn, and a pattern's symbol for latent attention."""
    for name in YARN_SETTINGS:
        if getattr(args, name) is None:
            setattr(args, name, getattr(ModelConfig, name))
    if args.position_embedding_type == "yarn":
        if args.rope_type == "rope":
            raise InputError("--rope-type rope contradicts --position-embedding-type yarn")
        args.position_embedding_type, args.rope_type = "rope", "yarn"
        args.given |= {"rope_type"}
    for name in ("hybrid_layer_pattern", "hybrid_override_pattern"):
        if _LATENT_SYMBOL in (pattern := getattr(args, name) or ""):
            if layer_spec.ATTENTION in pattern:
                raise InputError(f"the layer pattern {pattern!r} mixes latent attention (+) and ordinary attention (*)")
            setattr(args, name, pattern.replace(_LATENT_SYMBOL, layer_spec.ATTENTION))
            args.multi_latent_attention = True
            args.given |= {"multi_latent_attention"}
