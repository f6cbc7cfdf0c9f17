"""The table of GPU targets, from the figures that `make gpu-check` wrote beside its report."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attention
import report
from workload import FP8_BASELINE, FP8_PEER, FP8_WORKLOADS, GPU_WORKLOADS, VARIANTS, WORKLOADS, gap, workload_named

Figures = Mapping[str, dict[str, Any]]  # what each step printed, by its name
HEADER = "Work", "megac", *(f"PyTorch, {name}" for name in VARIANTS.values()), "Speed", "Peak memory"
FP8_HEADER = (
    f"FP8 recipe for `{FP8_BASELINE}`",
    "megac",
    "Over megac in bf16",
    "Over PyTorch in bf16",
    "Over PyTorch in FP8",
)
UNMEASURED = "unmeasured"
# megac by default, and when it recomputes the outputs of norms and activations: the suffixes of a step and of a row.
MODES = {"": "", "/selective": ", selective recompute"}


def verdict(ratio: float, target: float, is_met: bool, is_whole: bool = True) -> str:
    """Against only one of the peer's variants, a target cannot be called met."""
    word = "missed" if not is_met else "met" if is_whole else "one variant only"
    return f"**{ratio:.2f}x** ({word}; target {target:.2f}x)"


def faults(name: str, figures: Figures) -> list[str]:
    """Why a step's figures cannot be trusted."""
    side, work, *_ = name.split("/")
    found = figures[name]
    if work == "attention":
        return attention.disagreements(figures.get("megac/attention", found), found)
    if not all(map(math.isfinite, [*found["losses"], *found["grad_norms"]])):
        return ["a loss or a gradient norm is not finite"]
    workload = workload_named(work)
    if side == "peer" and workload.has_dropout:  # it draws other masks
        return []
    reference = FP8_BASELINE if side == "megac" and work in FP8_WORKLOADS else work
    return list(workload.disagreements(figures.get(f"megac/{reference}", found), found))


def describe(name: str, figures: Figures) -> str:
    """A step's figures in one line."""
    side, work, *_ = name.split("/")
    found, ours = figures[name], figures.get(f"megac/{work}")
    if work == "attention":
        return attention.range_of_rates(found)
    if side == "megac":
        return f"{report.speed_and_memory(found)}, last loss {found['losses'][-1]:.4f}"
    losses = f", losses within {gap(ours, found, 'losses'):.0e} of megac's" if ours else ""
    return f"{report.speed_and_memory(found)}{losses}, PyTorch {found['version']}"


def training_rows(name: str, figures: Figures) -> Iterator[list[str]]:
    target, peers = WORKLOADS[name]["target"], [f"peer/{name}/{variant}" for variant in VARIANTS]
    measured = [figures[peer] for peer in peers if peer in figures]
    for suffix, label in MODES.items():
        sides = f"megac/{name}{suffix}", *peers
        row = [report.speed_and_memory(figures[side]) if side in figures else UNMEASURED for side in sides]
        if any(faults(side, figures) for side in sides if side in figures):
            row += ["the losses disagree"] * 2
        elif sides[0] in figures and measured:
            fastest, is_whole = max(measured, key=lambda run: run["tokens_per_s"]), len(measured) == len(peers)
            speed, memory = (figures[sides[0]][key] / fastest[key] for key in ("tokens_per_s", "peak_bytes"))
            row += [verdict(speed, target["speed"], speed >= target["speed"], is_whole)]
            row += [verdict(memory, target["memory"], memory <= target["memory"], is_whole)]
        else:
            row += [f"{UNMEASURED} (target {target[key]:.2f}x)" for key in ("speed", "memory")]
        yield [f"`{name}`{label}", *row]


def fp8_row(name: str, figures: Figures) -> list[str]:
    target, ours = WORKLOADS[name]["target"], f"megac/{name}"

    def over(sides: list[str], goal: float | None = None) -> str:
        measured = [side for side in sides if side in figures]
        if ours not in figures or not measured:
            return f"{UNMEASURED} (target {goal:.2f}x)" if goal else UNMEASURED
        if any(faults(side, figures) for side in (ours, *measured)):
            return "the losses disagree"
        speed = figures[ours]["tokens_per_s"] / max(figures[side]["tokens_per_s"] for side in measured)
        return verdict(speed, goal, speed >= goal, measured == sides) if goal else f"**{speed:.2f}x**"

    return [
        WORKLOADS[name]["config"]["fp8_recipe"],
        report.speed_and_memory(figures[ours]) if ours in figures else UNMEASURED,
        over([f"megac/{FP8_BASELINE}"], target["over_bf16"]),
        over([f"peer/{FP8_BASELINE}/{variant}" for variant in VARIANTS], target["speed"]),
        over([f"peer/{FP8_PEER}/masters"]),
    ]


def attention_row(figures: Figures) -> list[str]:
    ours, theirs = figures.get("megac/attention"), figures.get("peer/attention")
    speed = f"{UNMEASURED} (target {attention.TARGET:.2f}x)"
    if ours and theirs:
        worst = min(other / own for own, other in zip(ours["seconds"], theirs["seconds"], strict=True))
        speed = verdict(worst, attention.TARGET, worst >= attention.TARGET)
        speed = "the results disagree" if faults("peer/attention", figures) else speed
    rates = (
        f"{attention.range_of_rates(run)}{label}" if run else UNMEASURED
        for run, label in ((ours, ""), (theirs, " (cuDNN)"))
    )
    return ["Attention, in its worst case", *rates, "", speed, ""]


def table(figures: Figures) -> str:
    rows = [row for name in GPU_WORKLOADS for row in training_rows(name, figures)]
    in_fp8 = report.table(FP8_HEADER, [fp8_row(name, figures) for name in FP8_WORKLOADS])
    return f"{report.table(HEADER, [*rows, attention_row(figures)])}\n\n{in_fp8}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the .json file beside the report")
    path = parser.parse_args().figures
    if not path.exists():
        report.unmeasured(f"there is no {path}, which make gpu-check writes")
    written = json.loads(path.read_text())
    if written["rehearsal"] or not written["figures"]:
        report.unmeasured(f"{path} has no figure from a card")
    print(f"{table(written['figures'])}\n\nOn {written['card']}.")


if __name__ == "__main__":
    main()
