"""Whether to save and stop before the end. All ranks come to the same answer."""

import signal
import threading
import time
from argparse import Namespace
from typing import Any, Self

from megac import mpu
from megac.errors import InputError


class Stopper:
    def __init__(self, args: Namespace) -> None:
        self._args, self._start, self._was_signalled = args, time.monotonic(), False

    def __enter__(self) -> Self:
        if self._args.exit_signal_handler:
            if threading.current_thread() is not threading.main_thread():
                raise InputError("--exit-signal-handler works only in the main thread")
            self._outer_handler = signal.signal(signal.SIGTERM, self._note_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._args.exit_signal_handler:
            signal.signal(signal.SIGTERM, self._outer_handler or signal.SIG_DFL)

    def _note_signal(self, *signal_and_frame: Any) -> None:
        self._was_signalled = True

    def reason(self, iteration: int) -> str | None:
        args = self._args
        if args.exit_signal_handler or args.exit_duration_in_mins:
            own = self._was_signalled, (time.monotonic() - self._start) / 60
            signalled, minutes = map(max, zip(*mpu.get_world_group().gather_objects(own), strict=True))
            if signalled:
                return "exiting program after receiving SIGTERM."
            if args.exit_duration_in_mins and minutes > args.exit_duration_in_mins:
                return f"exiting program after {minutes} minutes"
        if args.exit_interval and iteration % args.exit_interval == 0:
            return f"exiting program at iteration {iteration}"
        return None
