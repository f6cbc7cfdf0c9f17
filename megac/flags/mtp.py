"""The flags of multi-token prediction (MTP)."""

from argparse import ArgumentParser, Namespace
from typing import Any

from megac.errors import InputError
from megac.flags.types import FlagGroup, nonneg_float, nonneg_int
from megac.model.config import MTP_SETTINGS
from megac.model.layer_spec import DEPTH_SEPARATOR


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Multi-token prediction (MTP)")
    add.value("--mtp-num-layers", nonneg_int, None, "how many further tokens to predict; a hybrid's pattern says that")
    add.value("--mtp-loss-scaling-factor", nonneg_float, 0.1, "the weight of the mean of their losses")
    add.switch("--mtp-use-repeated-layer", "one set of weights for all depths")
    add.switch("--mtp-detach-heads", "their losses train neither the decoder, the embedding nor the output layer")


def resolve(args: Namespace) -> None:
    if args.glm and (args.mtp_num_layers or DEPTH_SEPARATOR in (args.hybrid_layer_pattern or "")):
        raise InputError(
            "multi-token prediction (--mtp-num-layers, or / in a pattern) does not work with GLM's objective, whose "
            "spans are shuffled, so that the token after the next need not follow it in the text"
        )


def model_settings(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in MTP_SETTINGS}
