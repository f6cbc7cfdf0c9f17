"""Whether cuBLASLt has a Hopper kernel for each GEMM that megac asks of it, going by the names in the library.

Without one, the heuristic answers with an older card's kernel, and says nothing. fp32 GEMMs are not looked for: megac
does not allow TF32, so they use no tensor cores on any card.
"""

import mmap
import re
from collections.abc import Iterator
from pathlib import Path

KERNEL = re.compile(
    rb"sm90_xmma_gemm_(b?f16)(b?f16|f32)_b?f16f32_f32_([nt]{2})_\w*?warpgroupsize[\dx]+((?:_[a-z0-9]+)*?)_(?:align|execute)"
)
# What an epilogue adds to a kernel's name. No kernel of any type is named for a bias, which is only an argument.
NAME_PARTS = {"DEFAULT": "", "BIAS": "", "BGRADA": "_bgrada", "BGRADB": "_bgradb"}


def kernels_in(library: Path) -> set[tuple[str, ...]]:
    """(operands' type, result's type, layout, epilogue) of each Hopper kernel."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return {tuple(part.decode() for part in parts) for parts in KERNEL.findall(data)}


def judge(source: str, kernels: set[tuple[str, ...]]) -> Iterator[str]:
    """`source` is the code that calls cuBLASLt. Layouts are column-major: forward, input gradient, weight gradient."""
    for epilogue in sorted({"DEFAULT", *re.findall(r"CUBLASLT_EPILOGUE_(\w+)", source)}):
        if epilogue not in NAME_PARTS:
            yield f"cublas_kernels.py does not know what the epilogue {epilogue} is called in a kernel's name"
            continue
        for operands in ("bf16", "f16"):
            gemms = [(operands, "tn"), (operands, "nn"), (operands, "nt"), ("f32", "nt")]
            for result, layout in gemms[:1] if epilogue == "BIAS" else gemms if epilogue == "DEFAULT" else gemms[-1:]:
                if (operands, result, layout, NAME_PARTS[epilogue]) not in kernels:
                    yield f"cuBLASLt has no Hopper kernel for {operands} into {result}, {layout}, epilogue {epilogue}"
