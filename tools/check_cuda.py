"""Checks the CUDA kernels by nvcc's reports and by their machine code (SASS). It needs no GPU.

It fails on any of these:
- a compiler warning, a serialized wgmma, or a register spill in a kernel whose name lacks "plain";
- loads or stores narrower than 128 bits in a memory-bound kernel, or a tensor-core kernel without its instructions;
- a register beyond the setmaxnreg budget, or one that is touched while a wgmma uses it;
- lower occupancy than a launch assumes;
- a GEMM that cuBLASLt has no Hopper kernel for;
- NCCL calls that were not checked against nccl.h, or a library that does not load.

With --table, it prints each kernel's registers and local memory for sm_90a.
"""

import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cublas_kernels
import sass

from megac.core.devices import cuda_release, why_no_cuda

OBJECTS = Path("build/objects/megac.lib.cuda")
WHEEL_TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")  # the dependency group "sass"
RESOURCES = re.compile(
    r"Function properties for (\w+)\n\s*(\d+) bytes stack frame, (\d+) bytes spill stores.*\n.*Used (\d+) registers"
)
# The memory-bound kernels in their vectorized form, and whether each writes an array, or only FP8 or a few sums.
WRITES_ARRAYS = {
    r"activation<\w+, 8,": True,
    r"activation_with_sums<\w+, 8>": True,
    r"add_(norm_forward|norm_backward|backward)<\w+, 8>": True,
    r"column_sums<\w+, 8>": True,
    r"fp8_activation_(forward|backward)": True,
    r"fp8_cast_(flat<\w+, 8>|tiles<)": False,
    r"combine<\w+, 8>": True,
    r"gather_rows<uint4>": True,
    r"head_norm<\w+, 8,": True,
    r"(join|split)_keys<\w+, 8>": True,
    r"loss_backward<\w+, 8,": True,
    r"loss_forward<\w+, 8,": True,
    r"mamba::(convolve|conv_gradients|update_conv_state|reduce_splits)<\w+, 8>": True,
    r"mamba::gated_norm<": True,
    r"mamba::step_states<\w+, 4>": False,
    r"map_packs<": True,
    r"rotary<\w+, 8,": True,
    r"scatter_add_rows<\w+, 8>": True,
    r"sum_squares": False,
    r"update<": True,
    r"scale_rows<8>": True,
}
# The kernels on tensor cores, and the instructions that each must contain: MMAs, asynchronous copies and wide stores.
MMA_SYNC, HOPPER = ["HMMA", "LDSM", r"LDGSTS\S*\.128"], ["HGMMA", "UTMALDG", "USETMAXREG"]
TILED = {
    r"attention::attend_(latent_)?split<": MMA_SYNC,
    r"attention::hopper_": [*HOPPER, r"STG\S*\.128"],
    r"experts::hopper_gemm<": ["[HQ]GMMA", "UTMALDG", "USETMAXREG", r"LDGSTS\S*\.128"],
    r"experts::mma_gemm<": MMA_SYNC,
    r"(attention|mamba)::mma_": [*MMA_SYNC, r"STG\S*\.128"],
}

# The threads of a block, and how many blocks on each SM the launch code or its cache budget assumes.
HOPPER_THREADS = 384
RESIDENT = {
    r"activation<__\w+, 8,": (256, 3),
    r"activation_with_sums<__\w+, 8>": (256, 2),
    r"add_norm_backward<\w+, 8>": (512, 1),
    r"add_norm_forward<__\w+, 8>": (512, 2),
    r"attention::hopper_(attention|gradients|latent_gradients)<": (HOPPER_THREADS, 1),
    r"column_sums<__\w+, 8>": (256, 4),
    r"fp8_cast_tiles<__": (256, 3),
    r"fp8_activation_": (256, 2),
    r"loss_forward<": (512, 2),
    r"mamba::gated_norm<": (1024, 1),
    r"mamba::mma_scan<\w+, 64,?": (256, 2),
    r"sum_squares": (256, 4),
    r"update<": (256, 4),
}


class Usage(NamedTuple):
    registers: int
    local_bytes: int
    shared_bytes: int  # static; the simulator checks each launch's dynamic part against the GPU's limit


def demangle(symbol: str) -> str:
    return subprocess.check_output(["c++filt", "-p", symbol], text=True).strip().replace("(anonymous namespace)::", "")


def check_report(report: str) -> Iterator[str]:
    yield from (line for line in report.splitlines() if re.search(r"warning|\bC75\d\d\b|serialized", line))
    for symbol, _, spilled, _ in RESOURCES.findall(report):
        if int(spilled) and "plain" not in symbol:
            yield f"{demangle(symbol)} spills {spilled} bytes"


def check_accesses(code: dict[str, str]) -> Iterator[str]:
    for pattern, writes in WRITES_ARRAYS.items():
        kernels = [name for name in code if re.match(pattern, name)]
        if not kernels:
            yield f"no kernel matches {pattern}"
        for name in kernels:
            if not re.search(r"LDG\S*\.128", code[name]) or (writes and not re.search(r"STG\S*\.128", code[name])):
                yield f"{name} has no 128-bit loads, or no 128-bit stores"
            if narrow := re.search(r"STG\S*\.[US](8|16)|\b(LDL|STL)\b", code[name]):
                yield f"{name} has a narrow or local access: {narrow[0]}"


def check_tensor_core_kernels(code: dict[str, str]) -> Iterator[str]:
    for pattern, instructions in TILED.items():
        kernels = [name for name in code if re.match(pattern, name)]
        if not kernels:
            yield f"no kernel matches {pattern}"
        for name in kernels:
            yield from (f"{name} has no {wanted}" for wanted in instructions if not re.search(wanted, code[name]))


def usage_in(reports: str) -> dict[str, Usage]:
    """The resources that each kernel's sm_90a code uses."""
    usage = {}
    for entry in reports.split("Compiling entry function"):
        if "'sm_90a'" in entry and (found := RESOURCES.search(entry)):
            shared = re.search(r"(\d+) bytes smem", entry)
            usage[demangle(found[1])] = Usage(int(found[4]), int(found[2]), int(shared[1]) if shared else 0)
    return usage


def check_occupancy(usage: dict[str, Usage]) -> Iterator[str]:
    for pattern, (threads, wanted) in RESIDENT.items():
        kernels = [name for name in usage if re.match(pattern, name)]
        if not kernels:
            yield f"no kernel matches {pattern}"
        for name in kernels:
            if (blocks := sass.resident_blocks(threads, usage[name].registers, usage[name].shared_bytes)) < wanted:
                yield f"{name} fits {blocks} blocks of {threads} threads on a multiprocessor, not {wanted}"


def check_registers(code: dict[str, str], usage: dict[str, Usage]) -> Iterator[str]:
    for name, text in code.items():
        if "HGMMA" in text or "USETMAXREG" in text:
            registers = usage[name].registers
            faults = sass.check_budgets(text, registers, HOPPER_THREADS) + sass.check_paths(text, registers)
            yield from (f"{name}: {fault}" for fault in faults)


def check_library() -> Iterator[str]:
    if "cannot load" in (reason := why_no_cuda() or ""):
        yield reason
        return
    cublas = ctypes.CDLL(f"libcublasLt.so.{cuda_release()}")  # the one that megac would use, and keeps it mapped
    path = re.findall(r"/\S*/libcublasLt\.so\S*", Path("/proc/self/maps").read_text())[0]
    print(f"cuBLASLt {cublas.cublasLtGetVersion()}")
    yield from cublas_kernels.judge(Path("kernels/cuda/gemm.cu").read_text(), cublas_kernels.kernels_in(Path(path)))


def machine_code(target: Path) -> dict[str, str]:
    environment = os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), str(WHEEL_TOOLS)])}
    listing = subprocess.check_output(["cuobjdump", "-sass", "-arch", "sm_90a", target], env=environment, text=True)
    parts = re.split(r"Function : (\w+)", listing)
    return {demangle(symbol): code for symbol, code in zip(parts[1::2], parts[2::2], strict=True)}


def main() -> str | None:
    targets = [OBJECTS / source.with_suffix(".o") for source in sorted(Path("kernels/cuda").rglob("*.cu"))]
    if not all(target.exists() for target in targets):
        return "the CUDA kernels are not built: is nvcc on PATH?"
    reports = [target.with_suffix(".log").read_text() for target in targets]
    code = {name: text for target in targets for name, text in machine_code(target).items()}
    usage = usage_in("".join(reports))
    if "--table" in sys.argv:
        print("| Kernel | Registers | Local bytes |\n|---|--:|--:|")
        print("\n".join(f"| `{name}` | {used.registers} | {used.local_bytes} |" for name, used in usage.items()))
    faults = [
        *(fault for report in reports for fault in check_report(report)),
        *check_accesses(code),
        *check_tensor_core_kernels(code),
        *check_registers(code, usage),
        *check_occupancy(usage),
        *check_library(),
    ]
    if "/nccl.h" not in (OBJECTS / "kernels/cuda/nccl/collectives.d").read_text():
        faults.append("nvcc found no nccl.h to check the calls of NCCL against")
    print(f"{len(code)} kernels, {len(faults)} faults")
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
