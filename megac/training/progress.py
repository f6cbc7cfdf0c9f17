"""A job's history of metrics, and its progress bar: tqdm's on a terminal, and a bar with a live plot in a notebook."""

import html
import io
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from tqdm import tqdm


def _new_figure() -> Any:
    from matplotlib.figure import Figure

    class NotebookFigure(Figure):
        def _repr_png_(self) -> bytes:
            """IPython's display protocol. A plain Figure is shown only once pyplot is in use."""
            self.savefig(picture := io.BytesIO(), format="png")
            return picture.getvalue()

    return NotebookFigure(figsize=(7, 3.5), layout="constrained")


class History(list[dict[str, Any]]):
    """One record for each logged step, as in the metrics file. `evaluations` has one for each evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self.evaluations: list[dict[str, Any]] = []

    def _first_key(self) -> str:
        """The name of the first loss, which is the key after "iteration"."""
        return next((key for record in self for key in record if key != "iteration"), "lm loss")

    def plot(self, key: str | None = None) -> Any:
        """Plots one key, by default the first loss, by iteration. Returns a matplotlib figure; needs `[notebook]`."""
        if key == "expert load":
            return self.plot_expert_load()
        key, keys = key or self._first_key(), {name for record in (*self, *self.evaluations) for name in record}
        if keys and key not in keys:
            raise KeyError(f"the history has no {key!r}; it has {', '.join(sorted(keys))}")
        figure = _new_figure()
        axes = figure.subplots()
        validations = [record for record in self.evaluations if record["split"] == "validation"]
        for label, records, style in (("training", self, "-"), ("validation", validations, "o")):
            if points := [(record["iteration"], record[key]) for record in records if record.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style if len(points) > 1 else "o", label=label)
                axes.legend(loc="upper right")
        axes.set(xlabel="iteration", ylabel=key)
        axes.grid(alpha=0.3)
        return figure

    def plot_expert_load(self, layer: int | None = None) -> Any:
        """Plots each expert's load over its layer's mean: of all layers in the last record, or of one in each."""
        from matplotlib.colors import TwoSlopeNorm

        if not (records := [record for record in self if "expert load" in record]):
            raise KeyError("the history has no 'expert load', which only a model with experts logs")
        rows, title = records[-1]["expert load"], f"iteration {records[-1]['iteration']}"
        if layer is not None:
            if str(layer) not in rows:
                raise KeyError(f"layer {layer} has no experts; the layers {', '.join(rows)} do")
            rows, title = (
                {str(each["iteration"]): each["expert load"][str(layer)] for each in records},
                f"layer {layer}",
            )
        loads = np.array(list(rows.values()))
        loads = loads * loads.shape[1] / loads.sum(1, keepdims=True).clip(1)
        figure = _new_figure()
        axes = figure.subplots()
        colors = TwoSlopeNorm(1, 0, max(loads.max(), 2))
        figure.colorbar(axes.imshow(loads, "RdBu_r", colors, aspect="auto"), label="load / mean load")
        step = -(-len(rows) // 12)
        axes.set_yticks(range(len(rows))[::step], list(rows)[::step])
        axes.locator_params("x", integer=True)
        axes.set(xlabel="expert", ylabel="layer" if layer is None else "iteration", title=title)
        return figure

    def __repr__(self) -> str:
        key, parts = self._first_key(), [f"{len(self)} records", f"{len(self.evaluations)} evaluations"]
        if logged := [record for record in self if record.get(key) is not None]:
            ends = (f"{record[key]:.4g} at iteration {record['iteration']}" for record in (logged[0], logged[-1]))
            parts.append(f"{key} from {' to '.join(ends)}")
        return f"History({', '.join(parts)})"


_BAR_SECONDS = 0.2  # the least time between two redraws in a notebook
_PLOT_SECONDS = 2.0
_MAX_PLOT_OVERHEAD = 0.05  # the fraction of the job's time that plotting may take


class ProgressBar:
    """The interface of a progress bar. This base class shows nothing."""

    def update(self, iteration: int, losses: Mapping[str, float]) -> None:
        pass

    def paused(self) -> AbstractContextManager[None]:
        """A context in which printing does not garble the bar."""
        return nullcontext()

    def close(self) -> None:
        pass


def _summary(losses: Mapping[str, float]) -> str:
    return ", ".join(f"{key} {value:.3f}" for key, value in losses.items())


class _Tqdm(tqdm):  # type: ignore[misc, type-arg, unused-ignore]
    monitor_interval = 0  # tqdm's monitor thread would outlive the job


class _TerminalBar(ProgressBar):
    def __init__(self, first: int, last: int) -> None:
        self._bar = _Tqdm(total=last, initial=first, unit="step")

    def update(self, iteration: int, losses: Mapping[str, float]) -> None:
        self._bar.set_postfix_str(_summary(losses), refresh=False)
        self._bar.update()

    def paused(self) -> AbstractContextManager[None]:
        return _Tqdm.external_write_mode()

    def close(self) -> None:
        self._bar.close()


class _NotebookBar(ProgressBar):
    """Shows HTML and an image, which need no widgets and stay in the saved notebook. The plot has every step."""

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
        self._plot_is_due = end + max(_PLOT_SECONDS, (end - start) / _MAX_PLOT_OVERHEAD)

    def update(self, iteration: int, losses: Mapping[str, float]) -> None:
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
def progress_bar(first: int, last: int, history: History) -> Iterator[ProgressBar]:
    """Shows a bar for the iterations after `first`, up to `last`, if the job runs in a notebook or on a terminal."""
    if _is_notebook():
        progress: ProgressBar = _NotebookBar(first, last, history.evaluations)
    else:
        progress = _TerminalBar(first, last) if sys.stderr.isatty() else ProgressBar()
    try:
        yield progress
    finally:
        progress.close()
