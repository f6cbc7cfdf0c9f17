"""Fails if a CUDA kernel is missing from the log that the simulator kept during the tests: check_kernels_ran.py LOG."""

import re
import subprocess
import sys
from pathlib import Path

SIMULATOR = Path("build/sim/cuda.so")
KERNEL = re.compile(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(")
# The last of the inlined functions at an address is the kernel itself.
OUTERMOST = re.compile(r"(\w+)(?:<.*>)?\n.*?(kernels/cuda/[^:\n]+):.*\n$")


def defined() -> set[tuple[str, str]]:
    sources = Path("kernels/cuda").rglob("*.cu*")
    return {(name, str(source)) for source in sources for name in KERNEL.findall(source.read_text())}


def launched(offsets: set[str]) -> set[tuple[str, str]]:
    places = subprocess.check_output(["addr2line", "-afie", SIMULATOR], input="\n".join(offsets), text=True)
    readable = subprocess.check_output(["c++filt", "-p"], input=places, text=True)
    return {OUTERMOST.search(place).groups() for place in re.split(r"(?m)^0x\w+\n", readable)[1:]}


def main(log: Path) -> str | None:
    if not SIMULATOR.exists():
        return None
    kernels, variants = defined(), set(log.read_text().split())
    missing = kernels - launched(variants)
    print(f"The tests ran {len(kernels) - len(missing)} of {len(kernels)} CUDA kernels, in {len(variants)} variants.")
    return "\n".join(f"no test runs {name}, of {source}" for name, source in sorted(missing)) or None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
