"""The manual's commands run and print what it shows, and its links, names, flags and paths exist.

Blocks fenced as `sh` or `python` run in order, page by page, in a folder that holds `corpus.jsonl` and `examples/`.
A page's Python blocks share their variables. Blocks fenced as `sh long` run by themselves, in `make test-long`. What
needs a cluster or a download is fenced as `bash` or `py`, and does not run.

A block fenced as `output` is all that the block before it prints. In it, `...` stands for any text within a line, and
a line of only `...` for any number of lines. Blank lines and the width of spaces do not count.
"""

import json
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest

from megac.generation import loading

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```([\w ]*)\n(.*?)^ *```$", re.M | re.S)
QUICK, LONG = ("sh", "python"), ("sh long",)
RUNNER = r"""
import json, subprocess, sys
variables = {"__name__": "__main__"}
for kind, code, _ in json.load(sys.stdin):
    exec(code, variables) if kind == "python" else subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
    print(end="\x1e", flush=True)
"""


def runnable(text, kinds):
    """Returns the kind and code of each block of those kinds, and the output shown for it, if any."""
    return [
        (kind, textwrap.dedent(code), shown if next_kind == "output" else None)
        for (kind, code), (next_kind, shown) in pairwise([*BLOCK.findall(text), ("", "")])
        if kind in kinds
    ]


def matches(shown, printed):
    def lines(text):
        return [" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip()]

    patterns = (
        r"(?:.*\n)*" if line == "...\n" else ".*".join(map(re.escape, line.split("..."))) for line in lines(shown)
    )
    return re.fullmatch("".join(patterns), "".join(lines(printed))) is not None


def run_and_compare(blocks, folder):
    users = {name: value for name, value in os.environ.items() if name != "MEGAC_CUDA_LIBRARY"}
    users |= {"PATH": f"{folder / 'bin'}:{users['PATH']}", "PYTHONPATH": str(ROOT)}
    users["MEGAC_NUM_THREADS"] = "1"  # the other cores run other tests
    command, code = [sys.executable, "-c", RUNNER], json.dumps(blocks)
    ended = subprocess.run(command, input=code, cwd=folder, env=users, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    for (_, code, shown), printed in zip(blocks, ended.stdout.split("\x1e"), strict=False):
        assert shown is None or matches(shown, printed), f"{code}\nprints\n\n{printed}\nbut the page shows\n\n{shown}"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    paragraphs = Path(textwrap.__file__).with_name("argparse.py").read_text().split("\n\n")
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    (tmp_path / "bin").mkdir()
    for name, words in {"python": "", "megac": "-m megac"}.items():
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {words} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    return tmp_path


def pages_with(kinds, *marks):
    blocks = {page.name: runnable(page.read_text(), kinds) for page in PAGES}
    return [pytest.param(found, id=f"{name}-{kinds[0]}", marks=marks) for name, found in blocks.items() if found]


@pytest.mark.parametrize("blocks", pages_with(QUICK) + pages_with(LONG, pytest.mark.long))
def test_the_commands_run_and_print_what_the_page_shows(blocks, folder):
    if re.search("megac launch|check_layout", str(blocks)) and find_spec("mpi4py") is None:
        pytest.skip("several CPU ranks need the [mpi] extra")
    run_and_compare(blocks, folder)


def test_a_wrong_output_fails(folder):
    page = "```python\nprint(1)\n```\n```sh\necho 2\n```\nIt prints:\n```output\n{}\n```\n"
    run_and_compare(runnable(page.format(2), QUICK), folder)
    with pytest.raises(AssertionError, match="but the page shows"):
        run_and_compare(runnable(page.format(1), QUICK), folder)


def test_wildcards_match_no_more_than_they_say():
    printed = "start\n\nloss:   2.51 |\nend\n"
    right = ["start\nloss: 2.51 |\nend", "...\nloss: 2.5... |\n...", "...\nstart\n...\nend\n..."]
    wrong = ["", "start\nend", "start...\nend", "...\nloss: 2.5 |\n...", "...\nloss: 2.51 |", "...\nend\nstart\n..."]
    assert [shown for shown in right + wrong if matches(shown, printed)] == right


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_output_is_shown_in_a_way_that_goes_unchecked(page):
    text = page.read_text()
    blocks = BLOCK.findall(text)
    kinds = [kind for kind, _ in blocks]
    assert set(kinds) <= {*QUICK, *LONG, "output", "bash", "py", "c", "json", "text"}
    assert {before for before, kind in pairwise(["", *kinds]) if kind == "output"} <= {*QUICK, *LONG}
    assert not re.search(r"```\s+```text", text), "fence an output as `output`"
    assert [line for _, code in blocks for line in re.findall(r"print\(.*\) +#.*", code)] == []


@pytest.mark.long
def test_the_profile_on_the_performance_page_has_the_ops_and_calls_of_a_real_step():
    def ops_and_calls(table):
        return sorted(re.findall(r"^\| ([^|]+) \| ([\d.]+) \|", table, re.M))

    shown = re.search(r"<!-- ops: (.*?) -->(.*?)<!-- end -->", (ROOT / "docs/performance.md").read_text(), re.S)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, *shown[1].split()], cwd=ROOT / "benchmarks", env=environment)
    assert ops_and_calls(shown[2]) == ops_and_calls(printed.decode()) != []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", BLOCK.sub("", page.read_text())))


def test_every_link_leads_to_a_file_and_a_heading():
    found = [(page.name, page.parent / (path or page.name), anchor) for page in PAGES for path, anchor in links(page)]
    assert [link for link in found if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))] == []


def test_the_readme_lists_every_page():
    assert {ROOT / path for path, _ in links(PAGES[0])} >= set(PAGES[1:])


def missing(pattern, exists):
    """Returns the matches, in the manual's backticks and in its blocks that do not run, that do not exist."""
    found = set()
    for page in set(PAGES) - {ROOT / "docs/flags.md"}:  # which is generated from the parser
        code = re.findall("`([^`]*)`", BLOCK.sub("", page.read_text()))
        code += [block for kind, block in BLOCK.findall(page.read_text()) if kind in ("bash", "py")]
        found |= {(page.name, word) for span in code for word in re.findall(pattern, span)}
    assert found
    return sorted((page, word) for page, word in found if not exists(word))


def test_every_python_name_exists():
    def exists(name):
        try:
            pkgutil.resolve_name("megac." + name.removeprefix("megac."))
        except (AttributeError, ImportError):
            return False
        return True

    assert missing(r"(?<![\w./])(?:megac|mpu|nn|optim|tensor_parallel)(?:\.\w+)+", exists) == []


def test_every_command_and_flag_exists():
    offered = runpy.run_path(str(ROOT / "tools/public_names.py"))["offered"]()
    assert missing(r"(?m)(?:^|-m )megac ([a-z]+)", lambda command: f"{command}:" in offered) == []

    flags = {name.partition(":")[2] for name in offered}
    flags |= {f"--{name}" for name in loading._IGNORED_FLAGS}
    for tool in (*ROOT.glob("tools/*.py"), *ROOT.glob("benchmarks/*.py")):
        flags |= set(re.findall(r'"(--[\w-]+)"', tool.read_text()))
    flags |= {"--no-deps", "--wheel-dir"}  # pip's
    flags |= {"--nodes", "--ntasks-per-node", "--gpus-per-node", "--signal"}  # sbatch's
    flags |= {"--kill-on-bad-exit", "--mpi", "--pty"}  # srun's
    flags |= {"--model", "--model_args", "--tasks", "--batch_size", "--apply_chat_template"}  # lm_eval's
    flags |= {"--retry", "--retry-connrefused"}  # curl's
    assert missing(r"(?<![\w-])--\w[\w-]*(?![\w*-])", flags.__contains__) == []


def test_every_source_path_and_make_target_exists():
    others = {"megac/WORKLOAD", "megac/WORKLOAD/selective", "megac/attention", "tests/FILE"}  # steps of gpu-check
    others |= {"tools/checkpoint", "tools/run_text_generation_server.py"}  # Megatron's
    others |= {"tools/preprocess_data.py", "tools/merge_datasets.py"}
    paths = r"(?<![\w./])(?:\.ci|benchmarks|csrc|docs|examples|kernels|megac|tests|tools)/[\w./-]*"
    assert missing(paths, lambda path: path in others or (ROOT / path).exists()) == []

    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert missing(r"(?m)(?:^|=\S+ )make ([a-z-]+)", targets.__contains__) == []
