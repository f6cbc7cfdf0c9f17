"""Builds megac._C and the back ends in megac/lib: one library for each level of CPU vectors, and one for CUDA.

MEGAC_CUDA=0 leaves CUDA out even where nvcc is found. CC, CFLAGS, LDFLAGS, NVCC and CUDA_HOME are honoured.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

C_FLAGS = ["-std=gnu11", "-O3", "-g1", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-I."]
C_FLAGS += ["-Wall", "-Wextra", "-Wno-missing-field-initializers"]
# These let loops vectorise. None of them lets the compiler reorder arithmetic on its own, as -ffast-math would.
KERNEL_FLAGS = ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
VECTOR_LEVELS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    VECTOR_LEVELS["avx2"] = ["-mavx2", "-mfma"]
    VECTOR_LEVELS["avx512"] = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    VECTOR_LEVELS["avx512"] += ["-mprefer-vector-width=512"]
# Machine code for Ampere and Hopper, and PTX that the driver compiles for later cards.
CUDA_FLAGS = ["-std=c++17", "-O3", "-I.", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xptxas=-v"]
CUDA_FLAGS += ["-gencode=arch=compute_80,code=[sm_80,compute_80]", "-gencode=arch=compute_90a,code=sm_90a"]


def words(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable, default))


def files(folder: str, *suffixes: str) -> list[str]:
    return sorted(str(path) for suffix in suffixes for path in Path(folder).rglob(f"*{suffix}"))


def find_nvcc() -> list[str]:
    if os.environ.get("MEGAC_CUDA") == "0":
        return []
    found = shutil.which("nvcc") or shutil.which("nvcc", path=os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin")
    return words("NVCC") or ([found] if found else [])


class Library(Extension):
    """A shared library with a compiler of its own. Only megac._C is a Python module; the core loads the others."""

    def __init__(self, name: str, sources: list[str], compiler: list[str], linker: list[str]) -> None:
        super().__init__(name, sources)
        self.compiler, self.linker = compiler, linker


def libraries() -> list[Library]:
    cc = words("CC", "cc")
    headers = [f"-isystem{folder}" for folder in (sysconfig.get_path("include"), numpy.get_include())]
    link = [*cc, "-shared", "-pthread", *words("LDFLAGS"), "-lm", "-ldl"]
    found = [Library("megac._C", files("csrc", ".c"), [*cc, *C_FLAGS, *headers, *words("CFLAGS")], link)]
    for level, flags in VECTOR_LEVELS.items():
        compiler = [*cc, *C_FLAGS, *KERNEL_FLAGS, *flags, f'-DMG_VECTOR_LEVEL="{level}"', *words("CFLAGS")]
        found.append(Library(f"megac.lib.cpu_{level}", files("kernels/cpu", ".c"), compiler, link))
    if (nvcc := find_nvcc()) and (sources := files("kernels/cuda", ".cu")):
        toolkit = Path(shutil.which(nvcc[-1]) or nvcc[-1]).resolve().parents[1]
        linker = [*nvcc, "-shared", "-ldl", "-lcublasLt", f"-Xlinker=-rpath={toolkit}/lib64"]
        found.append(Library("megac.lib.cuda", sources, [*nvcc, *CUDA_FLAGS], linker))
    return found


def is_current(target: Path, command: list[str]) -> bool:
    """Whether this command made the object, after the last change to every file that the compiler read for it."""
    try:
        made, log = target.stat().st_mtime, target.with_suffix(".log").read_text()
        inputs = shlex.split(target.with_suffix(".d").read_text().replace("\\\n", " ").partition(":")[2])
        return log.startswith(shlex.join(command) + "\n") and all(Path(name).stat().st_mtime <= made for name in inputs)
    except FileNotFoundError:
        return False


def compile_source(compiler: list[str], source: str, target: Path) -> None:
    """Leaves the command and the compiler's report in a .log beside the object."""
    command = [*compiler, "-MMD", "-MF", str(target.with_suffix(".d")), "-c", source, "-o", str(target)]
    if is_current(target, command):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{shlex.join(command)}\n{done.stdout}")
    if "warning" in done.stdout:
        print(done.stdout)
    target.with_suffix(".log").write_text(f"{shlex.join(command)}\n{done.stdout}")


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        is_module = fullname.endswith("_C")
        return super().get_ext_filename(fullname) if is_module else fullname.replace(".", os.sep) + ".so"

    def run(self) -> None:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for library in self.extensions:
                folder = Path("build/objects", library.name)
                objects = [folder / Path(source).with_suffix(".o") for source in library.sources]
                list(pool.map(compile_source, [library.compiler] * len(objects), library.sources, objects))
                self.link(library, objects)

    def link(self, library: Library, objects: list[Path]) -> None:
        """Replaces the library by a rename, which leaves a running process its old one."""
        target = Path(self.get_ext_fullpath(library.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        split, fresh = library.linker.index("-shared"), target.with_suffix(".new")
        command = [*library.linker[:split], *map(str, objects), *library.linker[split:], "-o", str(fresh)]
        subprocess.run(command, check=True)
        fresh.replace(target)


setup(
    packages=[*find_packages(include=["megac", "megac.*"]), "megac.examples"],
    package_dir={"megac.examples": "examples"},
    package_data={"megac": ["py.typed", "*.pyi"], "megac.examples": ["*.sh"]},
    ext_modules=libraries(),
    cmdclass={"build_ext": BuildLibraries},
)
