"""What a section's script prints: Markdown tables, a chart, or why it measured nothing."""

import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, NoReturn

UNMEASURED = 77  # a script's exit status
CHARTS = "MEGAC_BENCH_CHARTS"  # the variable that names the folder for charts; without it none is drawn


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, style: str) -> str:
        unit = "" if style.endswith("%") else "x"
        return f"**{self.value:{style}}{unit}** ({self.low:{style}} to {self.high:{style}})"


def estimate(samples: Iterable[float]) -> Estimate:
    """The median, with its 95% confidence interval by the sign test. Under nine samples, that is their range."""
    ordered = sorted(samples)
    count, outside = len(ordered), 0
    while 2 * sum(math.comb(count, below) for below in range(outside + 2)) <= 0.05 * 2**count:
        outside += 1
    return Estimate(median(ordered), ordered[outside], ordered[-1 - outside])


def row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(row, (header, ["---"] * len(header), *rows)))


def columns(corner: str, figures: Mapping[str, Mapping[str, str]]) -> str:
    """A table from each column's figures, by the names of the rows."""
    names = next(iter(figures.values()))
    return table([corner, *figures], ([name, *(column[name] for column in figures.values())] for name in names))


def speed_and_memory(run: Mapping[str, Any]) -> str:
    return f"{run['tokens_per_s']:,.0f} tokens/s, {run['peak_bytes'] / 2**20:,.0f} MiB"


def unmeasured(reason: str) -> NoReturn:
    print(f"Unmeasured: {reason}.")
    sys.exit(UNMEASURED)


def need_gpu() -> None:
    from megac.core.devices import why_no_cuda

    if reason := why_no_cuda():
        unmeasured(reason)


def need_bf16_instructions() -> None:
    """Without them PyTorch's bf16 GEMMs take several seconds a step, which is no comparison."""
    if "bf16" not in Path("/proc/cpuinfo").read_text():
        unmeasured("this processor has no bf16 instructions")


def chart(name: str, panels: Mapping[str, Mapping[str, float]]) -> str:
    """Draws each panel's figure for each side as bars, and returns the Markdown that shows them."""
    if CHARTS not in os.environ:
        return ""
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": name, "axes.spines.top": False, "axes.spines.right": False}
    figure, row = plt.subplots(1, len(panels), figsize=(9, 2.2), sharey=True, layout="constrained")
    for axes, (title, figures) in zip(row, panels.items(), strict=True):
        sides = list(figures)[::-1]
        colours = ["#1f6feb" if side == "megac" else "#9aa4ae" for side in sides]
        axes.barh(sides, [figures[side] for side in sides], color=colours)
        axes.set_title(title, loc="left", fontsize=10)
    figure.savefig(Path(os.environ[CHARTS], f"{name}.svg"), metadata={"Date": None})
    return f"![{' and '.join(panels)} of each side]({name}.svg)"
