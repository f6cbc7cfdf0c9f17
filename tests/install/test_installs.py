"""Each form of install, used from an empty folder with nothing but the environment's own programs on PATH."""

import json
import os
import re
import subprocess
import tarfile
import zipfile

import pytest

MODEL = """--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 32 --position-embedding-type rope
    --tokenizer-type ByteTokenizer --data-path corpus_text_document --split 1 --micro-batch-size 2 --train-iters 20
    --lr 1e-2 --eval-iters 0 --log-interval 1 --metrics-file metrics.jsonl --save checkpoint --device cpu"""
FAMILIES = {
    "gpt": "",
    "glm": "--length-per-sample 24",
    "mamba": "--hybrid-override-pattern M* --mamba-head-dim 16 --mamba-state-dim 8 --mamba-num-groups 1",
}


def start(venv, command, folder):
    hidden = {"PATH": str(venv / "bin"), "HOME": str(folder), "MEGAC_NUM_THREADS": "1"}
    return subprocess.Popen(
        command.split(), cwd=folder, env=hidden, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def output(venv, command, folder, status=0):
    with start(venv, command, folder) as process:
        said = process.communicate(timeout=600)[0]
    assert process.returncode == status, said
    return said


def preprocess(venv, folder):
    (folder / "corpus.txt").write_text("".join(f"Line {number} of the corpus.\n" for number in range(500)))
    flags = "--input corpus.txt --output-prefix corpus --tokenizer-type ByteTokenizer --append-eod"
    output(venv, f"megac preprocess {flags}", folder)


def assert_loss_fell(folder):
    losses = [json.loads(line)["lm loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 20
    assert losses[-1] < 0.8 * losses[0]


def states(venv, folder):
    return dict(re.findall(r"^(.+?) +(ok|missing) ", output(venv, "megac doctor", folder), re.MULTILINE))


@pytest.fixture
def read_only(request):
    """An install that cannot be written. Root may write anyway, so it must also be found unchanged."""
    venv = request.getfixturevalue(request.param)

    def listing():
        return {path: path.lstat().st_mtime_ns for path in venv.rglob("*")}

    subprocess.run(["chmod", "-R", "a-w", venv], check=True)
    before = listing()
    yield venv
    after = listing()
    subprocess.run(["chmod", "-R", "u+w", venv], check=True)
    assert after == before


@pytest.mark.parametrize(
    ("read_only", "family"),
    [("from_sdist", "gpt"), *(("with_all_extras", family) for family in FAMILIES)],
    indirect=["read_only"],
)
def test_an_install_trains_without_a_compiler(read_only, family, tmp_path):
    preprocess(read_only, tmp_path)
    output(read_only, f"megac pretrain {family} {MODEL} {FAMILIES[family]}", tmp_path)
    assert_loss_fell(tmp_path)


@pytest.mark.parametrize("read_only", ["with_all_extras"], indirect=True)
def test_four_ranks_start_after_a_first_start_was_killed(read_only, tmp_path):
    """Nothing is built into the install, so no lock can be left behind."""
    preprocess(read_only, tmp_path)
    with start(read_only, f"python -u -m megac pretrain gpt {MODEL} --train-iters 10000", tmp_path) as first:
        first.stdout.readline()
        first.kill()
    (tmp_path / "metrics.jsonl").unlink(missing_ok=True)
    output(read_only, f"megac launch --nproc-per-node 4 -m megac pretrain gpt {MODEL}", tmp_path)
    assert_loss_fell(tmp_path)


def test_a_bare_install_names_what_it_lacks(from_sdist, tmp_path):
    """Help and preprocessing work, and asking for a GPU or for ranks stops before step 1.
    Without being asked, a job takes the CPU and says why."""
    preprocess(from_sdist, tmp_path)
    assert "preprocess" in output(from_sdist, "megac --help", tmp_path)
    found = states(from_sdist, tmp_path)
    assert (found["CPU training"], found["MPI, for CPU ranks"], found["Parquet"]) == ("ok", "missing", "missing")
    refusals = {f"megac launch --nproc-per-node 2 -m megac pretrain gpt {MODEL}": r"megac\[mpi\]"}
    if found["GPU training"] == "missing":
        refusals[f"megac pretrain gpt {MODEL} --device cuda"] = "built without CUDA|driver|libcublasLt"
    for command, cause in refusals.items():
        said = output(from_sdist, command, tmp_path, status=1)
        assert re.search(cause, said) and "Traceback" not in said, said
        assert not (tmp_path / "metrics.jsonl").exists()
    said = output(from_sdist, f"megac pretrain gpt {MODEL} --device auto", tmp_path)
    assert ("no GPU is used: " in said) == (found["GPU training"] == "missing")


def test_all_brings_everything_but_the_gpus_libraries(with_all_extras, tmp_path):
    missing = {name for name, state in states(with_all_extras, tmp_path).items() if state == "missing"}
    assert missing <= {"GPU training", "driver", "GPUs", "cuBLAS", "NCCL, for GPU ranks"}
    assert not re.search("nvidia|torch", output(with_all_extras, "python -m pip freeze", tmp_path))


def test_the_wheel_needs_nothing_grafted_and_holds_the_examples(wheel, audited, clone):
    assert "manylinux" in audited.name
    built, repaired = (
        {name for name in zipfile.ZipFile(path).namelist() if not name.endswith("/")} for path in (wheel, audited)
    )
    assert repaired == built
    sources = {str(path.relative_to(clone)) for path in clone.glob("megac/**/*.*")}
    sources |= {f"megac/examples/{path.name}" for path in clone.glob("examples/*.*")}
    assert sources <= built


def test_the_sdist_holds_the_whole_project(sdist, clone):
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    tracked = subprocess.check_output(["git", "ls-files"], cwd=clone, text=True).splitlines()
    assert {name for name in tracked if not name.startswith(".")} <= packed


if os.environ.get("MEGAC_CUDA") == "1":

    def test_the_cuda_extra_needs_no_toolkit(with_cuda_extra, tmp_path):
        (tmp_path / "maps.py").write_text(
            "from megac import cli\nfrom megac.core import devices\n"
            "devices.why_no_cuda()\n"
            "cli.main(['doctor'])\n"
            "print(open('/proc/self/maps').read())"
        )
        loaded = set(
            re.findall(r"/\S+/(?:libcublasLt|libnccl|cuda)\.so\S*", output(with_cuda_extra, "python maps.py", tmp_path))
        )
        assert len(loaded) == 3
        assert all(path.startswith(str(with_cuda_extra)) for path in loaded)
