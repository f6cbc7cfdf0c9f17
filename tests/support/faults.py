"""Fault injection: failing file operations, and damaged bytes or JSON."""

import os
from contextlib import contextmanager
from unittest import mock

CALLS = ("write", "fsync", "replace", "mkdir", "unlink", "rmdir")


@contextmanager
def before_each_file_operation(action):
    """Calls `action(name, *arguments)` before each file operation, except those that the action itself makes."""
    is_busy = False

    def wrap(name, real):
        def call(*args, **kwargs):
            nonlocal is_busy
            if not is_busy:
                is_busy = True
                try:
                    action(name, *args)
                finally:
                    is_busy = False
            return real(*args, **kwargs)

        return call

    with mock.patch.multiple(os, **{name: wrap(name, getattr(os, name)) for name in CALLS}):
        yield


def at_operation(number, action):
    """Returns a hook that calls `action` at the operation with this number. Its `count` is the operations so far."""

    def step(*_):
        step.count += 1
        if step.count == number:
            action()

    step.count = 0
    return step


def full_disk():
    raise OSError(28, "No space left on device")


def damaged(data, rng):
    """Returns the bytes with a few changed, dropped or repeated, and sometimes truncated."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, length = rng.integers(len(data) + 1), rng.integers(1, 9)
        part = data[at : at + length]
        data[at : at + length] = [rng.bytes(len(part)), rng.bytes(1) + part[1:], b"", part * 2][rng.integers(4)]
    return bytes(data[: rng.integers(len(data) + 1)] if rng.random() < 0.05 else data)


ODD_VALUES = (None, True, 0, -1, 3, 10**6, 10**30, 0.5, float("nan"), float("inf"), "", "x", "../x", [], [1], [[]], {})


def with_odd_value(record, rng):
    """Returns a copy of a JSON object in which one entry, at any depth, is missing or one of ODD_VALUES."""
    key = list(record)[rng.integers(len(record))]
    if isinstance(record[key], dict) and record[key] and rng.random() < 0.9:
        return record | {key: with_odd_value(record[key], rng)}
    if rng.random() < 0.1:
        return {name: value for name, value in record.items() if name != key}
    return record | {key: ODD_VALUES[rng.integers(len(ODD_VALUES))]}
