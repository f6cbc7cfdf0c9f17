"""Finds and loads the backends: the CPU backend on import, and the CUDA backend on first use."""

import ctypes
import importlib.util
import os
import re
from pathlib import Path

from megac import _C, launch_env
from megac.core.dtypes import DType, float32

LIBRARIES = Path(__file__).parents[1] / "lib"
# Dense 16-bit tensor-core TFLOP/s. The first of these names that the GPU's description contains is used.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}
FP8_SPEEDUP = 2  # of the peak, on each of those that has FP8


def load_nvidia_wheel(name: str) -> None:
    """Loads a library from NVIDIA's wheels, if one has it. Whatever needs it later then finds it, with no toolkit."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or []:
        for path in Path(folder).glob(f"*/lib/{name}"):
            ctypes.CDLL(str(path))
            return


def _cuda_library() -> Path:
    return Path(os.environ.get("MEGAC_CUDA_LIBRARY") or LIBRARIES / "cuda.so").absolute()


def cuda_release() -> int | None:
    """The major version of CUDA that the kernels were built with, which is that of the cuBLASLt that they link to."""
    library = _cuda_library()
    found = library.exists() and re.search(rb"libcublasLt\.so\.(\d+)", library.read_bytes())
    return int(found[1]) if found else None


def _cpu_level() -> str:
    """The instruction set to use. One that the processor lacks is refused, because it would crash the process."""
    levels = ["baseline", "avx2", "avx512"]
    usable = levels[: levels.index(_C.vector_level()) + 1]
    if (level := os.environ.get("MEGAC_CPU_LEVEL") or usable[-1]) not in usable:
        raise _C.DeviceError(f"MEGAC_CPU_LEVEL is {level!r}, but this processor runs {' or '.join(usable)}")
    return level


def _open(device: str) -> None:
    if device == "cpu":
        launch_env.set_default_num_threads()
        _C.open_device(False, LIBRARIES / f"cpu_{_cpu_level()}.so", 0)
        return
    library = _cuda_library()
    if not library.exists():
        raise _C.DeviceError(f"this megac was built without CUDA ({library} is missing); install it with nvcc on PATH")
    if launch_env.size() > 1:
        # Streams that share a hardware queue block each other, which can deadlock when a transfer waits for another
        # rank. Megatron's job scripts set this to 1, so it is overridden.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    load_nvidia_wheel(f"libcublasLt.so.{cuda_release()}")
    _C.open_device(True, library, launch_env.local_rank())


def why_no_cuda() -> str | None:
    """Why the GPU cannot be used, or None if it can."""
    try:
        _C.describe_device("cuda")
    except _C.DeviceError as error:
        return str(error)
    return None


def set_device(device: str) -> None:
    """Chooses where new floating-point tensors go: 'cpu', 'cuda', or 'auto' for the GPU if one opens."""
    _C.set_device(("cpu" if why_no_cuda() else "cuda") if device == "auto" else device)


_C.set_device_opener(_open)
_C.set_device("cpu")


def require_memory(size: int, what: str, advice: str) -> None:
    """Raises MemoryError unless the default device can allocate `size` bytes. The check touches none of them."""
    if size and (size >= 2**62 or not _C.can_allocate(size)):
        raise MemoryError(
            f"out of memory on {_C.get_device()}: {what} need {size / 2**30:,.2f} GiB, more than is free; {advice}"
        )


def peak_tflops(description: str, dtype: DType) -> float | None:
    """Returns None for a device that is not listed, and for fp32, which does not run on the tensor cores."""
    return None if dtype == float32 else next((peak for name, peak in _PEAKS.items() if name in description), None)
