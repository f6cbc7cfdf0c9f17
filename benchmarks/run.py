"""Runs the sections of docs/performance.md and prints them.

A section lies between `<!-- NAME: SCRIPT ARGUMENTS -->` and `<!-- end -->`. Its script prints Markdown, and fails if a
side fails or the sides disagree. A section that fails, or whose hardware is missing, keeps what the page holds.
The exit status is not 0 if one fails, or if one that was asked for by name is unmeasured.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import report

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
SECTION = re.compile(r"^(<!-- (?P<name>[\w-]+): (?P<command>[^\n]+) -->\n).*?^(?=<!-- end -->$)", re.M | re.S)


def source_of(name: str) -> str:
    facts = dict(re.findall(r"(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    processor = facts.get("model name", "an unnamed processor")
    if "cpu family" in facts:  # a virtual machine's name does not tell the generation
        processor += f" (family {facts['cpu family']}, model {facts['model']})"
    return f"`make bench BENCH={name}`, on {len(os.sched_getaffinity(0))} cores of {processor}."


def write_section(name: str, text: str) -> None:
    def replace(section: re.Match[str]) -> str:
        return f"{section[1]}{text}\n" if section["name"] == name else section[0]

    PAGE.write_text(SECTION.sub(replace, PAGE.read_text()))


def run_section(name: str, command: str, write: bool) -> int:
    """Its script's exit status."""
    print(f"\n## {name}\n", flush=True)
    (script, *arguments), started = shlex.split(command), time.perf_counter()
    environment = os.environ | ({report.CHARTS: str(PAGE.parent)} if write else {})
    words, lines = [sys.executable, "-u", HERE / script, *arguments], []
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True) as done:
        for line in done.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    print(f"({time.perf_counter() - started:.0f} s)", file=sys.stderr)
    if write and not done.returncode:
        write_section(name, f"{''.join(lines).strip()}\n\n{source_of(name)}")
    return done.returncode


def main() -> None:
    commands = {section["name"]: section["command"] for section in SECTION.finditer(PAGE.read_text())}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(commands)}; by default all")
    parser.add_argument("--write", action="store_true", help="put the results in the page")
    args = parser.parse_args()
    if unknown := set(args.names) - set(commands):
        parser.error(f"there is no section named {unknown.pop()}; there are {', '.join(commands)}")
    statuses = {name: run_section(name, commands[name], args.write) for name in args.names or commands}
    if unmeasured := [name for name, status in statuses.items() if status == report.UNMEASURED]:
        print(f"\nunmeasured: {', '.join(unmeasured)}")
    if failed := [name for name, status in statuses.items() if status not in (0, report.UNMEASURED)]:
        sys.exit(f"failed: {', '.join(failed)}")
    if unmeasured and args.names:
        sys.exit(report.UNMEASURED)


if __name__ == "__main__":
    main()
