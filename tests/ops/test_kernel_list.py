"""Each kernel and enum is declared once, and what a declaration requires cannot be forgotten."""

import ast
import enum
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from megac import _C

TOP = Path(__file__).parents[2]
CC, CXX = shlex.split(os.environ.get("CC", "cc")), shlex.split(os.environ.get("CXX", "c++"))


@pytest.fixture
def tree(tmp_path):
    """A copy of the C sources in which one more kernel, softsign, is listed and not written."""
    for folder in "kernels", "csrc/core":
        shutil.copytree(TOP / folder, tmp_path / folder)
    header, start = tmp_path / "kernels/kernel_list.h", "#define MG_PORTABLE_KERNELS(X)"
    header.write_text(header.read_text().replace(start, f"{start} X(softsign, mg_map_args)"))
    return tmp_path


def errors_of(tree, *command):
    """The compiler's or linker's messages if it fails, else None."""
    flags = ["-I.", "-D_GNU_SOURCE", "-fPIC", '-DMG_VECTOR_LEVEL="baseline"', f"-I{TOP}/tests/cudasim/include"]
    done = subprocess.run([*command, *flags], cwd=tree, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else None


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_backend_that_lacks_a_listed_kernel_fails_to_link(tree, backend):
    if backend == "cuda" and not shutil.which(CXX[-1]):
        pytest.skip("there is no C++ compiler")
    commands = {"cpu": [*CC, "kernels/cpu/backend.c"], "cuda": [*CXX, "-std=c++17", "-xc++", "kernels/cuda/backend.cu"]}
    assert errors_of(tree, *commands[backend], "-c", "-o", "table.o") is None

    def link_with(kernels):
        (tree / "stubs.c").write_text("".join(f"int {backend}_{name}(void) {{ return 0; }}\n" for name in kernels))
        return errors_of(tree, *CC, "-shared", "table.o", "stubs.c", "-o", "backend.so")

    listed = set(re.findall(r"X\((\w+), mg_\w+\)", (tree / "kernels/kernel_list.h").read_text()))
    assert link_with(listed) is None
    assert f"{backend}_softsign" in link_with(listed - {"softsign"})


def test_a_listed_kernel_without_a_cost_fails_to_compile(tree):
    command = [*CC, "-fsyntax-only", "csrc/core/profile.c"]
    assert "mg_softsign_cost" in errors_of(tree, *command)
    assert errors_of(tree, *command, "-Dmg_softsign_cost=mg_map_cost") is None


def test_the_dry_backend_needs_no_entry(tree):
    (tree / "main.c").write_text(
        '#include "kernels/kernels.h"\nint main(void) { return mg_open_backend(NULL, 0)->softsign(NULL); }\n'
    )
    assert errors_of(tree, *CC, "main.c", "kernels/dry/backend.c", "-o", "main") is None
    subprocess.run([tree / "main"], check=True)


def test_the_manual_names_exactly_the_files_of_its_example_op():
    section = (TOP / "docs/extending.md").read_text().partition("## An op in C")[2]
    op, named = re.search(r"search for `(\w+)`", section)[1], re.findall(r"^\| \d+ \| `(.+?)`", section, re.M)
    suffixes = ".c", ".h", ".cu", ".cuh", ".cc", ".py", ".pyi"
    paths = [path for folder in ("kernels", "csrc", "megac", "tests") for path in (TOP / folder).rglob("*")]
    found = [
        str(path.relative_to(TOP)) for path in paths if path.suffix in suffixes and op.encode() in path.read_bytes()
    ]
    assert sorted(found) == sorted(named)
    assert len(named) <= 8 and hasattr(_C, op)


def test_the_type_stub_has_the_members_of_each_c_enum():
    exported = {name: [*value.__members__] for name, value in vars(_C).items() if isinstance(value, enum.EnumType)}
    declared = {
        node.name: [line.targets[0].id for line in node.body if isinstance(line, ast.Assign)]
        for node in ast.parse((TOP / "megac/_C.pyi").read_text()).body
        if isinstance(node, ast.ClassDef) and [*map(ast.unparse, node.bases)] == ["IntEnum"]
    }
    assert "Activation" in exported and declared == exported
