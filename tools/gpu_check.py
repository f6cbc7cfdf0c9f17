"""Builds, tests and benchmarks megac on a machine with a GPU, within a deadline, and writes one report.

It needs no network, goes on past failures, and exits with 0 only if every step ran and passed. Without a GPU it runs
the steps that need none. Only the standard library is imported here, so that a missing package is one failed step.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

WORK, WHEELS = Path("build/gpu-check").resolve(), Path("build/wheels")
SITE = WORK / "site"
PYTHON = shlex.quote(sys.executable)
PYTEST = f"{PYTHON} -m pytest -q -p no:cacheprovider --tb=short -m 'cuda and not long'"
# Sections of docs/performance.md, and the seconds that each may take.
BENCHMARKS = {"memory-bound": 40, "attention": 60, "scan-gpu": 60}
BENCHMARKS |= dict.fromkeys(["gpt2-124m", "llama-1b", "glm-1b", "hybrid-800m", "generation-gpu"], 120)
SHOWN_LINES = 120


@dataclass
class Step:
    name: str
    command: str
    seconds: float
    needs_gpu: bool = True
    result: str = "not run"
    output: str = ""
    took: float = 0

    def run(self, deadline: float, environment: dict[str, str]) -> None:
        began = time.monotonic()
        if began >= deadline:
            self.result = "not run: out of time"
            return
        log = WORK / f"{self.name.replace(' ', '-').replace('/', '-')}.log"
        with log.open("w") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "env": environment}
            process = subprocess.Popen(self.command, shell=True, start_new_session=True, **options)
        try:
            self.result = "FAILED" if process.wait(min(self.seconds, deadline - began)) else "passed"
        except subprocess.TimeoutExpired:
            self.result = "FAILED: out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.output, self.took = log.read_text(errors="replace"), time.monotonic() - began
        print(f"{self.name}: {self.result} ({self.took:.0f} s)", flush=True)


def stages(has_gpu: bool) -> Iterator[list[Step]]:
    """The steps of a stage run side by side. Each benchmark has the card to itself."""
    if WHEELS.is_dir():
        install = f"{PYTHON} -m pip install -q --no-index --no-deps --upgrade --target {shlex.quote(str(SITE))}"
        yield [Step("packages", f"{install} {WHEELS}/*.whl", 60, False)]
    conformance = f"BUILD_DIR={shlex.quote(str(WORK / 'conformance'))} tests/cudasim/conformance/run.sh"
    yield [
        Step("build", f"{PYTHON} setup.py -q build_ext --inplace", 180 if has_gpu else 450, False),
        Step("build the conformance tests", f"{conformance} nvcc", 180 if has_gpu else 450, False),
    ]
    yield [listing := Step("list the tests", f"{PYTEST} -q --collect-only", 60, False)]
    # A kernel's fault spoils its whole process, so each file of tests has its own.
    yield [
        Step("compiler reports", f"{PYTHON} tools/check_cuda.py", 90, False),
        Step("conformance", f"{conformance} gpu", 60),
        *(Step(path, f"{PYTEST} {path}", 120) for path in re.findall(r"(?m)^(tests/\S+\.py): \d+$", listing.output)),
    ]
    for name, seconds in BENCHMARKS.items():
        yield [Step(name, f"{PYTHON} benchmarks/run.py {name}", seconds)]


def report(steps: list[Step], card: str) -> str:
    lines = ["# make gpu-check", "", card, "", "| Step | Result | Seconds |", "|---|---|--:|"]
    lines += [f"| {step.name} | {step.result} | {step.took:.0f} |" for step in steps]
    for step in steps:
        if shown := step.output.strip().splitlines()[-SHOWN_LINES:]:
            lines += ["", f"## {step.name}", "", "```", f"$ {step.command}", *shown, "```"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--seconds", type=float, default=465, help="the deadline for all steps together")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    status, card = subprocess.getstatusoutput("nvidia-smi --query-gpu=name,driver_version --format=csv,noheader")
    has_gpu = status == 0
    card = card if has_gpu else "There is no GPU here (nvidia-smi found none), so only the builds were checked."
    WORK.mkdir(parents=True, exist_ok=True)
    args.report.parent.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([os.getcwd(), str(SITE)])
    environment = {"PEER_PYTHON": sys.executable, **os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    environment |= {"MEGAC_CUDA": "1", "MEGAC_TEST_GPU": "1"}
    if len(card.splitlines()) < 2:
        environment["MEGAC_CUDA_SHARED"] = "1"
    steps: list[Step] = []
    for stage in stages(has_gpu):
        steps += stage
        possible = [step for step in stage if has_gpu or not step.needs_gpu]
        with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)), 2)) as pool:
            list(pool.map(lambda step: step.run(deadline, environment), possible))
        args.report.write_text(report(steps, card))
    passed = sum(step.result == "passed" for step in steps)
    print(f"{card}\n{passed} of {len(steps)} steps passed. The report is {args.report}; whole logs are in {WORK}.")
    return int(passed < len(steps))


if __name__ == "__main__":
    sys.exit(main())
