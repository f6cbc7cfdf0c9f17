"""Renders an untrusted Jinja template, in bounded time and memory.

Jinja's sandbox keeps a template away from files and Python's internals, but not from `9 ** 9 ** 9` or a string of a
terabyte. So it runs in a child process, jinja_worker.py, which the kernel holds to the limits below.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from megac.errors import InputError

MAX_CPU_SECONDS = 3.0
MAX_MEMORY = 512 << 20
MAX_CHARACTERS = 1 << 22


class TemplateRefusal(InputError):
    """The template raised an error for these messages. It may take others."""


class _Worker:
    """Starts with the first request, and again after one that ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> dict[str, str]:
        with self._lock:
            if self._process is None:
                command = [sys.executable, "-P", str(Path(__file__).with_name("jinja_worker.py")), str(MAX_MEMORY)]
                pipe = subprocess.PIPE  # In a session of its own, it gets no Ctrl-C. It ends when this pipe closes.
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
            process, reply = self._process, b""
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(request + b"\n")
                    process.stdin.flush()
                    reply = process.stdout.readline()
            finally:
                if not reply.endswith(b"\n"):  # after Ctrl-C too, or the next request would get this one's reply
                    self.stop()
        if reply.endswith(b"\n"):
            return json.loads(reply)
        if process.returncode == -signal.SIGPROF:
            return {"fault": f"ran for more than the limit of {MAX_CPU_SECONDS:g} seconds"}
        return {"fault": f"ended the process that renders it, with status {process.returncode}"}

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()


_workers: dict[int, _Worker] = {}  # by process id, since a forked child must not share its parent's pipes


@atexit.register
def _stop_worker() -> None:
    if worker := _workers.get(os.getpid()):
        worker.stop()


def render(template: str, variables: Mapping[str, Any], now: datetime, marks: tuple[str, str] = ("", "")) -> str:
    """`now` is the time for strftime_now. `marks` are put around the text of each {% generation %} block."""
    request: dict[str, Any] = {"template": template, "variables": variables, "now": now.isoformat(), "marks": marks}
    request |= {"seconds": MAX_CPU_SECONDS, "characters": MAX_CHARACTERS}
    try:
        line = json.dumps(request).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a chat template takes only what JSON can hold: {error}") from None
    reply = _workers.setdefault(os.getpid(), _Worker()).ask(line)
    if "fault" in reply:
        raise InputError(f"the chat template {reply['fault']}")
    if "error" in reply:
        raise TemplateRefusal(f"the chat template refuses the messages: {reply['error']!r}")
    return reply["text"]
