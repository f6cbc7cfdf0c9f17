"""Builds megac._C and the back ends in megac/lib: one for each level of CPU vectors, for CUDA, and for plans.

CUDA is built where there is an nvcc or a driver; MEGAC_CUDA=0 or 1 decides otherwise. Without a toolkit, pip fetches
NVIDIA's compiler for the build. CC, CFLAGS, LDFLAGS, NVCC and CUDA_HOME are honoured.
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
CUDA_RELEASE = 13


def words(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable, default))


def files(folder: str, *suffixes: str) -> list[str]:
    return sorted(str(path) for suffix in suffixes for path in Path(folder).rglob(f"*{suffix}"))


def release_of(nvcc: list[str]) -> int:
    said = subprocess.run([*nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    return int(found[1]) if (found := re.search(r"release (\d+)", said)) else 0


def find_nvcc() -> list[str]:
    """NVCC as it is given; else the first of the right release on PATH, in the toolkit or in NVIDIA's wheels."""
    wheels = importlib.util.find_spec("nvidia")
    homes = [os.environ.get("CUDA_HOME", "/usr/local/cuda")]
    homes += [f"{folder}/cu{CUDA_RELEASE}" for folder in (wheels and wheels.submodule_search_locations) or []]
    found = filter(None, [shutil.which("nvcc"), *(shutil.which(f"{home}/bin/nvcc") for home in homes)])
    return words("NVCC") or next(([path] for path in found if release_of([path]) == CUDA_RELEASE), [])


CUDA_CHOICE = os.environ.get("MEGAC_CUDA")
NVCC = [] if CUDA_CHOICE == "0" else find_nvcc()
LACKS_NVCC = not NVCC and (CUDA_CHOICE == "1" or (CUDA_CHOICE != "0" and shutil.which("nvidia-smi") is not None))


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
    found.append(Library("megac.lib.dry", files("kernels/dry", ".c"), [*cc, *C_FLAGS, *words("CFLAGS")], link))
    if NVCC:
        toolkit = Path(shutil.which(NVCC[-1]) or NVCC[-1]).resolve().parents[1]
        # NVIDIA's wheels hold only versioned names, in lib. megac.devices finds them again when it runs.
        linker = [*NVCC, "-shared", "-ldl", f"-L{toolkit}/lib", f"-l:libcublasLt.so.{release_of(NVCC)}"]
        linker += [f"-Xlinker=-rpath={folder}" for folder in toolkit.glob("lib64")]
        compiler = [*NVCC, *CUDA_FLAGS, *(f"-I{folder}" for folder in toolkit.parent.glob("nccl/include"))]
        found.append(Library("megac.lib.cuda", files("kernels/cuda", ".cu"), compiler, linker))
    return found


def check_tools() -> None:
    if not shutil.which(compiler := words("CC", "cc")[0]):
        raise SystemExit(f"building megac needs a C compiler, and {compiler} was not found: install gcc, or set CC")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SystemExit("building megac needs Python's headers: install python3-dev, or python3-devel")
    if LACKS_NVCC:
        raise SystemExit(f"found no nvcc of CUDA {CUDA_RELEASE}: set NVCC or CUDA_HOME, or MEGAC_CUDA=0 to do without")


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
        check_tools()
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
    setup_requires=tomllib.loads(Path("pyproject.toml").read_text())["dependency-groups"]["nvcc"] if LACKS_NVCC else [],
    ext_modules=libraries(),
    cmdclass={"build_ext": BuildLibraries},
)
