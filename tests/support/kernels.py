"""Calls a backend's kernels directly, on NumPy arrays, for what the ops do not show: FP8 bytes and their scales."""

import ctypes
import functools
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from megac.core import devices

TOP = Path(__file__).parents[2]
E4M3, E5M2, BF16 = (np.dtype(each) for each in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16))
DTYPES = [*map(np.dtype, (np.float32, BF16, np.float16, np.int64, np.int32, bool, E4M3, E5M2))]  # as in mg_dtype


def nested(name, fields):
    return " ".join(f"{name}.{field}" for field in fields.split())


MATRIX = "format scaling data scale_inv"
CAST = "dtype format scaling rows cols x q transposed scale_inv transposed_scale_inv scale scale_from_amax amax"
ACTIVATION = "dtype function gate rows cols x y dx_sums amax"
FIELDS = {
    "mg_fp8_amax_args": "dtype n x amax",
    "mg_fp8_cast_args": CAST,
    "mg_fp8_transpose_args": "rows cols q transposed",
    "mg_fp8_dequantize_args": f"{nested('q', MATRIX)} rows cols dtype x",
    "mg_fp8_gemm_args": f"{nested('a', MATRIX)} {nested('b', MATRIX)} m n k out_dtype c bias alpha accumulate "
    "fast_accumulation addend beta",
    "mg_activation_args": ACTIVATION,
    "mg_fp8_activation_args": f"{nested('activation', ACTIVATION)} saved saved_scale_inv dy {nested('y_cast', CAST)} "
    + nested("dx_cast", CAST),
    "mg_add_norm_args": "dtype rows cols branch alpha dropout.threshold dropout.scale x y weight eps rstd dy dx "
    "d_branch d_weight amax",
    "mg_gated_norm_args": "dtype tokens channels group_size stride eps z weight y out amax",
}
# The compiler works out where each field is, and its format for the `struct` module.
SHIM = r"""
#include <stdarg.h>
#include <stdio.h>
#include "kernels/kernels.h"
#define FORMAT(x) _Generic(x, float: "f", _Bool: "?", unsigned: "I", int64_t: "q", default: "P")
#define FIELD(args, path) printf("field " #args " " #path " %zu %s\n", offsetof(args, path), FORMAT(((args *)0)->path));
#define KERNEL(name, args) printf("kernel " #name " " #args " %zu %zu\n", offsetof(mg_kernels, name), sizeof(args));
#define FUNCTION(name) printf("kernel " #name " - %zu 0\n", offsetof(mg_kernels, name));
char message[512], layout[1 << 16], *end = layout;
#define printf(...) end += sprintf(end, __VA_ARGS__)
int fail(mg_error_kind kind, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    return -1;
}
void describe(void) {
    MG_KERNELS(KERNEL) FUNCTION(allocate) FUNCTION(release) FUNCTION(upload) FUNCTION(download) FUNCTION(why_no_fp8)
    EVERY_FIELD
}
"""
POINTER, SIZE, INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class KernelError(Exception):
    pass


@functools.cache
def shim():
    fields = "\n".join(f"FIELD({args}, {path})" for args, paths in FIELDS.items() for path in paths.split())
    with tempfile.TemporaryDirectory() as folder:
        command = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", f"-I{TOP}", "-xc", "-"]
        subprocess.run(
            [*command, "-o", f"{folder}/shim.so"], input=SHIM.replace("EVERY_FIELD", fields), text=True, check=True
        )
        library = ctypes.CDLL(f"{folder}/shim.so")
    library.describe()
    lines = [line.split() for line in ctypes.string_at(library.layout).decode().splitlines()]
    kernels = {name: (args, int(at), int(size)) for kind, name, args, at, size in lines if kind == "kernel"}
    return library, kernels, {(args, path): (int(at), code) for kind, args, path, at, code in lines if kind == "field"}


def flattened(values, prefix=""):
    for name, value in values.items():
        yield from flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


class Backend:
    """A backend has one core, megac's. So this opens a copy of its library, which rereads the environment."""

    def __init__(self, device):
        self.shim, self.kernels, self.fields = shim()
        path = devices._cuda_library() if device == "cuda" else devices.LIBRARIES / f"cpu_{devices._cpu_level()}.so"
        with tempfile.TemporaryDirectory() as folder:
            entry = ctypes.CDLL(shutil.copy(path, folder)).mg_open_backend
        self.held, self.workspace = [], ctypes.CFUNCTYPE(POINTER, POINTER, SIZE)(lambda _, size: self.allocate(size))
        self.core = (POINTER * 2)(ctypes.cast(self.shim.fail, POINTER), ctypes.cast(self.workspace, POINTER))
        entry.restype = POINTER
        self.table = entry(self.core, 0)
        assert self.table, ctypes.string_at(self.shim.message)

    def function(self, name, *types):
        return ctypes.CFUNCTYPE(*types)(POINTER.from_address(self.table + self.kernels[name][1]).value)

    def allocate(self, size):
        size += 0 if self.is_cuda else -size % 4096  # the CPU's allocator takes whole pages
        self.held.append((self.function("allocate", POINTER, SIZE)(size), size))
        return self.held[-1][0]

    @property
    def is_cuda(self):
        return bool(POINTER.from_address(self.table + self.kernels["why_no_fp8"][1]))

    def why_no_fp8(self, scaling):
        return (self.function("why_no_fp8", ctypes.c_char_p, INT)(scaling) or b"").decode()

    def __call__(self, kernel, **values):
        """A dict stands for a nested struct. Arrays go to the device, and come back changed."""
        args, _, size = self.kernels[kernel]
        packed, arrays = ctypes.create_string_buffer(size), {}
        upload, download = (self.function(name, INT, POINTER, POINTER, SIZE) for name in ("upload", "download"))
        for path, value in flattened(values):
            if isinstance(value, np.ndarray):
                if id(value) not in arrays:
                    assert value.flags.c_contiguous
                    arrays[id(value)] = value, self.allocate(value.nbytes)
                    upload(arrays[id(value)][1], value.ctypes.data, value.nbytes)
                value = arrays[id(value)][1]
            at, code = self.fields[args, path]
            struct.pack_into(code, packed, at, DTYPES.index(value) if isinstance(value, np.dtype) else value or 0)
        status = self.function(kernel, INT, POINTER)(packed)
        for array, address in arrays.values():
            download(array.ctypes.data, address, array.nbytes)
        while self.held:
            self.function("release", None, POINTER, SIZE)(*self.held.pop())
        if status:
            raise KernelError(ctypes.string_at(self.shim.message).decode())


backend_of = functools.cache(Backend)
