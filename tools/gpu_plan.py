"""The steps of gpu_check.py, most informative first. The limits are a few times what each should take on an H100."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

from steps import Step
from workload import FP8_PEER, FP8_WORKLOADS, GPU_WORKLOADS, REHEARSAL, SELECTIVE, VARIANTS

ROOT = Path(__file__).resolve().parents[1]
WORK, WHEELS = ROOT / "build" / "gpu-check", ROOT / "build" / "wheels"
SITE = WORK / "site"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-m", "cuda and not long"]
TEST_LIST = "tests/list"  # the step that finds which files have tests for a card
CONFORMANCE = {"BUILD_DIR": str(WORK / "conformance")}
FEW_THREADS = {"MEGAC_NUM_THREADS": "2", "OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}

Stage = list[Step]  # its steps run side by side


def benchmark(name: str, seconds: float, script: str, *arguments: str) -> Step:
    return Step(name, [sys.executable, f"benchmarks/{script}", *arguments], seconds)


def missing_packages() -> list[str]:
    """Those that `import megac` needs, and that are neither installed nor among the wheels."""
    needed = "numpy", "ml_dtypes", "msgspec", "safetensors"
    return [name for name in needed if not find_spec(name) and not any(WHEELS.glob(f"{name}-*.whl"))]


def builds() -> list[Step]:
    steps = [Step("build", [sys.executable, "setup.py", "-q", "build_ext", "--inplace"], 300)]
    if REHEARSAL:
        steps.append(Step("build/simulator", ["make", "-s", "sim", f"PYTHON={sys.executable}"], 300))
    if wheels := sorted(map(str, WHEELS.glob("*.whl"))):
        install = ["install", "-q", "--no-index", "--no-deps", "--upgrade", "--target", str(SITE)]
        steps.insert(0, Step("build/packages", [sys.executable, "-m", "pip", *install, *wheels], 60))
    return steps


def own_figures() -> list[Step]:
    """The first six limits come to 3 minutes 30 seconds."""
    arguments = "megac_side.py", "--steps=4"
    return [
        *(benchmark(f"megac/{name}", 35, *arguments, name, "--profile") for name in GPU_WORKLOADS),
        benchmark("losses", 45, "losses.py"),
        *(benchmark(f"megac/{name}", 35, *arguments, name, "--profile") for name in FP8_WORKLOADS),
        *(
            benchmark(f"megac/{name}/selective", 25, *arguments, name, f"--change={json.dumps(SELECTIVE)}")
            for name in GPU_WORKLOADS
        ),
        benchmark("megac/attention", 30, "attention.py", "--side=megac"),
    ]


def test_files() -> list[Path]:
    """A kernel's fault spoils its whole process, so each file gets its own."""
    return [path for path in sorted(Path("tests").glob("*/test_*.py")) if path.parts[1] not in ("install", "parity")]


def stages(peer_python: str) -> list[Stage]:
    """All that follows the build. A step that times anything has the card and the cores to itself."""

    def peer(name: str, seconds: float, script: str, *arguments: str, **environment: str) -> Step:
        return Step(name, [peer_python, f"benchmarks/{script}", *arguments], seconds, environment)

    def workloads_of(variant: str) -> list[str]:
        return [*GPU_WORKLOADS, *[FP8_PEER] * (variant == "masters")]

    def peers(variant: str) -> list[Step]:
        arguments = "torch_side.py", "--steps=4", f"--variant={variant}"
        return [peer(f"peer/{name}/{variant}", 90, *arguments, name) for name in workloads_of(variant)]

    def conformance(name: str, seconds: float, mode: str) -> Step:
        return Step(name, ["bash", "tests/cudasim/conformance/run.sh", mode], seconds, CONFORMANCE)

    lock = f"--compile-only={WORK / 'head.lock'}"
    compilations = [
        peer(f"compile/{name}/{variant}", 120, "torch_side.py", name, f"--variant={variant}", lock, **FEW_THREADS)
        for variant in VARIANTS
        for name in reversed(workloads_of(variant))
    ]
    tests = {path: Step(str(path), [*PYTEST, str(path)], 100, FEW_THREADS) for path in test_files()}
    with_ranks = [tests.pop(path) for path in list(tests) if "needs_gpu_ranks" in path.read_text()]
    untimed = [*compilations, *tests.values(), benchmark("programs", 60, "programs.py")]
    untimed += [] if REHEARSAL else [conformance("conformance/build", 100, "nvcc")]
    likely_faster, other = VARIANTS
    afterwards = [
        *peers(likely_faster),
        peer("peer/attention", 40, "attention.py", "--side=torch"),
        benchmark("attention/order", 60, "attention_order.py"),
        benchmark("gemms", 60, "gemms.py"),
        benchmark("pipeline", 50, "pipeline.py"),
        benchmark("context-parallel", 60, "context_parallel.py", "cuda", "--rounds=1"),
        *peers(other),
        *with_ranks,
        benchmark("memory-bound", 30, "memory_bound.py"),
        conformance("conformance", 60, "sim" if REHEARSAL else "gpu"),
        benchmark("scan", 40, "scan.py", "cuda", "--alone"),
        benchmark("generation", 90, "generation.py", "cuda", f"--rounds={1 if REHEARSAL else 5}"),
    ]
    listing = Step(TEST_LIST, [*PYTEST, "-q", "--collect-only"], 40)
    return [*([step] for step in own_figures()), [listing], untimed, *([step] for step in afterwards)]
