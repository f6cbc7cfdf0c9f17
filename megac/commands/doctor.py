"""Say what megac finds on this machine, what is missing, and how to get it."""

import argparse
import ctypes
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path

import megac
from megac._C import DeviceError
from megac.core import devices
from megac.distributed.mpi_startup import find_mpiexec

_MPI_VERSION = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"
_FIRST_DRIVERS = {12: 525, 13: 580}


def _cuda_release() -> int:
    return devices.cuda_release() or 13


def _driver_needed() -> str:
    return f"CUDA {_cuda_release()} needs release {_FIRST_DRIVERS[_cuda_release()]} or later"


def _how_to_get(extra: str) -> str:
    return f"pip install 'megac[{extra}]'"


def _itself() -> str:
    return f"{megac.__version__} in {Path(megac.__file__).parent}, on Python {platform.python_version()}"


def _number(call: Callable[..., int], *arguments: int) -> int:
    """What one of NVIDIA's functions writes through its first argument; 0 if it fails."""
    value = ctypes.c_int()
    return 0 if call(ctypes.byref(value), *arguments) else value.value


def _open_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(f"no NVIDIA driver is installed; {_driver_needed()}") from None


def _driver() -> str:
    version = _number(_open_driver().cuDriverGetVersion)
    found = f"serves CUDA {version // 1000}.{version % 1000 // 10}"
    if version // 1000 < _cuda_release():
        cure = f"; or build megac with CUDA 12's nvcc, and {_how_to_get('cuda12')}" if version // 1000 == 12 else ""
        raise DeviceError(f"the driver {found}; {_driver_needed()}{cure}")
    return found


def _cards() -> str:
    try:
        driver = _open_driver()
    except DeviceError:
        raise DeviceError("none can be seen without a driver") from None
    names, name = [], ctypes.create_string_buffer(256)
    for index in range(0 if driver.cuInit(0) else _number(driver.cuDeviceGetCount)):
        driver.cuDeviceGetName(name, len(name), _number(driver.cuDeviceGet, index))
        names.append(name.value.decode(errors="replace"))
    if not names:
        raise DeviceError("the driver shows none; see nvidia-smi and CUDA_VISIBLE_DEVICES")
    return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))


def _nvidia_library(name: str) -> ctypes.CDLL:
    try:
        devices.load_nvidia_wheel(name)
        return ctypes.CDLL(name)
    except OSError:
        extra = "cuda12" if _cuda_release() == 12 else "cuda"
        raise DeviceError(f"{name} cannot be loaded; {_how_to_get(extra)}") from None


def _release(number: int) -> str:
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _cublas() -> str:
    return _release(_nvidia_library(f"libcublasLt.so.{_cuda_release()}").cublasLtGetVersion())


def _nccl() -> str:
    return _release(_number(_nvidia_library("libnccl.so.2").ncclGetVersion))


def _packages(extra: str, *names: str) -> str:
    try:
        return ", ".join(f"{name} {metadata.version(name)}" for name in names)
    except metadata.PackageNotFoundError:
        raise DeviceError(_how_to_get(extra)) from None


def _mpi() -> str:
    """Asked in another process, since loading MPI cannot be undone."""
    binding, launcher = _packages("mpi", "mpi4py"), find_mpiexec()
    asked = subprocess.run([sys.executable, "-c", _MPI_VERSION], capture_output=True, text=True, check=False)
    if asked.returncode or not launcher:
        raise DeviceError(f"{binding} has no {'MPI library' if asked.returncode else 'mpiexec'}; {_how_to_get('mpi')}")
    library = " ".join(asked.stdout.splitlines()[0].partition(",")[0].split())
    return f"{binding}, {library}, {launcher}"


# The GPU comes before its libraries: opening it loads those of the toolkit that it was built with, if that is there.
_CHECKS: dict[str, Callable[[], str]] = {
    "megac": _itself,
    "CPU training": partial(megac.describe_device, "cpu"),
    "BLAS": lambda: "none is needed: megac multiplies with its own kernels",
    "GPU training": partial(megac.describe_device, "cuda"),
    "driver": _driver,
    "cards": _cards,
    "cuBLAS": _cublas,
    "NCCL, for GPU ranks": _nccl,
    "MPI, for CPU ranks": _mpi,
    "serving": partial(_packages, "serve", "flask", "waitress"),
    "plots": partial(_packages, "notebook", "matplotlib"),
    "Parquet": partial(_packages, "parquet", "pyarrow"),
    "sentences": partial(_packages, "sentences", "nltk"),
}


def main(argv: Sequence[str]) -> None:
    argparse.ArgumentParser("megac doctor", description=__doc__).parse_args(argv)
    for name, check in _CHECKS.items():
        try:
            state, detail = "ok", check()
        except DeviceError as error:
            state, detail = "missing", str(error)
        print(f"{name:{max(map(len, _CHECKS))}}  {state:7}  {detail}")
