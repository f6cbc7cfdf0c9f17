"""Builds megac._C and the backends in megac/lib: one for each level of CPU vectors, for CUDA, and for plans.

CUDA is built where there is an nvcc or a driver; MEGAC_CUDA=0 or 1 decides otherwise. Without a toolkit, pip fetches
NVIDIA's compiler for the build. docs/install.md lists the variables that the build reads.
"""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

C_FLAGS = ["-std=gnu11", "-O3", "-g1", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-I."]
C_FLAGS += ["-Wall", "-Wextra", "-Wno-missing-field-initializers"]
# These let loops vectorise. None of them lets the compiler reorder arithmetic on its own, as -ffast-math would.
KERNEL_FLAGS = ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
VECTOR_LEVELS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    VECTOR_LEVELS["avx2"] = ["-mavx2", "-mfma"]
    VECTOR_LEVELS["avx512"] = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    VECTOR_LEVELS["avx512"] += ["-mprefer-vector-width=512"]
if CHOSEN_LEVELS := os.environ.get("MEGAC_CPU_BUILDS", "").replace(",", " ").split():
    if not set(CHOSEN_LEVELS) <= set(VECTOR_LEVELS):
        raise SystemExit(
            f"MEGAC_CPU_BUILDS gives {', '.join(CHOSEN_LEVELS)}, expected some of {', '.join(VECTOR_LEVELS)}"
        )
    VECTOR_LEVELS = {level: VECTOR_LEVELS[level] for level in CHOSEN_LEVELS}
# tools/check_cuda.py reads the report of -Xptxas=-v, and the list of headers of -MD.
CUDA_FLAGS = ["-std=c++17", "-O3", "-I.", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xptxas=-v", "-MD"]
# Code for one card also runs on the later ones of its major version. Only Hopper's uses instructions of its own.
ARCHS = {"8": "80", "9": "90a", "10": "100", "12": "120"}
CUDA_RELEASES = 12, 13


def words(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable, default))


def files(folder: str, *suffixes: str) -> list[str]:
    return sorted(str(path) for suffix in suffixes for path in Path(folder).rglob(f"*{suffix}"))


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""


def release_of(nvcc: list[str]) -> int:
    return int(found[1]) if (found := re.search(r"release (\d+)", output_of(*nvcc, "--version"))) else 0


def wheel_folders(name: str) -> list[Path]:
    wheels = importlib.util.find_spec("nvidia")
    return [Path(folder, name) for folder in (wheels and wheels.submodule_search_locations) or []]


def find_nvcc() -> list[str]:
    """NVCC as it is given; else the newest that the driver can serve, on PATH, in a toolkit or in NVIDIA's wheels."""
    homes = [os.environ.get("CUDA_HOME", "/usr/local/cuda"), *wheel_folders("cu13")]
    paths = filter(None, [shutil.which("nvcc"), *(shutil.which(f"{home}/bin/nvcc") for home in homes)])
    releases = {path: release for path in paths if (release := release_of([path])) in CUDA_RELEASES}
    driver = re.search(r"CUDA Version: (\d+)", output_of("nvidia-smi"))
    served = int(driver[1]) if driver else max(CUDA_RELEASES)
    best = sorted(releases, key=lambda path: (releases[path] > served, -releases[path]))
    return words("NVCC") or best[:1]


def arch_flags() -> list[str]:
    """Machine code for each of MEGAC_CUDA_ARCHS; by default for all that nvcc knows, with PTX for later cards."""
    chosen = os.environ.get("MEGAC_CUDA_ARCHS", "").replace(",", " ").split()
    known = output_of(*NVCC, "--list-gpu-code").split()
    offered = [arch for arch in ARCHS.values() if f"sm_{arch.removesuffix('a')}" in known]
    if chosen == ["native"]:
        cards = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        chosen = sorted({ARCHS.get(major, major) for major in re.findall(r"(\d+)\.\d", cards)}) or ["no card"]
    if not set(chosen) <= set(offered):
        raise SystemExit(f"MEGAC_CUDA_ARCHS gives {', '.join(chosen)}, but this nvcc builds {', '.join(offered)}")
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in chosen or offered]
    return flags if chosen else [*flags, "-gencode=arch=compute_80,code=compute_80"]


CUDA_CHOICE = os.environ.get("MEGAC_CUDA")
NVCC = [] if CUDA_CHOICE == "0" else find_nvcc()
LACKS_NVCC = not NVCC and (CUDA_CHOICE == "1" or (CUDA_CHOICE != "0" and shutil.which("nvidia-smi") is not None))


class Library(Extension):
    """A shared library with a compiler of its own. Only megac._C is a Python module; the core loads the others."""

    def __init__(self, name: str, sources: list[str], compiler: list[str], linker: list[str]) -> None:
        folders = {"kernels", *(Path(source).parts[0] for source in sources)}
        super().__init__(name, sources, depends=[path for folder in folders for path in files(folder, ".h", ".cuh")])
        self.compiler, self.linker = compiler, linker


def cuda_library() -> Library:
    """A toolkit may lack cuBLAS and NCCL, so NVIDIA's wheels come after it. They hold only versioned names, in lib."""
    toolkit, release = Path(shutil.which(NVCC[-1]) or NVCC[-1]).resolve().parents[1], release_of(NVCC)
    wheels = {"cublasLt.h": "cu13" if release == 13 else "cublas", "nccl.h": "nccl"}
    lacking = [name for header, name in wheels.items() if not (toolkit / "include" / header).exists()]
    homes = [toolkit, *(folder for name in lacking for folder in wheel_folders(name))]
    # -isystem comes before /usr/local/include, which may hold the headers of another release of CUDA.
    compiler = [*NVCC, *CUDA_FLAGS, *arch_flags(), *(f"-isystem={home}/include" for home in homes[1:])]
    linker = [*NVCC, "-shared", "-ldl", *(f"-L{home}/lib" for home in homes), f"-l:libcublasLt.so.{release}"]
    linker += [f"-Xlinker=-rpath={folder}" for folder in toolkit.glob("lib64")]
    return Library("megac.lib.cuda", files("kernels/cuda", ".cu"), compiler, linker)


def libraries() -> list[Library]:
    cc = words("CC", "cc")
    headers = [f"-isystem{folder}" for folder in (sysconfig.get_path("include"), numpy.get_include())]
    link = [*cc, "-shared", "-pthread", *words("LDFLAGS"), "-lm", "-ldl"]
    found = [Library("megac._C", files("csrc", ".c"), [*cc, *C_FLAGS, *headers, *words("CFLAGS")], link)]
    for level, flags in VECTOR_LEVELS.items():
        compiler = [*cc, *C_FLAGS, *KERNEL_FLAGS, *flags, f'-DMG_VECTOR_LEVEL="{level}"', *words("CFLAGS")]
        found.append(Library(f"megac.lib.cpu_{level}", files("kernels/cpu", ".c"), compiler, link))
    found.append(Library("megac.lib.dry", files("kernels/dry", ".c"), [*cc, *C_FLAGS, *words("CFLAGS")], link))
    # Preloaded into mpiexec, so it takes none of the user's flags: a sanitizer's runtime would not be there.
    found.append(Library("megac.lib.loopback", ["megac/distributed/loopback.c"], [*cc, *C_FLAGS], [*cc, "-shared"]))
    return [*found, cuda_library()] if NVCC else found


def check_tools() -> None:
    if not shutil.which(compiler := words("CC", "cc")[0]):
        raise SystemExit(f"building megac needs a C compiler, and {compiler} was not found: install gcc, or set CC")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SystemExit("building megac needs Python's headers: install python3-dev, or python3-devel")
    if LACKS_NVCC:
        raise SystemExit("found no nvcc of CUDA 12 or 13: set NVCC or CUDA_HOME, or MEGAC_CUDA=0 to do without")


def compile_source(compiler: list[str], source: str, target: Path) -> None:
    """Leaves the compiler's report in a .log beside the object, for tools/check_cuda.py."""
    target.parent.mkdir(parents=True, exist_ok=True)
    command = [*compiler, "-c", source, "-o", str(target)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{shlex.join(command)}\n{done.stdout}")
    if "warning" in done.stdout:
        print(done.stdout)
    target.with_suffix(".log").write_text(done.stdout)


class BuildLibraries(build_ext):
    """A library is built whole when a source, a header or a flag has changed. CC="ccache cc" makes that quick."""

    def get_ext_filename(self, fullname: str) -> str:
        is_module = fullname.endswith("_C")
        return super().get_ext_filename(fullname) if is_module else fullname.replace(".", os.sep) + ".so"

    def run(self) -> None:
        check_tools()
        for library in self.extensions:
            self.build_extension(library)

    def build_extension(self, library: Library) -> None:
        target, folder = Path(self.get_ext_fullpath(library.name)), Path("build/objects", library.name)
        record, recipe = folder / "recipe", shlex.join([*library.compiler, *library.sources, *library.linker])
        is_same_recipe = record.exists() and record.read_text() == recipe
        if is_same_recipe and not newer_group(library.sources + library.depends, target):
            return
        record.unlink(missing_ok=True)
        objects = [folder / Path(source).with_suffix(".o") for source in library.sources]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(partial(compile_source, library.compiler), library.sources, objects))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process keeps the old library
        split = library.linker.index("-shared")
        subprocess.run([*library.linker[:split], *objects, *library.linker[split:], "-o", target], check=True)
        record.write_text(recipe)


setup(
    packages=[*find_packages(include=["megac", "megac.*"]), "megac.examples"],
    package_dir={"megac.examples": "examples"},
    setup_requires=tomllib.loads(Path("pyproject.toml").read_text())["dependency-groups"]["nvcc"] if LACKS_NVCC else [],
    ext_modules=libraries(),
    cmdclass={"build_ext": BuildLibraries},
)
