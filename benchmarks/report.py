"""Results as Markdown tables and a chart, and writing them into docs/performance.md."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from training import Comparison
from workload import WORKLOADS

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def hardware(comparisons: Sequence[Comparison]) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    runs = [run for comparison in comparisons for side in comparison.runs.values() for run in side]
    devices, versions = ("; ".join(sorted({run[key] for run in runs if key in run})) for key in ("device", "version"))
    cores = f"{len(os.sched_getaffinity(0))} cores of {found[1] if found else 'an unnamed processor'}"
    return f"Measured on {cores}, with megac on {devices}; beside PyTorch {versions}."


def targets(comparisons: Sequence[Comparison], unmeasured: dict[str, str]) -> str:
    rows, measured = [], {comparison.workload: comparison for comparison in comparisons}
    for name in (name for name in WORKLOADS if name in measured or name in unmeasured):
        target = {"against": "eager"} | WORKLOADS[name].get("target", {})
        peer, cells = f"PyTorch {target['against']}", [unmeasured.get(name)] * 2
        if found := measured.get(name):
            cells = [f"**{found.speed_ratio(target['against']):.2f}x**", f"**{found.ratio(peer, 'peak_bytes'):.2f}x**"]
        goals = [f"{target[key]}x" if key in target else "none" for key in ("speed", "memory")]
        rows.append([f"`{name}`", peer, cells[0], goals[0], cells[1], goals[1]])
    return table(["Workload", "Peer", "Tokens a second", "Target", "Peak memory", "Target"], rows)


def details(comparisons: Sequence[Comparison]) -> str:
    rows = [
        [
            f"`{found.workload}`",
            side,
            f"{found.figure(side, 'tokens_per_s'):,.0f}",
            f"{found.figure(side, 'peak_bytes') / 2**20:,.0f}",
            f"{runs[0]['first_step_s']:.1f}",
            "" if side == "megac" else f"{found.gap(side, 'losses'):.0e}",
        ]
        for found in comparisons
        for side, runs in found.runs.items()
    ]
    return table(["Workload", "Side", "Tokens a second", "Peak MiB", "Seconds to step 1", "Loss differs by"], rows)


def draw_chart(comparisons: Sequence[Comparison]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "megac",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    measures = [("tokens_per_s", "tokens a second", 1), ("peak_bytes", "peak MiB", 2**20)]
    size = (9, 2.1 * len(comparisons))
    figure, rows = plt.subplots(len(comparisons), 2, figsize=size, sharey="row", squeeze=False, layout="constrained")
    for found, row in zip(comparisons, rows, strict=True):
        sides = list(found.runs)[::-1]
        for axes, (key, label, unit) in zip(row, measures, strict=True):
            colours = ["#1f6feb" if side == "megac" else "#9aa4ae" for side in sides]
            axes.barh(sides, [found.figure(side, key) / unit for side in sides], color=colours)
            axes.set_title(f"{found.workload}: {label}", loc="left", fontsize=10)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


def write_section(name: str, text: str) -> None:
    """Replaces what lies between <!-- name --> and <!-- end -->."""
    before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
    if not start:
        raise ValueError(f"{PAGE} has no section {name}")
    PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index('<!-- end -->') :]}")
