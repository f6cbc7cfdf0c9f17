"""Mutation testing of the kernels' semaphores and tile counters: check_mutants.py [WORD].

It fails unless the tests catch every mutant. A temporary copy of the kernels gets all the mutants at once, each behind
a test of the environment variable MUTANT, so the simulator is built only once. With WORD, only the mutants whose names
contain it are tried. Run `make build sim` first.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = {
    "attention": ["tests/cuda/test_concurrent_blocks.py", "-k", "attention"],
    "scan": ["tests/cuda/test_concurrent_blocks.py", "tests/mamba/test_cuda.py", "-k", "not attention"],
}
DQ, SCAN, MMA, PLAIN = "attention/hopper_backward.cu", "mamba/scan.cuh", "mamba/mma_backward.cu", "mamba/plain_scan.cu"

# An edit is a file, a quote of one statement or expression in it, and the replacement. Where the code occurs twice,
# quote more of it, with an @ at the start and the end of the part to replace.
Edit = tuple[str, str, str]
DQ_IS_READY, DQ_RELEASE = "load_acquire(semaphore) == position", "store_release(semaphore, position + 1);"
DQ_WAIT = "semaphore_wait(params.semaphores + at, position);"
HEAD_IS_AHEAD = "load_acquire(semaphores + head.task - 1) > done"
HELPER_WAITS = "ptx::barrier_sync(MAY_ADD + helper, MAY_ADD_THREADS);"
HELPER_HAS_ADDED = "ptx::barrier_arrive(HAS_ADDED, ADDED_THREADS);"
SEMAPHORE_WARP_WAITS = "ptx::barrier_sync(HAS_ADDED, ADDED_THREADS);"
MUTANTS: dict[str, list[Edit]] = {
    "attention: no wait for the semaphore": [(DQ, DQ_IS_READY, "true")],
    "attention: one partial early": [(DQ, DQ_IS_READY, "load_acquire(semaphore) >= position - 1")],
    "attention: the last partial does not wait": [(DQ, DQ_WAIT, f"if (step < work.partial_steps) {DQ_WAIT}")],
    "attention: no acquire": [(DQ, DQ_IS_READY, "*semaphore == position")],
    "attention: no release": [(DQ, DQ_RELEASE, "*semaphore = position + 1;")],
    "attention: the signal comes before the reduction ends": [(DQ, "ptx::bulk_wait<0>();", "")],
    "attention: no proxy fence after the acquire": [(DQ, "});\n    @ptx::fence_proxy_async_global();@", "")],
    "attention: no proxy fence before the release": [(DQ, "@ptx::fence_proxy_async_global();@\n    store_", "")],
    "attention: the dq buffer is reused before it is read": [(DQ, "ptx::bulk_wait_read<0>();", "")],
    "attention: the counter runs in reverse": [(DQ, "params.order[@number@]", "params.order.count() - 1 - number")],
    "attention: tiles by blockIdx": [
        (DQ, "atomicAdd(params.tile_counter, 1)", "int(blockIdx.x + tile_iter * gridDim.x)")
    ],
    "attention: the first partial is added": [(DQ, "if (@position == 0@)", "false")],
    "attention: every partial is stored": [(DQ, "if (@position == 0@)", "true")],
    "attention: heads share their semaphores": [(DQ, "work.head * params.query_tiles", "0")],
    "attention: the order ignores key ranges that cross a span": [
        ("attention/tile_order.cuh", "is_crossed(a, int64_t(span) * tile)", "span < 2 && tiles > 1")
    ],
    "attention: the accumulator is loaded over a partial in use": [
        (DQ, "@wait_for_phase(&shared.dq_empty, ~iter & 1);@\n    shared.has_accum", "")
    ],
    "attention: consumers do not wait for the accumulator": [
        (DQ, "wait_for_phase(&shared.accum_full[iter % DQ_WRITERS], iter / DQ_WRITERS & 1);", "")
    ],
    "attention: the accumulator's buffer is freed before it is read": [
        (DQ, "@wait_for_phase(&shared.dq_full[iter % DQ_WRITERS], iter / DQ_WRITERS & 1);@\n    ptx::", "")
    ],
    "attention: a lock in place of a fixed order": [
        (
            DQ,
            DQ_WAIT,
            f"""if (!position || step >= work.partial_steps) {DQ_WAIT}
            else {{
                spin_until([&] {{ return load_acquire(params.semaphores + at) > 0; }});
                params.semaphores[at] *= -1;
                ptx::fence_proxy_async_global();
            }}""",
        ),
        (DQ, DQ_RELEASE, "store_release(semaphore, 1 - *semaphore);"),
    ],
    "scan: no wait for the semaphore": [(SCAN, HEAD_IS_AHEAD, "true")],
    "scan: one chunk early": [(SCAN, HEAD_IS_AHEAD, "load_acquire(semaphores + head.task - 1) >= done")],
    "scan: waits for the split's first head": [
        (SCAN, HEAD_IS_AHEAD, "load_acquire(semaphores + head.task - head.in_group % SPLIT_HEADS) > done")
    ],
    "scan: no acquire": [(SCAN, HEAD_IS_AHEAD, "semaphores[head.task - 1] > done")],
    "scan: no release": [(SCAN, "store_release(semaphores + head.task, done);", "semaphores[head.task] = done;")],
    "scan: a split's seventh head does not signal": [(SCAN, "next % SPLIT_HEADS", "next % (SPLIT_HEADS - 1)")],
    "scan: heads by blockIdx": [(SCAN, "atomicAdd(task_counter, 1)", "int(blockIdx.x)")],
    "scan: the counter runs in reverse": [
        (SCAN, "atomicAdd(task_counter, 1)", "int(gridDim.x) - 1 - atomicAdd(task_counter, 1)")
    ],
    "scan: the first head adds": [(MMA, "BcAccumulator::is_first_in_split(head)", "false")],
    "scan: one helper adds without waiting": [
        (MMA, HELPER_WAITS, f"if (helper != 4) {HELPER_WAITS}"),
        (MMA, HELPER_HAS_ADDED, f"if (helper == 4) {HELPER_WAITS} {HELPER_HAS_ADDED}"),
    ],
    "scan: helpers arrive before they add": [
        (MMA, HELPER_WAITS, HELPER_WAITS + HELPER_HAS_ADDED),
        (MMA, HELPER_HAS_ADDED, ""),
    ],
    "scan: the signal comes before the helpers add": [
        (
            MMA,
            SEMAPHORE_WARP_WAITS,
            "if (lane() == 0) params.accum.signal(params.a, head, done + 1);" + SEMAPHORE_WARP_WAITS,
        )
    ],
    "scan: Z replaces R before dC has read it": [
        (MMA, "ptx::barrier_sync(R_IS_READ, Z_THREADS<P>);", "ptx::barrier_arrive(R_IS_READ, Z_THREADS<P>);")
    ],
    "scan: dB reads Z before it is written": [
        (MMA, "ptx::barrier_sync(Z_IS_WRITTEN, Z_THREADS<P>);", "ptx::barrier_arrive(Z_IS_WRITTEN, Z_THREADS<P>);")
    ],
    "scan: plain, only one thread waits for the semaphore": [
        (PLAIN, "if (@threadIdx.x == 0@)\n            accum.wait", "false"),
        (
            PLAIN,
            "done);\n        @__syncthreads();@",
            "__syncthreads(); if (!threadIdx.x) accum.wait(head, done);",
        ),
    ],
    "scan: plain, no barrier before the signal": [
        (PLAIN, "@__syncthreads();@\n        if (threadIdx.x == 0)\n            accum.signal", "")
    ],
}


def apply_mutants(path: Path, file: str) -> None:
    source, sites = path.read_text(), {}
    for number, (name, edits) in enumerate(MUTANTS.items(), 1):
        for quote, new in (edit[1:] for edit in edits if edit[0] == file):
            before, old, after = quote.split("@") if "@" in quote else ("", quote, "")
            if (found := source.count(before + old + after)) != 1:
                sys.exit(f"{name}: {quote!r} occurs {found} times in {file}, expected once")
            site = source.index(before + old + after) + len(before), len(old)
            right, chosen = sites.get(site, old), f'atoi(getenv("MUTANT")) == {number}'
            is_statement = old.endswith(";")
            sites[site] = (
                f"{{ if ({chosen}) {{ {new} }} else {right} }}" if is_statement else f"({chosen} ? {new} : {right})"
            )
    for (start, length), code in sorted(sites.items(), reverse=True):
        source = source[:start] + code + source[start + length :]
    path.write_text(source)


def first_failure(copy: Path, number: int, tests: list[str]) -> str | None:
    """Runs the tests with mutant `number` (0 for none). Returns the first failure and its cause, or None."""
    command = [sys.executable, "-m", "pytest", "-xvs", "--tb=short", *tests]
    environment = os.environ | {"MUTANT": str(number), "PYTHONPATH": str(copy)}
    done = subprocess.run(
        command, cwd=copy, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode == 0:
        return None
    test = re.findall(r"^tests/\S+::(test_\w+(?:\[.*?\])?)", done.stdout, re.MULTILINE)
    why = re.search(r"(?:cudasim|megac): (.*)", done.stdout) or re.search(r"^E +(\S.*)", done.stdout, re.MULTILINE)
    if not test or not why:
        sys.exit(done.stdout)
    return f"{test[-1]}: {why[1]}"


def main(word: str = "") -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in "kernels", "tests", "build/sim":
            shutil.copytree(ROOT / part, copy / part)
        shutil.copy(ROOT / "pyproject.toml", copy)
        (copy / "megac").symlink_to(ROOT / "megac")
        for file in {edit[0] for name, edits in MUTANTS.items() for edit in edits if word in name}:
            apply_mutants(copy / "kernels/cuda" / file, file)
        subprocess.run(["make", "-s", "-f", "tests/cudasim/Makefile"], cwd=copy, check=True)
        chosen = {name: number for number, name in enumerate(MUTANTS, 1) if word in name}
        for kernel in {name.split(":")[0] for name in chosen}:
            if found := first_failure(copy, 0, TESTS[kernel]):
                return f"the tests fail without a mutant: {found}"
        missed = []
        for name, number in chosen.items():
            found = first_failure(copy, number, TESTS[name.split(":")[0]])
            print(f"{name}\n    {found or 'MISSED'}", flush=True)
            missed += [] if found else [name]
    print(f"The tests caught {len(chosen) - len(missed)} of {len(chosen)} mutants.")
    return f"missed: {'; '.join(missed)}" if missed else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
