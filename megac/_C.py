"""Python prefers the compiled megac._C to this file, so this runs only in a checkout that has not been built."""

raise ImportError("megac's C extension has not been built for this Python: run `make build`, or `pip install .`")
