"""Holds a conversation on a terminal, or with the lines of a pipe. Rank 0 reads and prints."""

import importlib
import io
import queue
import sys
import threading
from contextlib import closing, suppress

from megac import mpu
from megac.errors import InputError
from megac.generation.conversation import Conversation

_HEARTBEAT_SECONDS = 0.2


def _show(text: str, is_note: bool = False) -> None:
    if mpu.get_world_group().rank == 0:
        print(f"megac: {text}\n" if is_note else text, end="", file=sys.stderr if is_note else sys.stdout, flush=True)


def print_answer(conversation: Conversation, text: str) -> None:
    """Prints the answer alone. Notes go to standard error."""
    dropped_before = conversation.dropped_turns
    with closing(conversation.stream(text)) as answer:
        for new in answer:
            _show(new)
    _show("\n")
    if dropped := conversation.dropped_turns - dropped_before:
        turns = f"{dropped} turns were" if dropped > 1 else "turn was"
        _show(f"the oldest {turns} dropped, to fit the context", is_note=True)
    if conversation.ending == "length":
        _show("the answer was cut off at --tokens-to-generate, or at the end of the context", is_note=True)


def _input(prompt: str) -> str | None:
    try:
        return input(prompt)
    except (EOFError, OSError):
        return None


def _read_line(prompt: str) -> str | None:
    """Returns None at the end. While the user types, rank 0 keeps broadcasting, so that no other rank times out."""
    world = mpu.get_world_group()
    if world.size == 1:
        return _input(prompt)
    typed: queue.SimpleQueue[list[str | None]] = queue.SimpleQueue()
    if world.rank == 0:
        threading.Thread(target=lambda: typed.put([_input(prompt)]), daemon=True).start()
    lines: list[str | None] = []
    while not lines:
        with suppress(queue.Empty):
            lines = typed.get(timeout=min(_HEARTBEAT_SECONDS, world.timeout / 4)) if world.rank == 0 else []
        lines = world.broadcast_object(lines)
    return lines[0]


def converse(conversation: Conversation) -> None:
    """Answers each line of standard input. On a terminal, a refused line or an interrupted answer ends nothing."""
    world = mpu.get_world_group()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_terminal := world.broadcast_object(sys.stdin.isatty()):
        with suppress(ImportError):  # not every Python has line editing
            importlib.import_module("readline")
        _show("each line is a message; Ctrl-D ends the conversation", is_note=True)
    while (line := _read_line("> " if is_terminal else "")) is not None:
        try:
            if any("\ud800" <= character <= "\udfff" for character in line):
                raise InputError("the line is not valid text in this locale's encoding")
            if line := line.removeprefix("\ufeff").strip():
                print_answer(conversation, line)
        except InputError as error:
            if not is_terminal:
                raise
            _show(str(error), is_note=True)
        except KeyboardInterrupt:
            if not is_terminal or world.size > 1:  # several ranks would stop at different tokens
                raise
            _show("\n")
    _show("\n" * is_terminal)
