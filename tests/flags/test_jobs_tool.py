"""tools/megatron_jobs.py, on jobs of our own."""

import json
import shlex
import subprocess
import sys

import megatron_jobs
import pytest
from shrink_job import shrink
from support.ranks import needs_mpi

from megac.flags import parse_args

BIG = """--num-layers 24 --hidden-size 4096 --num-attention-heads 32 --seq-length 4096 --position-embedding-type rope
    --micro-batch-size 4 --global-batch-size 512 --train-iters 9000 --lr 1e-4 --lr-warmup-iters 100 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 50000"""


def test_a_shrunk_job_keeps_its_switches_and_names_the_parallelism_that_it_lost():
    flags = shlex.split(f"{BIG} --tensor-model-parallel-size 8 --pipeline-model-parallel-size=4 --swiglu")
    job = shrink(flags, parse_args(flags, world_size=64), max_ranks=4)
    args = parse_args(job.flags, world_size=job.ranks)
    assert (args.tensor_model_parallel_size, args.pipeline_model_parallel_size, job.dropped) == (2, 2, ["dp"])
    assert (args.swiglu, args.train_iters, args.num_layers, args.hidden_size) == (True, 2, 4, 64)


@pytest.mark.long
@needs_mpi
def test_it_counts_the_jobs_and_says_why_each_other_one_is_left(tmp_path):
    jobs = {"diverges": "--init-method-std 1e30", "good": "--use-torch-fsdp2", "unknown": "--made-up"}
    lines = (json.dumps({"name": name, "world_size": 8, "flags": f"{BIG} {flags}"}) for name, flags in jobs.items())
    (tmp_path / "jobs").write_text("\n".join(lines))
    command = [sys.executable, megatron_jobs.__file__, tmp_path / "jobs", "--train"]
    refused, failed, trained, *totals = subprocess.check_output(command, text=True).splitlines()
    assert refused.startswith("unknown is refused: --made-up") and trained == "good trains"
    assert failed.startswith("diverges does not train") and "training diverged" in failed
    assert totals[0].startswith("2 of 3 jobs pass") and totals[1].startswith("1 of those train")
