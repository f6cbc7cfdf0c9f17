"""Runs the compiler with warnings as errors, and clang-tidy, on the named C files or on all of them."""

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-I.", "-fopenmp-simd", '-DMG_VECTOR_LEVEL="baseline"']
FLAGS += ["-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"]
FLAGS += [f"-isystem{folder}" for folder in (sysconfig.get_path("include"), numpy.get_include())]


def complaints(source: str) -> str:
    commands = ["cc", *FLAGS, "-fsyntax-only", source], ["clang-tidy", "--quiet", source, "--", *FLAGS]
    runs = [subprocess.run(command, capture_output=True, text=True, check=False) for command in commands]
    return "".join(run.stdout + run.stderr for run in runs if run.returncode)


if __name__ == "__main__":
    folders = "csrc", "kernels", "megac"
    sources = sys.argv[1:] or [str(path) for folder in folders for path in Path(folder).rglob("*.c")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit("".join(pool.map(complaints, sources)) or None)
