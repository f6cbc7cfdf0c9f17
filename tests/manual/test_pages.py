"""The manual's commands work, and its links lead somewhere.

Blocks fenced as `sh` or `python` run in order, page by page, in a folder that holds `corpus.jsonl` and `examples/`.
A page's Python blocks share their variables. What needs a cluster or a download is fenced as `bash` or `py`.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)
RUNNER = """
import json, subprocess, sys
variables = {"__name__": "__main__"}
for kind, code in json.load(sys.stdin):
    exec(code, variables) if kind == "python" else subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
"""


def runnable(page):
    blocks = BLOCK.findall(page.read_text())
    return [(kind, textwrap.dedent(code)) for kind, code in blocks if kind in ("sh", "python")]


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


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
def test_the_commands_run(page, folder):
    blocks = json.dumps(runnable(page))
    if re.search("megac launch|check_layout", blocks) and find_spec("mpi4py") is None:
        pytest.skip("several CPU ranks need the [mpi] extra")
    users = {name: value for name, value in os.environ.items() if name != "MEGAC_CUDA_LIBRARY"}
    users |= {"PATH": f"{folder / 'bin'}:{users['PATH']}", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", RUNNER]
    ended = subprocess.run(command, input=blocks, cwd=folder, env=users, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr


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
