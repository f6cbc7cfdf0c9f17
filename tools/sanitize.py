"""Runs tests in a copy of the tree that is built with sanitizers: sanitize.py KIND [PYTEST ARGUMENTS].

`address` is ASan with UBSan over the whole suite. `quick` is the same for one vector level, over a minute of tests.
`thread` is TSan over the tests that reach every CPU kernel, with four threads in the pool. A report fails the run, even
if it came from a child process.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from megac import _C

TOP = Path(__file__).parents[1]
NOT_SOURCES = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "out")
COMPILER = shlex.split(os.environ.get("CC", "cc"))
# One vector level will do: all are built from the same source, and differ only in the sizes of their tiles.
KERNEL_TESTS = [
    *("-k", "not cuda and not lower_vector_level"),
    *("tests/ops", "tests/attention", "tests/model", "tests/core", "tests/mamba/test_mixer.py"),
    *("tests/mamba/test_scale.py", "tests/generation/test_steps.py", "tests/generation/test_search.py"),
    *("tests/experts/test_moe_layer.py", "tests/experts/test_router_kernels.py", "tests/fp8/test_casts.py"),
    *("tests/fp8/test_linear.py", "tests/optim/test_muon.py", "tests/optim/test_precision.py", "tests/tensor_ops"),
]
# Few of these start another process, which takes seconds under ASan.
QUICK_TESTS = [
    *("-k", "not cuda and not parallelism and not zero_stage"),
    *(f"tests/ops/test_{name}.py" for name in ("definitions", "against_numpy", "cpu_gemm")),
    *(f"tests/attention/test_{name}.py" for name in ("values", "functional", "kv_cache", "rotary", "dropout")),
    *(f"tests/core/test_{name}.py" for name in ("autograd", "aliasing", "dlpack", "optimizer", "recomputation")),
    *("tests/mamba/test_mixer.py", "tests/generation/test_search.py", "tests/glm/test_objective.py"),
    *("tests/experts/test_moe_layer.py", "tests/experts/test_router_kernels.py", "tests/fp8/test_linear.py"),
    *("tests/latent_attention/test_definition.py", "tests/lora/test_lora_model.py", "tests/optim/test_muon.py"),
    "tests/distributed/test_zero.py::test_a_custom_loop_trains_like_one_process_at_every_stage",
]


class Kind(NamedTuple):
    flags: str
    preloaded: list[str]  # Python itself is not instrumented
    threads: int
    tests: list[str]
    all_levels: bool = False  # otherwise only the best vector level of this processor is built


ADDRESS = "-fsanitize=address,undefined -fno-sanitize-recover=all", ["libasan.so", "libstdc++.so"]
KINDS = {
    "address": Kind(*ADDRESS, 2, [], all_levels=True),
    "quick": Kind(*ADDRESS, 1, QUICK_TESTS),
    "thread": Kind("-fsanitize=thread", ["libtsan.so"], 4, KERNEL_TESTS),
}


def build(tree: Path, kind: Kind) -> None:
    """Copies the checkout to `tree`, and builds it there."""
    for folder in tree.glob("*/"):
        if folder.name != "build":
            shutil.rmtree(folder)
    shutil.copytree(TOP, tree, ignore=NOT_SOURCES, dirs_exist_ok=True)
    settings = {"CFLAGS": f"-O2 -fno-omit-frame-pointer {kind.flags}", "LDFLAGS": kind.flags, "MEGAC_CUDA": "0"}
    settings["MEGAC_CPU_BUILDS"] = "" if kind.all_levels else _C.vector_level()
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(command, cwd=tree, env=os.environ | settings, check=True)
    if not (simulator := tree / "build" / "sim").is_symlink():
        simulator.symlink_to(TOP / "build" / "sim")


def runtime(name: str) -> str:
    path = subprocess.check_output([*COMPILER, f"-print-file-name={name}"], text=True).strip()
    if not os.path.isabs(path):
        sys.exit(f"the sanitizers need {name}, which {COMPILER[-1]} does not have; GCC with g++ brings it")
    return path


def main(name: str, *arguments: str) -> None:
    kind, tree = KINDS[name], TOP / "build" / f"sanitize-{name}"
    preloaded = " ".join(map(runtime, kind.preloaded))
    build(tree, kind)
    (reports := tree / "reports").mkdir()
    options = f"log_path={reports}/report:allocator_may_return_null=1"
    settings = {
        "PYTHONPATH": str(tree),
        "PYTHONMALLOC": "malloc",
        "MEGAC_NUM_THREADS": str(kind.threads),
        "ASAN_OPTIONS": f"{options}:detect_leaks=0",  # Python frees little at its exit; tests/faults counts ours
        "UBSAN_OPTIONS": f"{options}:print_stacktrace=1",
        "TSAN_OPTIONS": f"{options}:die_after_fork=0",
        "LD_LIBRARY_PATH": str(tree / "build" / "sim"),  # ASan's dlopen does not search its caller's rpath
        "UCX_MODULES": "^cma",  # ASan faults on the process_vm_readv with which MPI_Init tries that transport
        "UCX_MEM_EVENTS": "no",  # under TSan, UCX's hooks on mmap crash a process that starts a thread
        "OPENBLAS_NUM_THREADS": "1",  # TSan cannot see how the threads of NumPy's BLAS synchronise
    }
    # TSan's shadow memory needs addresses that are not randomised.
    command = ["setarch", "-R", "env", f"LD_PRELOAD={preloaded}", sys.executable, "-m", "pytest", "-q"]
    ended = subprocess.run([*command, *(arguments or kind.tests)], cwd=tree, env=os.environ | settings, check=False)
    faults = [text for path in reports.iterdir() if "SUMMARY" in (text := path.read_text()) or "runtime error" in text]
    sys.exit("\n".join(faults) or ended.returncode)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in KINDS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
