"""Megatron's command-line arguments. A module's `add_flags` defines its flags, and its `resolve` validates them."""

from megac.flags.parser import build_parser, parse_args

__all__ = ["build_parser", "parse_args"]
