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
_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}


def _cuda_release() -> int:
    return devices.cuda_release() or 13


def _driver_needed() -> str:
    return f"CUDA {_cuda_release()} needs release {_MIN_DRIVER_VERSIONS[_cuda_release()]} or later"


def _install_hint(extra: str) -> str:
    return f"pip install 'megac[{extra}]'"


def _megac() -> str:
    return f"{megac.__version__} in {Path(megac.__file__).parent}, on Python {platform.python_version()}"


def _query_int(call: Callable[..., int], *arguments: int) -> int:
    """Calls an NVIDIA function that returns an int through its first argument. Gives 0 if the call fails."""
    value = ctypes.c_int()
    return 0 if call(ctypes.byref(value), *arguments) else value.value


def _open_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(f"no NVIDIA driver is installed; {_driver_needed()}") from None


def _driver() -> str:
    version = _query_int(_open_driver().cuDriverGetVersion)
    found = f"supports CUDA {version // 1000}.{version % 1000 // 10}"
    if version // 1000 < _cuda_release():
        alternative = (
            f"; or build megac with CUDA 12's nvcc, and {_install_hint('cuda12')}" if version // 1000 == 12 else ""
        )
        raise DeviceError(f"the driver {found}; {_driver_needed()}{alternative}")
    return found


def _gpus() -> str:
    try:
        driver = _open_driver()
    except DeviceError:
        raise DeviceError("none can be seen without a driver") from None
    names, name = [], ctypes.create_string_buffer(256)
    for index in range(0 if driver.cuInit(0) else _query_int(driver.cuDeviceGetCount)):
        driver.cuDeviceGetName(name, len(name), _query_int(driver.cuDeviceGet, index))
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
        raise DeviceError(f"{name} cannot be loaded; {_install_hint(extra)}") from None


def _version_text(number: int) -> str:
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _cublas() -> str:
    return _version_text(_nvidia_library(f"libcublasLt.so.{_cuda_release()}").cublasLtGetVersion())


def _nccl() -> str:
    return _version_text(_query_int(_nvidia_library("libnccl.so.2").ncclGetVersion))


def _packages(extra: str, *names: str) -> str:
    try:
        return ", ".join(f"{name} {metadata.version(name)}" for name in names)
    except metadata.PackageNotFoundError:
        raise DeviceError(_install_hint(extra)) from None


def _mpi() -> str:
    """Loads MPI in a child process, because it cannot be unloaded."""
    binding, launcher = _packages("mpi", "mpi4py"), find_mpiexec()
    probe = subprocess.run([sys.executable, "-c", _MPI_VERSION], capture_output=True, text=True, check=False)
    if probe.returncode or not launcher:
        raise DeviceError(
            f"{binding} has no {'MPI library' if probe.returncode else 'mpiexec'}; {_install_hint('mpi')}"
        )
    library = " ".join(probe.stdout.splitlines()[0].partition(",")[0].split())
    return f"{binding}, {library}, {launcher}"


# The GPU is checked before its libraries, because opening it loads those of the toolkit that megac was built with.
_CHECKS: dict[str, Callable[[], str]] = {
    "megac": _megac,
    "CPU training": partial(megac.describe_device, "cpu"),
    "BLAS": lambda: "none is needed: megac has its own GEMM kernels",
    "GPU training": partial(megac.describe_device, "cuda"),
    "driver": _driver,
    "GPUs": _gpus,
    "cuBLAS": _cublas,
    "NCCL, for GPU ranks": _nccl,
    "MPI, for CPU ranks": _mpi,
    "serving": partial(_packages, "serve", "flask", "waitress"),
    "plots": partial(_packages, "notebook", "matplotlib"),
    "Weights & Biases": partial(_packages, "wandb", "wandb"),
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
