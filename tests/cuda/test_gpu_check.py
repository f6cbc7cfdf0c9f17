"""`make gpu-check`: what it reports of steps that go wrong, and a run of all of it in the simulator."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.simulator import needs_simulator

ROOT = Path(__file__).parents[2]
CHECK = [sys.executable, ROOT / "tools" / "gpu_check.py"]
WITH_OTHER_STEPS = """
import json, sys
from pathlib import Path
import gpu_check, gpu_plan
from steps import Step
build, *others = (Step(name, ["sh", "-c", command], seconds) for name, command, seconds in json.loads(sys.argv.pop()))
gpu_plan.builds, gpu_plan.stages = lambda: [build], lambda python: [[step] for step in others]
gpu_plan.WORK, gpu_check.cards = Path(sys.argv[1]).parent / "work", lambda: ["a card"]
sys.exit(gpu_check.main())
"""
HIDING_MODULES = """
import sys
from importlib.machinery import PathFinder
def find_spec(cls, name, path=None, target=None, find=PathFinder.find_spec):
    return find(name, [folder for folder in sys.path if folder != {site!r}] if name in {hidden} else path, target)
PathFinder.find_spec = classmethod(find_spec)
"""
BUILD = "build", "true"


def figures(tokens_per_s, peak_bytes=2**30, loss=10.0):
    found = {"tokens_per_s": tokens_per_s, "peak_bytes": peak_bytes, "losses": [loss], "grad_norms": [1.0]}
    found["version"] = "2.11"
    return f"echo '{json.dumps(found)}'"


def check(folder, *steps, options=()):
    """Each step is a name, a shell command, and perhaps a limit. Gives the process and the report's rows by name."""
    steps = json.dumps([(*step, 60)[:3] for step in steps])
    command = [sys.executable, "-c", WITH_OTHER_STEPS, folder / "report.md", *options, steps]
    done = subprocess.run(command, cwd=ROOT / "tools", capture_output=True, text=True)
    assert not done.stderr
    return done, rows_of(folder / "report.md")


def rows_of(report):
    tables = re.sub(r"(?s)````.*?````", "", report.read_text())
    return {name: cells for name, *cells in (line[2:-2].split(" | ") for line in re.findall(r"(?m)^\| .*", tables))}


def test_a_ratio_is_against_the_faster_peer_and_is_written_before_the_next_step(tmp_path):
    done, rows = check(
        tmp_path,
        BUILD,
        ("megac/llama-1b", figures(1200)),
        ("peer/llama-1b/masters", figures(800, 2**32)),
        ("peer/llama-1b/autocast", figures(1000)),
        ("next", f"grep -q 1.20x {tmp_path}/report.md && grep -q peak_bytes {tmp_path}/report.json"),
    )
    assert rows["`llama-1b`"][-2:] == ["**1.20x** (met; target 1.10x)", "**1.00x** (missed; target 0.85x)"]
    assert rows["`glm-1b`"][-2].startswith("unmeasured")
    assert "megac/llama-1b: measured; 1,200 tokens/s, 1,024 MiB" in done.stdout
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("command", "result"),
    [
        (["echo no kernel; exit 1"], "FAILED: status 1"),
        (["echo no kernel; sleep 600", 0.5], "FAILED: out of time"),
        (["echo no kernel"], "FAILED: it printed no figures"),
        (["echo Unmeasured: no kernel.; exit 77"], "unmeasured: no kernel"),
    ],
)
def test_a_peer_that_gives_no_figure_costs_its_own_column_and_the_exit_status(tmp_path, command, result):
    ours, other = ("megac/glm-1b", figures(2000)), ("peer/glm-1b/autocast", figures(1000))
    done, rows = check(tmp_path, BUILD, ours, ("peer/glm-1b/masters", *command), other)
    assert rows["peer/glm-1b/masters"][0] == result
    assert rows["`glm-1b`"][:3] == ["2,000 tokens/s, 1,024 MiB", "unmeasured", "1,000 tokens/s, 1,024 MiB"]
    assert rows["`glm-1b`"][3] == "**2.00x** (one variant only; target 1.20x)"
    assert "no kernel" in (tmp_path / "report.log").read_text()
    assert done.returncode == 1


@pytest.mark.parametrize("loss", [10.1, float("nan")])
def test_there_is_no_ratio_where_the_losses_disagree(tmp_path, loss):
    ours, theirs = ("megac/llama-1b", figures(2000, loss=loss)), ("peer/llama-1b/masters", figures(1000))
    done, rows = check(tmp_path, BUILD, ours, theirs)
    assert rows["`llama-1b`"][-2] == "the losses disagree"
    assert done.returncode == 1


def test_fp8_is_compared_with_both_sides_in_bf16_and_must_keep_their_losses(tmp_path):
    _, rows = check(
        tmp_path,
        BUILD,
        ("megac/llama-1b", figures(1000)),
        ("megac/llama-1b-fp8", figures(1250, loss=10.05)),
        ("megac/llama-1b-fp8-tensorwise", figures(1200)),
        ("megac/llama-1b-fp8-blockwise", figures(2000, loss=10.2)),
        ("peer/llama-1b/masters", figures(1000)),
        ("peer/llama-1b/autocast", figures(500)),
        ("peer/llama-1b-fp8-tensorwise/masters", figures(1000)),
    )
    assert rows["delayed"][1:] == ["**1.25x** (met; target 1.22x)", "**1.25x** (missed; target 1.35x)", "**1.25x**"]
    assert rows["blockwise"][1] == "the losses disagree"


def test_steps_after_a_failed_build_or_the_deadline_are_named_as_not_run(tmp_path):
    done, rows = check(tmp_path, ("build", "false"), ("losses", "true"))
    assert (done.returncode, rows["losses"][0]) == (1, "not run: the build failed")
    done, rows = check(tmp_path, BUILD, ("gemms", "sleep 600"), options=["--seconds=0"])
    assert (done.returncode, rows["gemms"][0]) == (1, "not run: out of time")


def test_a_file_whose_tests_are_all_skipped_has_not_passed(tmp_path):
    listing = "tests/list", "echo tests/a.py: 2; echo tests/b.py: 3"
    files = ("tests/a.py", "echo 2 skipped in 1s"), ("tests/b.py", "echo 3 passed in 1s"), ("tests/c.py", "false")
    done, rows = check(tmp_path, BUILD, listing, *files)
    assert rows["tests/a.py"][0].startswith("skipped")
    assert rows["tests/b.py"][0] == "passed: 3 passed"
    assert "tests/c.py" not in rows
    assert done.returncode == 0


def test_steps_are_chosen_by_name():
    listed = subprocess.check_output([*CHECK, "--list", "--steps", "peer/llama-1b", "losses"], text=True).split()
    assert listed[-4:] == ["build", "losses", "peer/llama-1b/masters", "peer/llama-1b/autocast"]
    refused = subprocess.run([*CHECK, "--steps", "llama"], capture_output=True, text=True)
    assert "no step is named llama" in refused.stderr


@needs_simulator
def test_the_model_of_a_step_follows_the_counted_kernels():
    """Selective recompute runs more kernels, and keeps less."""
    table = subprocess.check_output([sys.executable, ROOT / "benchmarks" / "step_model.py"], text=True)
    kept, rebuilt = (
        [tuple(map(float, pair)) for pair in re.findall(r"\*\*(.+?)x\*\*, (.+?)x", line)]
        for line in table.splitlines()
        if "**" in line
    )
    assert len(kept) == 6
    page = (ROOT / "docs" / "performance.md").read_text()
    assert table.strip() in page, "the manual's model is out of date: make bench BENCH='step-model --write'"
    assert all(one[0] > other[0] and one[1] > other[1] for one, other in zip(kept, rebuilt, strict=True))


@needs_simulator
def test_the_manual_has_the_model_of_a_step_in_fp8():
    table = subprocess.check_output([sys.executable, ROOT / "benchmarks" / "fp8_model.py"], text=True)
    page = (ROOT / "docs" / "performance.md").read_text()
    assert "**" in table and table.strip() in page, "the model is out of date: make bench BENCH='fp8-model --write'"


def test_a_missing_dependency_is_named_unless_its_wheel_is_there(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    gpu_plan = importlib.import_module("gpu_plan")
    monkeypatch.setattr(gpu_plan, "WHEELS", tmp_path)
    assert gpu_plan.missing_packages() == []
    monkeypatch.setitem(sys.modules, "msgspec", None)
    assert gpu_plan.missing_packages() == ["msgspec"]
    (tmp_path / "msgspec-0.19.0-cp312-cp312-manylinux2014_x86_64.whl").touch()
    assert gpu_plan.missing_packages() == []


def modules_beyond(*distributions):
    """The installed modules that neither these distributions nor their requirements have."""
    needed, waiting = set(), list(distributions)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in needed:
            needed.add(name)
            requirements = map(Requirement, metadata.requires(name) or [])
            waiting += [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    owners = metadata.packages_distributions().items()
    return sorted({module for module, names in owners if not needed & set(map(canonicalize_name, names))} - {"megac"})


@pytest.mark.long
@needs_simulator
def test_the_check_runs_in_the_simulator_with_few_packages_and_no_network(tmp_path):
    """Without a Python that has PyTorch, the peers must fail, and nothing else."""
    offline = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*offline, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and ip, and the right to make a network namespace")
    present = (
        "jinja2",
        "numpy",
        "ml_dtypes",
        "msgspec",
        "safetensors",
        "sentencepiece",
        "tokenizers",
        "tqdm",
        "setuptools",
        "pytest",
    )
    hidden = modules_beyond(*present)
    assert {"tensorboardX", "xdist"} <= set(hidden)
    (tmp_path / "sitecustomize.py").write_text(HIDING_MODULES.format(site=sysconfig.get_path("purelib"), hidden=hidden))
    peer = Path(os.environ.get("PEER_PYTHON", ROOT / ".venv-parity/bin/python")).absolute()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MEGAC_", "PYTEST_"))}
    environment |= {"MEGAC_BENCH_REHEARSAL": "1", "PYTHONPATH": str(tmp_path), "TORCH_COMPILE_DISABLE": "1"}
    environment["PEER_PYTHON"] = str(peer if peer.exists() else sys.executable)
    done = subprocess.run([*offline, *CHECK, tmp_path / "out" / "report.md"], env=environment, check=False)

    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.json", "report.log", "report.md"]
    rows = rows_of(tmp_path / "out" / "report.md")
    names = list(rows)
    steps = names[names.index("Step") + 1 :]
    expected = [name for name in steps if name.startswith(("peer/", "compile/", "generation")) and not peer.exists()]
    assert [name for name in steps if not rows[name][0].startswith(("passed", "measured", "skipped"))] == expected
    assert done.returncode == bool(expected)
    workloads = [name for name in names if name.startswith("`") and "selective" not in name]
    assert steps[2:9] == [*(f"megac/{name.strip('`')}" for name in workloads), "losses"]
    assert all("tokens/s" in rows[name][0] and ("**" in rows[name][-1]) == peer.exists() for name in workloads)
