"""The numbers of a finished job.

Showing how far a job is: a bar on a terminal, and in a notebook a bar and a plot that are redrawn in place.
"""

import html
import io
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm


def _png(figure: Any) -> bytes:
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


class History(list[dict[str, Any]]):
    """One record for each logged step, as in the metrics file. `evaluations` has one for each evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self.evaluations: list[dict[str, Any]] = []

    def _first_key(self) -> str:
        """In a record the losses follow the iteration."""
        return next((key for record in self for key in record if key != "iteration"), "lm loss")

    def plot(self, key: str | None = None) -> Any:
        """A matplotlib figure of one key, by default the first loss, against the iteration. Needs `[notebook]`."""
        from matplotlib.figure import Figure

        key, keys = key or self._first_key(), {name for record in (*self, *self.evaluations) for name in record}
        if keys and key not in keys:
            raise KeyError(f"the history has no {key!r}; it has {', '.join(sorted(keys))}")
        figure = Figure(figsize=(7, 3.5), layout="constrained")
        axes = figure.subplots()
        validations = [record for record in self.evaluations if record["split"] == "validation"]
        for label, records, style in (("training", self, "-"), ("validation", validations, "o")):
            if points := [(record["iteration"], record[key]) for record in records if record.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style if len(points) > 1 else "o", label=label)
                axes.legend(loc="upper right")
        axes.set(xlabel="iteration", ylabel=key)
        axes.grid(alpha=0.3)
        vars(figure)["_repr_png_"] = partial(_png, figure)  # else a notebook draws it only once pyplot is in use
        return figure

    def __repr__(self) -> str:
        key, parts = self._first_key(), [f"{len(self)} records", f"{len(self.evaluations)} evaluations"]
        if logged := [record for record in self if record.get(key) is not None]:
            ends = (f"{record[key]:.4g} at iteration {record['iteration']}" for record in (logged[0], logged[-1]))
            parts.append(f"{key} from {' to '.join(ends)}")
        return f"History({', '.join(parts)})"


_BAR_SECONDS = 0.2  # between two drawings, at the least
_PLOT_SECONDS = 2.0
_PLOT_SHARE = 0.05  # of the job's time, at the most


class Progress:
    """Shows nothing."""

    def step(self, iteration: int, losses: Mapping[str, float]) -> None:
        pass

    def aside(self) -> AbstractContextManager[None]:
        """A context in which to print."""
        return nullcontext()

    def close(self) -> None:
        pass


def _summary(losses: Mapping[str, float]) -> str:
    return ", ".join(f"{key} {value:.3f}" for key, value in losses.items())


class _Bar(tqdm):  # type: ignore[misc, type-arg, unused-ignore]
    monitor_interval = 0  # tqdm's watching thread would outlive the job


class _OnTerminal(Progress):
    def __init__(self, first: int, last: int) -> None:
        self._bar = _Bar(total=last, initial=first, unit="step")

    def step(self, iteration: int, losses: Mapping[str, float]) -> None:
        self._bar.set_postfix_str(_summary(losses), refresh=False)
        self._bar.update()

    def aside(self) -> AbstractContextManager[None]:
        return _Bar.external_write_mode()

    def close(self) -> None:
        self._bar.close()


class _InNotebook(Progress):
    """Plain HTML and a picture, which need no widgets and stay in the saved notebook. It plots every step."""

    def __init__(self, first: int, last: int, evaluations: list[dict[str, Any]]) -> None:
        display = import_module("IPython.display")
        self._first, self._last, self._iteration, self._start = first, last, first, time.monotonic()
        self._losses: Mapping[str, float] = {}
        self._curve = History()
        self._curve.evaluations = evaluations
        self._bar, self._plot = display.DisplayHandle(), display.DisplayHandle()
        self._bar_is_due, self._plot_is_due = self._start, self._start + _PLOT_SECONDS
        self._can_plot = find_spec("matplotlib") is not None
        self._bar.display(self._bar_bundle(), raw=True)
        self._plot.display({"text/plain": "" if self._can_plot else "A plot needs the extra [notebook]."}, raw=True)

    def _bar_bundle(self) -> dict[str, str]:
        done, seconds = self._iteration, time.monotonic() - self._start
        text = tqdm.format_meter(
            done,
            self._last,
            seconds,
            unit="step",
            bar_format="{r_bar}",
            postfix=_summary(self._losses),
            initial=self._first,
        ).removeprefix("| ")
        bar = f'<progress value="{done}" max="{self._last}" style="width: 20em"></progress> {html.escape(text)}'
        return {"text/html": bar, "text/plain": text}

    def _draw_plot(self) -> None:
        start = time.monotonic()
        if self._can_plot and self._curve:
            self._plot.update(self._curve.plot())
        end = time.monotonic()
        self._plot_is_due = end + max(_PLOT_SECONDS, (end - start) / _PLOT_SHARE)

    def step(self, iteration: int, losses: Mapping[str, float]) -> None:
        self._iteration, self._losses, now = iteration, losses, time.monotonic()
        self._curve.append({"iteration": iteration, **losses})
        if now >= self._bar_is_due:
            self._bar.update(self._bar_bundle(), raw=True)
            self._bar_is_due = now + _BAR_SECONDS
        if now >= self._plot_is_due:
            self._draw_plot()

    def close(self) -> None:
        self._bar.update(self._bar_bundle(), raw=True)
        self._draw_plot()


def _is_notebook() -> bool:
    """Of IPython's shells, only a Jupyter kernel's has `kernel`."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextmanager
def shown(first: int, last: int, history: History) -> Iterator[Progress]:
    """Of the steps after `first`, up to `last`, in the way that suits where the job runs."""
    if _is_notebook():
        progress: Progress = _InNotebook(first, last, history.evaluations)
    else:
        progress = _OnTerminal(first, last) if sys.stderr.isatty() else Progress()
    try:
        yield progress
    finally:
        progress.close()
