"""The flags of LoRA. ModelConfig checks them, since the rank may come from a checkpoint."""

from argparse import ArgumentParser, Namespace
from typing import Any

from megac.flags.types import FlagGroup, fraction, pos_float, pos_int
from megac.model.lora_targets import LORA_SETTINGS


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "LoRA")
    add.value("--lora-rank", pos_int, None, "freeze the model, and train adapters of this rank")
    add.value("--lora-alpha", pos_float, None, "an adapter's output is scaled by alpha / rank; default the rank")
    add.value("--lora-dropout", fraction, 0.0, "the dropout of an adapter's input")
    targets = "the linear layers to adapt, by Megatron's or Hugging Face's names; default all-linear"
    add.value("--lora-targets", str, None, targets, nargs="+", metavar="NAME")


def model_settings(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in LORA_SETTINGS}
