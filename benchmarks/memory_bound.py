"""Builds memory_bound.cu against the CUDA back end, with the toolkit's nvcc, and runs it."""

import subprocess
import tempfile
from pathlib import Path

import report

from megac.devices import LIBRARIES

HERE = Path(__file__).parent


def main() -> None:
    report.need_gpu()
    with tempfile.TemporaryDirectory() as folder:
        program, library = (
            Path(folder, "memory_bound"),
            [f"-L{LIBRARIES}", "-l:cuda.so", f"-Xlinker=-rpath={LIBRARIES}"],
        )
        subprocess.run(
            ["nvcc", "-O2", f"-I{HERE.parent}", HERE / "memory_bound.cu", *library, "-o", program], check=True
        )
        subprocess.run([program], check=True)


if __name__ == "__main__":
    main()
