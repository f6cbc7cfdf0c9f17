"""Builds, measures and tests megac on a machine with a GPU, within a deadline and without a network.

Each result is printed and written as it ends: to the report, and beside it to a .log of all output and a .json of the
figures. It goes on past failures, and exits with 0 only if nothing failed, was unmeasured or was left out.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event, Lock
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT / "benchmarks"))

import attention  # noqa: E402
import gpu_plan  # noqa: E402
import report  # noqa: E402
import targets  # noqa: E402
from steps import Step  # noqa: E402
from workload import REHEARSAL  # noqa: E402

GOOD = "passed", "measured", "skipped"
MEASURING = "megac", "peer", "gemms", "memory-bound", "scan", "generation"
REPORTED_LINES, PRINTED_LINES = 150, 12  # of a step's output; the second is for one that went wrong
REHEARSAL_PATIENCE = 20  # the simulator's limits, over a card's


def is_test_file(step: Step) -> bool:
    return step.name.startswith("tests/") and step.name.endswith(".py")


def result_of(step: Step, status: int | None) -> str:
    last_line = (step.output.strip().splitlines() or [""])[-1]
    if status is None:
        return "FAILED: out of time"
    if last_line.endswith("No module named pytest"):
        return "not run: there is no pytest"
    if is_test_file(step):
        counts = ", ".join(re.findall(r"\d+ (?:passed|failed|skipped|errors?)", last_line))
        if status in (0, 5) and "passed" not in counts:  # 5: it selected no test
            return "skipped: it has no test for a card"
        return f"{'FAILED' if status else 'passed'}: {counts or f'status {status}'}"
    if status == report.UNMEASURED:
        return f"unmeasured: {last_line.removeprefix('Unmeasured: ').removesuffix('.')}"
    if status:
        return f"FAILED: status {status}"
    return "measured" if step.name.split("/")[0] in MEASURING else "passed"


def is_good(step: Step) -> bool:
    return step.result.startswith(GOOD)


class Check:
    def __init__(self, steps: list[Step], path: Path, card: str, seconds: float, environment: dict[str, str]) -> None:
        self.steps, self.path, self.card, self.environment = steps, path, card, environment
        self.began, self.figures, self.lock, self.stop = time.monotonic(), {}, Lock(), Event()
        self.deadline, self.obstacle = self.began + seconds, "out of time"
        path.parent.mkdir(parents=True, exist_ok=True)
        gpu_plan.WORK.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".log").write_text("")
        self.write()

    def give_up(self, reason: str) -> None:
        if not self.stop.is_set():
            self.obstacle = reason
            self.stop.set()

    def run(self, stage: list[Step]) -> None:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(self.run_step, [step for step in stage if step in self.steps]))

    def run_step(self, step: Step) -> None:
        if self.stop.is_set() or time.monotonic() >= self.deadline:
            step.result = f"not run: {self.obstacle}"
            return
        try:
            status = step.run(self.deadline, self.stop, self.environment, gpu_plan.WORK)
            step.result = (
                f"not run: {self.obstacle}" if status is None and self.stop.is_set() else result_of(step, status)
            )
        except OSError as error:
            step.result, step.ended = f"FAILED: {error}", time.monotonic()
        with self.lock:
            if step.name.startswith(("megac/", "peer/")):
                self.take_figures(step)
            if step.name == gpu_plan.TEST_LIST and (listed := re.findall(r"(?m)^(tests/\S+): \d+$", step.output)):
                self.steps = [each for each in self.steps if not is_test_file(each) or each.name in listed]
            self.show(step)
            with self.path.with_suffix(".log").open("a") as log:
                log.write(f"==== {step.name}: {step.result}\n$ {step}\n{step.output}\n")
            self.write()

    def take_figures(self, step: Step) -> None:
        """Figures that a step printed are kept even if it failed afterwards."""
        if not (line := re.search(r'^\{".*\}$', step.output, re.M)):
            step.result = "FAILED: it printed no figures" if is_good(step) else step.result
            return
        found: dict[str, Any] = json.loads(line[0])
        self.figures[step.name], step.output = found, step.output.replace(line[0], "")
        if faults := targets.faults(step.name, self.figures):
            step.result = f"FAILED: {', and '.join(faults)}"
        step.result += f"; {targets.describe(step.name, self.figures)}"

    def show(self, step: Step) -> None:
        print(f"[{step.ended - self.began:3.0f} s] {step.name}: {step.result}")
        lines = step.output.strip().splitlines()
        if not is_good(step):
            lines = lines[-PRINTED_LINES:]
        elif step.name.startswith("megac/"):  # its warnings, without its profile
            lines = [line for line in lines if line and not line.startswith("|")]
        elif step.name.startswith(("peer/", "compile/", "tests/", "conformance")):
            lines = []
        print("".join(f"    {line}\n" for line in lines[-REPORTED_LINES:]), end="", flush=True)

    def tables(self) -> str:
        by_case = attention.table("cuda", *map(self.figures.get, ("megac/attention", "peer/attention")))
        return f"{self.card}\n\n## Targets\n\n{targets.table(self.figures)}\n\n## Attention\n\n{by_case}"

    def write(self) -> None:
        rows = [
            [
                step.name,
                step.result,
                *([f"{step.took:.0f}", f"{step.ended - self.began:.0f}"] if step.ended else ["", ""]),
            ]
            for step in self.steps
        ]
        parts = [
            "# make gpu-check",
            self.tables(),
            "## Steps",
            report.table(["Step", "Result", "Seconds", "Ended at"], rows),
        ]
        for step in self.steps:
            lines = step.output.strip().splitlines()[-REPORTED_LINES:]
            if lines and not (is_good(step) and step.name.startswith(("tests/", "compile/"))):
                parts += [f"## {step.name}", "\n".join(["````", f"$ {step}", *lines, "````"])]
        self.path.write_text("\n\n".join(parts) + "\n")
        figures = {"card": self.card, "rehearsal": REHEARSAL, "figures": self.figures}
        self.path.with_suffix(".json").write_text(json.dumps(figures))

    def summary(self) -> str:
        counts = Counter(re.split("[:;]", step.result)[0] for step in self.steps)
        lines = [
            self.tables(),
            "",
            *(f"{step.name}: {step.result}" for step in self.steps if step.ended and not is_good(step)),
        ]
        lines.append(f"Steps: {', '.join(f'{count} {word}' for word, count in counts.items())}. See {self.path}.")
        if left := [step.name for step in self.steps if "out of time" in step.result]:
            lines.append(f"For those that ran out of time: make gpu-check STEPS='{' '.join(left)}'")
        return "\n".join(lines)


def cards() -> list[str]:
    status, listed = subprocess.getstatusoutput("nvidia-smi --query-gpu=name,driver_version --format=csv,noheader")
    return [] if status else listed.splitlines()


def environment_for(card_count: int) -> dict[str, str]:
    inherited = [os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else []
    found = {"PEER_PYTHON": sys.executable, **({"MEGAC_CUDA_ARCHS": "native"} if card_count else {}), **os.environ}
    found |= {"PYTHONPATH": os.pathsep.join([str(ROOT), str(gpu_plan.SITE), *inherited]), "PYTHONUNBUFFERED": "1"}
    found |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1", "MEGAC_TEST_GPU": "1"}
    found |= {"TORCHINDUCTOR_CACHE_DIR": str(gpu_plan.WORK / "inductor")}
    if card_count < 2:
        found["MEGAC_CUDA_SHARED"] = "1"
    library = "build/sim/cuda.so" if REHEARSAL else "megac/lib/cuda.so"
    return found | {"MEGAC_CUDA": str(int(not REHEARSAL)), "MEGAC_CUDA_LIBRARY": str(ROOT / library)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, nargs="?", default=ROOT / "out/gpu-check.md")
    parser.add_argument("--steps", nargs="+", metavar="NAME", help="run only these, such as llama-1b, peer or tests")
    parser.add_argument("--list", action="store_true", help="print the steps, and run none")
    parser.add_argument("--seconds", type=float, default=570, help="the deadline for all steps together")
    args = parser.parse_args()
    if (path := args.report.resolve()).suffix in (".log", ".json"):
        parser.error(f"the report cannot end in {path.suffix}: a file of that name goes beside it")
    os.chdir(ROOT)
    found = [] if REHEARSAL else cards()
    environment = environment_for(len(found))
    builds, stages = gpu_plan.builds(), gpu_plan.stages(environment["PEER_PYTHON"])
    for word in args.steps or []:
        if not any(step.is_named_by(word) for stage in (builds, *stages) for step in stage):
            parser.error(f"no step is named {word}; --list prints them")
    stages = [[step for step in stage if not args.steps or any(map(step.is_named_by, args.steps))] for stage in stages]
    steps = [step for stage in (builds, *stages) for step in stage]
    if args.list:
        print(*(step.name for step in steps), sep="\n")
        return 0
    if missing := gpu_plan.missing_packages():
        parser.error(f"this Python lacks {', '.join(missing)}: install that, or bring `make gpu-wheels`'s build/wheels")
    patience, card = 1, "; ".join(found) or "There is no GPU here: nvidia-smi found none."
    if REHEARSAL:
        patience, card = REHEARSAL_PATIENCE, "A rehearsal in the simulator, at small sizes. No figure here is a card's."
    for step in steps:
        step.seconds *= patience
    check = Check(steps, path, card, args.seconds * patience, environment)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: check.give_up("interrupted"))
    for step in builds:
        check.run([step])
    if any(step.result.startswith("FAILED") for step in builds):
        check.give_up("the build failed")
    elif not found and not REHEARSAL:
        check.give_up("there is no GPU")
    for stage in stages:
        check.run(stage)
    check.write()
    print(f"\n{check.summary()}")
    return int(not all(map(is_good, check.steps)))


if __name__ == "__main__":
    sys.exit(main())
