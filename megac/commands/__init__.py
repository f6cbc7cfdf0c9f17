"""The subcommands of `megac`. The first line of each docstring is its help."""
