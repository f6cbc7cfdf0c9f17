"""Megatron's command line. Each module here adds a group of flags, and checks them."""

from megac.flags.parser import build_parser, parse_args

__all__ = ["build_parser", "parse_args"]
