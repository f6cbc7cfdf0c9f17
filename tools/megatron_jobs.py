"""Counts the Megatron jobs whose flags megac accepts, and those that then train when shrunk to this machine.

Each line of JOBS is JSON: {"name": "...", "world_size": 8, "flags": "--num-layers 12 ... --mock-data"}.
A job trains if it takes two steps with a finite loss and a gradient above zero, evaluates if it asks to, and saves.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from shrink_job import STEPS, ShrunkJob, shrink

from megac import InputError, checkpoint, launch_env
from megac.commands import pretrain
from megac.core.textfiles import numbered_lines, parse_json_line
from megac.core.typed_json import get_field
from megac.errors import reported
from megac.flags import parse_args


class Run(NamedTuple):
    name: str
    family: str
    job: ShrunkJob


def read_jobs(path: Path) -> Iterator[tuple[str, int, list[str]]]:
    for number, line in numbered_lines(path):
        record, where = parse_json_line(line, path, number), f"{path}, line {number}"
        flags = shlex.split(get_field(record, "flags", str, where))
        yield get_field(record, "name", str, where), get_field(record, "world_size", int, where), flags


def work(folder: Path) -> None:
    """Runs on each rank. One launch serves many jobs, since starting takes longer than their steps."""
    for family, flags, done in json.loads((folder / "commands.json").read_text()):
        pretrain.main([family, *flags])
        Path(f"{done}-{launch_env.rank()}").touch()


def fault_in(folder: Path) -> str | None:
    steps = [json.loads(line) for line in (folder / "metrics").read_text().splitlines()]
    if len(steps) != STEPS or not all(step.get("lm loss") and step.get("grad norm") for step in steps):
        return f"the losses and gradient norms are {[(step.get('lm loss'), step.get('grad norm')) for step in steps]}"
    return None if checkpoint.exists(folder / "saved") else "no checkpoint was saved"


def train(runs: list[Run], ranks: int) -> Iterator[tuple[Run, str | None]]:
    """Yields each run with the reason that it failed, or None. After a failure, the rest get a new launch."""
    while runs:
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch, str(number)) for number in range(len(runs))]
            commands: list[Any] = [
                (run.family, [*run.job.flags, f"--save={at}/saved", f"--metrics-file={at}/metrics"], f"{at}/done")
                for run, at in zip(runs, folders, strict=True)
            ]
            Path(scratch, "commands.json").write_text(json.dumps(commands))
            launch = ["-m", "megac", "launch", f"--nproc-per-node={ranks}", str(Path(__file__).resolve())]
            ended = subprocess.run(
                [sys.executable, *launch, "--work", scratch],
                cwd=scratch,
                env=os.environ | {"WANDB_MODE": "offline"},  # no job may report to a server
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            for folder in folders:
                run, *runs = runs
                if len(list(folder.glob("done-*"))) < ranks:
                    yield run, " ".join(ended.stderr.strip().splitlines()[-3:]) or f"exit status {ended.returncode}"
                    break
                yield run, fault_in(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", metavar="JOBS", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help="only these jobs; * and ? are wildcards")
    parser.add_argument("--train", action="store_true", help="also train each job that passes")
    parser.add_argument("--ranks", type=int, default=4, help="the most ranks of a shrunk job (default 4)")
    parser.add_argument("--print-flags", action="store_true", help="print each shrunk job's ranks and flags")
    options = parser.parse_args()
    jobs = [job for job in read_jobs(options.jobs) if any(fnmatch(job[0], name) for name in options.names or ["*"])]
    if not jobs:
        raise InputError(f"{options.jobs} has no such job")
    passed, trained, narrowed, runs = 0, 0, 0, []
    for name, world_size, words in jobs:
        outcome = "is refused"
        try:
            args = parse_args(words, world_size=world_size)
            passed, outcome = passed + 1, "does not train"
            if options.train or options.print_flags:
                family = "mamba" if args.hybrid_layer_pattern else "gpt"
                runs.append(Run(name, family, shrink(words, args, options.ranks)))
        except (InputError, OSError) as error:
            print(f"{name} {outcome}: {' '.join(str(error).split())}", flush=True)
    for run in runs if options.print_flags else ():
        print(f"{run.name} on {run.job.ranks} ranks: {run.family} {shlex.join(run.job.flags)}")
    for ranks in sorted({run.job.ranks for run in runs}) if options.train else ():
        for run, fault in train([run for run in runs if run.job.ranks == ranks], ranks):
            without = f" without {', '.join(run.job.dropped)}" * bool(run.job.dropped)
            print(f"{run.name} {f'does not train{without}: {fault}' if fault else f'trains{without}'}", flush=True)
            trained, narrowed = trained + (not fault), narrowed + bool(without and not fault)
    print(f"{passed} of {len(jobs)} jobs pass the flags ({passed / len(jobs):.1%})")
    if options.train:
        print(f"{trained} of those train, {narrowed} with a kind of parallelism left out to fit {options.ranks} ranks")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(Path(sys.argv[2]))
    else:
        with reported():
            main()
