"""Plants mistakes in the kernels' turns and tickets, and fails unless the tests catch each: check_mutants.py [WORD].

A temporary copy of the kernels gets all the mistakes at once, each behind a test of the variable MUTANT, so the
simulator is built only once. With WORD, only the mistakes whose names contain it are tried. Run `make build sim` first.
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

# An edit is a file, a piece of its code, and what replaces it. The piece is one statement or one expression. Where it
# occurs twice, @ marks its start and end inside a longer piece.
Edit = tuple[str, str, str]
TURN_HAS_COME, PASS_TURN = "load_acquire(counter) == turn", "store_release(counter, turn + 1);"
WAIT_FOR_TURN = "wait_for_turn(params.turns + at, turn);"
HEAD_IS_AHEAD = "load_acquire(progress + head.walk - 1) > done"
HELPER_WAITS = "ptx::barrier_sync(TURN + helper, TURN_THREADS);"
HELPER_HAS_ADDED = "ptx::barrier_arrive(SUMS_ARE_ADDED, ADDED_THREADS);"
TURN_WARP_WAITS = "ptx::barrier_sync(SUMS_ARE_ADDED, ADDED_THREADS);"
MUTANTS: dict[str, list[Edit]] = {
    "attention: no wait for the turn": [(DQ, TURN_HAS_COME, "true")],
    "attention: one turn early": [(DQ, TURN_HAS_COME, "load_acquire(counter) >= turn - 1")],
    "attention: the last turn does not wait": [(DQ, WAIT_FOR_TURN, f"if (step < work.early_steps) {WAIT_FOR_TURN}")],
    "attention: no acquire": [(DQ, TURN_HAS_COME, "*counter == turn")],
    "attention: no release": [(DQ, PASS_TURN, "*counter = turn + 1;")],
    "attention: the turn passes before the reduction ends": [(DQ, "ptx::bulk_wait<0>();", "")],
    "attention: no proxy fence after the acquire": [(DQ, "});\n    @ptx::fence_proxy_async_global();@", "")],
    "attention: no proxy fence before the release": [(DQ, "@ptx::fence_proxy_async_global();@\n    store_", "")],
    "attention: the share is reused before it is read": [(DQ, "ptx::bulk_wait_read<0>();", "")],
    "attention: tickets in reverse": [(DQ, "params.order[@number@]", "params.order.count() - 1 - number")],
    "attention: tiles by blockIdx": [(DQ, "atomicAdd(params.ticket, 1)", "int(blockIdx.x + item * gridDim.x)")],
    "attention: the first turn adds": [(DQ, "if (@turn == 0@)", "false")],
    "attention: every turn stores": [(DQ, "if (@turn == 0@)", "true")],
    "attention: heads share their counters": [(DQ, "work.head * params.query_tiles", "0")],
    "attention: tickets ignore runs that cross a span": [
        ("attention/tile_order.cuh", "is_crossed(a, int64_t(span) * tile)", "span < 2 && tiles > 1")
    ],
    "attention: the sum is loaded over a share in use": [
        (DQ, "@wait_for_phase(&shared.share_empty, ~use & 1);@\n    shared.has_sum", "")
    ],
    "attention: consumers do not wait for the sum": [
        (DQ, "wait_for_phase(&shared.sum_full[use % ADDERS], use / ADDERS & 1);", "")
    ],
    "attention: the sum's buffer is freed before it is read": [
        (DQ, "@wait_for_phase(&shared.share_full[use % ADDERS], use / ADDERS & 1);@\n    ptx::", "")
    ],
    "attention: a lock in place of a fixed order": [
        (
            DQ,
            WAIT_FOR_TURN,
            f"""if (!turn || step >= work.early_steps) {WAIT_FOR_TURN}
            else {{
                poll([&] {{ return load_acquire(params.turns + at) > 0; }});
                params.turns[at] *= -1;
                ptx::fence_proxy_async_global();
            }}""",
        ),
        (DQ, PASS_TURN, "store_release(counter, 1 - *counter);"),
    ],
    "scan: no wait for the turn": [(SCAN, HEAD_IS_AHEAD, "true")],
    "scan: one chunk early": [(SCAN, HEAD_IS_AHEAD, "load_acquire(progress + head.walk - 1) >= done")],
    "scan: waits for the run's first head": [
        (SCAN, HEAD_IS_AHEAD, "load_acquire(progress + head.walk - head.in_group % RUN) > done")
    ],
    "scan: no acquire": [(SCAN, HEAD_IS_AHEAD, "progress[head.walk - 1] > done")],
    "scan: no release": [(SCAN, "store_release(progress + head.walk, done);", "progress[head.walk] = done;")],
    "scan: a run's seventh head does not report": [(SCAN, "next % RUN", "next % (RUN - 1)")],
    "scan: heads by blockIdx": [(SCAN, "atomicAdd(ticket, 1)", "int(blockIdx.x)")],
    "scan: tickets in reverse": [(SCAN, "atomicAdd(ticket, 1)", "int(gridDim.x) - 1 - atomicAdd(ticket, 1)")],
    "scan: the first head adds": [(MMA, "Sums::leads(head)", "false")],
    "scan: one helper adds before the turn": [
        (MMA, HELPER_WAITS, f"if (helper != 4) {HELPER_WAITS}"),
        (MMA, HELPER_HAS_ADDED, f"if (helper == 4) {HELPER_WAITS} {HELPER_HAS_ADDED}"),
    ],
    "scan: helpers arrive before they add": [
        (MMA, HELPER_WAITS, HELPER_WAITS + HELPER_HAS_ADDED),
        (MMA, HELPER_HAS_ADDED, ""),
    ],
    "scan: the turn passes before the helpers add": [
        (MMA, TURN_WARP_WAITS, "if (lane() == 0) params.sums.report(params.a, head, done + 1);" + TURN_WARP_WAITS)
    ],
    "scan: Z replaces R before dC has read it": [
        (MMA, "ptx::barrier_sync(R_IS_READ, Z_THREADS<P>);", "ptx::barrier_arrive(R_IS_READ, Z_THREADS<P>);")
    ],
    "scan: dB reads Z before it is written": [
        (MMA, "ptx::barrier_sync(Z_IS_WRITTEN, Z_THREADS<P>);", "ptx::barrier_arrive(Z_IS_WRITTEN, Z_THREADS<P>);")
    ],
    "scan: plain, only one thread waits for the turn": [
        (PLAIN, "if (@threadIdx.x == 0@)\n            sums.wait_for_turn", "false"),
        (
            PLAIN,
            "done);\n        @__syncthreads();@",
            "__syncthreads(); if (!threadIdx.x) sums.wait_for_turn(head, done);",
        ),
    ],
    "scan: plain, no barrier before the report": [
        (PLAIN, "@__syncthreads();@\n        if (threadIdx.x == 0)\n            sums.report", "")
    ],
}


def plant(path: Path, file: str) -> None:
    source, sites = path.read_text(), {}
    for number, (name, edits) in enumerate(MUTANTS.items(), 1):
        for piece, new in (edit[1:] for edit in edits if edit[0] == file):
            before, old, after = piece.split("@") if "@" in piece else ("", piece, "")
            if (found := source.count(before + old + after)) != 1:
                sys.exit(f"{name}: {piece!r} occurs {found} times in {file}, expected once")
            site = source.index(before + old + after) + len(before), len(old)
            right, chosen = sites.get(site, old), f'atoi(getenv("MUTANT")) == {number}'
            is_statement = old.endswith(";")
            sites[site] = (
                f"{{ if ({chosen}) {{ {new} }} else {right} }}" if is_statement else f"({chosen} ? {new} : {right})"
            )
    for (start, length), code in sorted(sites.items(), reverse=True):
        source = source[:start] + code + source[start + length :]
    path.write_text(source)


def failure(copy: Path, number: int, tests: list[str]) -> str | None:
    """The test that failed and why."""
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
            plant(copy / "kernels/cuda" / file, file)
        subprocess.run(["make", "-s", "-f", "tests/cudasim/Makefile"], cwd=copy, check=True)
        chosen = {name: number for number, name in enumerate(MUTANTS, 1) if word in name}
        for kernel in {name.split(":")[0] for name in chosen}:
            if found := failure(copy, 0, TESTS[kernel]):
                return f"the tests fail without a mistake: {found}"
        missed = []
        for name, number in chosen.items():
            found = failure(copy, number, TESTS[name.split(":")[0]])
            print(f"{name}\n    {found or 'MISSED'}", flush=True)
            missed += [] if found else [name]
    print(f"The tests caught {len(chosen) - len(missed)} of {len(chosen)} mistakes.")
    return f"missed: {'; '.join(missed)}" if missed else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
