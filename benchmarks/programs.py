"""Builds the benchmarks that are CUDA programs, against megac's backend: those named, or all."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from workload import REHEARSAL

from megac.core.devices import LIBRARIES, cuda_release

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
CUBLAS, NVIDIA = f"libcublasLt.so.{cuda_release()}", find_spec("nvidia")
WHEELS = [
    library.parents[1]
    for folder in (NVIDIA and NVIDIA.submodule_search_locations) or []
    for library in Path(folder).glob(f"*/lib/{CUBLAS}")
]
# A toolkit may lack cuBLAS. Where a wheel has it too, the programs take the wheel's, as megac does.
FOLDERS = [LIBRARIES, *(wheel / "lib" for wheel in WHEELS)]
ENVIRONMENT = os.environ | {
    "LD_LIBRARY_PATH": os.pathsep.join([*map(str, FOLDERS), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
}


def build(name: str) -> Path:
    if REHEARSAL:
        subprocess.run(["make", "-s", "-f", "tests/cudasim/Makefile", f"build/sim/{name}"], cwd=ROOT, check=True)
        return ROOT / "build" / "sim" / name
    source, program = HERE / f"{name}.cu", ROOT / "build" / "benchmarks" / name
    inputs = source, HERE / "program.cuh", LIBRARIES / "cuda.so"
    if not program.exists() or program.stat().st_mtime < max(path.stat().st_mtime for path in inputs):
        program.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-O2", "-std=c++17", f"-I{ROOT}", *(f"-Xcompiler=-idirafter,{wheel}/include" for wheel in WHEELS)]
        flags += [*(f"-L{folder}" for folder in FOLDERS), "-l:cuda.so", f"-l:{CUBLAS}"]
        subprocess.run(["nvcc", source, *flags, "-o", program], env=ENVIRONMENT, check=True)
    return program


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(source.stem for source in HERE.glob("*.cu")):
        build(name)
