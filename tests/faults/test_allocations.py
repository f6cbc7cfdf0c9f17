"""Every allocation fails in turn: in each op, in generation, and in each family's step, evaluation and save."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import MEGATRON, words

from megac import _C

TOP, HERE = Path(__file__).parents[2], Path(__file__).parent
JOB = """--tokenizer-type NullTokenizer --vocab-size 400 --split 8,2 --num-layers 1 --hidden-size 16 --seq-length 16
    --num-attention-heads 2 --micro-batch-size 2 --train-iters 1 --lr 1e-2 --eval-iters 1 --log-interval 1
    --device cpu"""
JOBS = {
    "gpt": "--max-position-embeddings 16 --reset-attention-mask --fp16 --loss-scale 8 --qk-layernorm",
    "glm": "--length-per-sample 12 --deepnorm --glu-activation geglu --position-embedding-type rotary",
    "mamba": """--num-layers 2 --hybrid-override-pattern M- --mamba-head-dim 8 --mamba-state-dim 4 --mamba-num-groups 1
        --position-embedding-type none --bf16 --checkpoint-activations""",
}


@pytest.fixture(scope="module")
def instrumented(tmp_path_factory):
    """A folder with a copy of the package, whose _C is relinked with failing_allocations.c."""
    folder = tmp_path_factory.mktemp("instrumented")
    shutil.copytree(TOP / "megac", folder / "megac")
    shutil.copytree(TOP / "examples", folder / "examples")
    objects = [
        TOP / "build/objects/megac._C" / path.relative_to(TOP).with_suffix(".o") for path in TOP.glob("csrc/**/*.c")
    ]
    wraps = [f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "realloc", "free", "mg_allocate")]
    link = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", "-pthread", f"-I{TOP}", *wraps]
    core = folder / "megac" / Path(_C.__file__).name
    subprocess.run([*link, HERE / "failing_allocations.c", *objects, "-lm", "-ldl", "-o", core], check=True)
    return folder


@pytest.mark.long
@pytest.mark.parametrize("work", ["ops", "generation", *JOBS])
def test_a_failed_allocation_neither_crashes_nor_leaks(instrumented, tmp_path, work, tally):
    flags = words(JOB, JOBS[work], "--data-path", MEGATRON / "corpus_text_document") if work in JOBS else []
    command = [sys.executable, "-X", "faulthandler", HERE / "exhaust.py", work, *flags]
    environment = os.environ | {"PYTHONPATH": f"{instrumented}{os.pathsep}{TOP / 'tests'}"}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr[-4000:]
    counts = json.loads(ended.stdout)
    assert counts["refused"] > 0.7 * counts["allocations"] > counts["tensors"] > 50
    tally(counts)
