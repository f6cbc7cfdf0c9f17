"""Plants each mistake of tests/pitfalls.toml in a temporary copy of the tree: check_pitfalls.py [NAME...].

It fails unless the tests that the table names pass without their mistake, and fail with it. Given names, it tries only
those pitfalls. Run `make build sim` first.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
FOLDERS = "csrc", "examples", "kernels", "megac", "tests", "tools", "build/objects", "build/sim"
FILES = "Makefile", "README.md", "pyproject.toml", "setup.py"
# One of these means that the replacement no longer fits the code around it, so the test has not met the fault.
BROKEN_CODE = re.compile(r"^E .*\b(Attribute|Import|Indentation|ModuleNotFound|Name|Syntax|UnboundLocal)Error\b", re.M)


class Mistake(NamedTuple):
    pitfall: str
    file: str
    code: str
    replacement: str
    tests: list[str]
    is_long: bool = False

    def planted_source(self, root: Path) -> str:
        source = (root / self.file).read_text()
        if (count := source.count(self.code)) != 1:
            raise ValueError(f"{self.pitfall}: {self.code!r} occurs {count} times in {self.file}, expected once")
        return source.replace(self.code, self.replacement)


def read_mistakes() -> list[Mistake]:
    table = tomllib.loads((ROOT / "tests/pitfalls.toml").read_text())
    return [Mistake(name, **mistake) for name, pitfall in table.items() for mistake in pitfall["mistakes"]]


def copy_tree(copy: Path) -> None:
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", "*.o"))
    for file in FILES:
        shutil.copy2(ROOT / file, copy)


@contextmanager
def planted(mistake: Mistake, copy: Path) -> Iterator[None]:
    def write(source: str) -> None:
        path.write_text(source)
        if path.suffix != ".py":
            subprocess.run(["make", "-s", "build", "MEGAC_CUDA=0", f"PYTHON={sys.executable}"], cwd=copy, check=True)

    path = copy / mistake.file
    original = path.read_text()
    write(mistake.planted_source(copy))
    yield
    write(original)


def run_test(copy: Path, test: str, is_long: bool) -> tuple[int, str]:
    """Returns pytest's exit status and output. Ranks that a mistake has left hanging are killed."""
    command = [sys.executable, "-m", "pytest", "-xv", "--tb=short", "-m", "long" if is_long else "not long", test]
    environment = os.environ | {"PYTHONPATH": str(copy)}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=copy, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return process.returncode, log.read()


def cause_of_failure(test: str, status: int, output: str) -> str | None:
    """Returns None unless the test itself failed or crashed. An error in collection or in a fixture does not count."""
    if status == -signal.SIGSEGV and f"\n{test}" in output:  # pytest prints a test's name when it starts it
        return "segmentation fault"
    if status != 1 or f"\nFAILED {test}" not in output or BROKEN_CODE.search(output):
        return None
    return " ".join(re.findall(r"^E +(\S.*)", output, re.M)[:2])


def is_caught(mistake: Mistake, copy: Path) -> bool:
    """Prints how each test ends with the mistake, and returns whether all failed."""
    print(f"{mistake.pitfall}, in {mistake.file}", flush=True)
    with planted(mistake, copy):
        results = [(test, *run_test(copy, test, mistake.is_long)) for test in mistake.tests]
    causes = [cause_of_failure(*result) for result in results]
    for (test, status, output), cause in zip(results, causes, strict=True):
        outcome = cause[:160] if cause else f"BROKEN\n{output}" if status else "MISSED"
        print(f"    {test}: {outcome}", flush=True)
    return all(causes)


def main(*names: str) -> str | None:
    mistakes = [mistake for mistake in read_mistakes() if not names or mistake.pitfall in names]
    if unknown := set(names) - {mistake.pitfall for mistake in mistakes}:
        return f"tests/pitfalls.toml has no pitfall named {min(unknown)}"
    with tempfile.TemporaryDirectory() as folder:
        copy_tree(copy := Path(folder))
        for test, is_long in dict.fromkeys((test, each.is_long) for each in mistakes for test in each.tests):
            status, output = run_test(copy, test, is_long)
            if status or " passed" not in output:
                return f"{test} does not pass without a mistake:\n{output}"
        missed = [mistake.pitfall for mistake in mistakes if not is_caught(mistake, copy)]
    print(f"The tests caught {len(mistakes) - len(missed)} of {len(mistakes)} mistakes.")
    return f"missed: {', '.join(missed)}" if missed else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
