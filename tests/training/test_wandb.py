"""--wandb-project, with W&B's own library in its offline mode, and --no-print-args."""

import json
import os
import subprocess
import sys

import pytest
from support.jobs import TINY, train
from support.ranks import launch_command, needs_mpi

import megac
from megac import cli

SCRIPT = """
import megac
from megac.examples import pretrain_gpt as gpt

def forward_step(*args):
    megac.get_wandb_writer().log({"own": 7}, megac.get_args().curr_iteration + 1)
    return gpt.forward_step(*args)

megac.training.pretrain(gpt.train_valid_test_datasets_provider, gpt.model_provider, forward_step)
"""


def records_of(path):
    """A .wandb file has a header of 7 bytes, and then records in LevelDB's log format, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, payload = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        payload, at = payload + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(payload)
            payload = b""


def values_of(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def offline(folder):
    """W&B's monitors of the machine stay off."""
    pytest.importorskip("wandb", reason="needs the [wandb] extra")
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(folder)}
    return os.environ | settings | {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true"}


def test_a_run_gets_the_arguments_and_every_steps_scalars(tmp_path):
    flags = "--wandb-project p --wandb-exp-name run --wandb-entity team --save saved --metrics-file metrics"
    command = [sys.executable, "-c", SCRIPT, *TINY, *flags.split(), "--train-iters=3", "--eval-iters=1"]
    subprocess.run(command, cwd=tmp_path, env=offline(tmp_path), check=True, timeout=300)
    (path,) = (tmp_path / "saved" / "wandb").glob("wandb/offline-run-*/*.wandb")
    records = list(records_of(path))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.display_name, run.entity) == ("p", "run", "team")
    assert values_of(run.config.update).items() >= {"train_iters": 3, "params_dtype": "float32"}.items()
    rows = [values_of(record.history.item) for record in records if record.HasField("history")][:3]
    logged = [json.loads(line) for line in (tmp_path / "metrics").read_text().splitlines()]
    expected = [(each["iteration"], each["lm loss"], each["grad norm"], 7) for each in logged]
    assert [(row["_step"], row["lm loss"], row["grad-norm"], row["own"]) for row in rows] == expected
    assert "lm loss validation" in rows[-1] and rows[-1]["samples vs steps"] == 12
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]


@pytest.mark.long
@needs_mpi
def test_ranks_share_one_run_which_fails_with_the_job(tmp_path):
    flags = "--wandb-project p --wandb-save-dir logs --pipeline-model-parallel-size 2 --lr 1e30 --clip-grad 0"
    command = [*launch_command(2), "-m", "megac", "pretrain", "gpt", *TINY, *flags.split()]
    ended = subprocess.run(command, cwd=tmp_path, env=offline(tmp_path), capture_output=True, text=True, timeout=300)
    assert ended.returncode and "diverged" in ended.stderr and "Traceback" not in ended.stderr
    (path,) = (tmp_path / "logs").glob("wandb/offline-run-*/*.wandb")
    records = list(records_of(path))
    assert "lm loss" in values_of(next(record.history.item for record in records if record.HasField("history")))
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1]


def test_a_missing_library_is_named_before_the_first_step(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(megac.InputError, match=r"megac\[wandb\]"):
        train(["--wandb-project", "p"])


@pytest.mark.parametrize("flags", [[], ["--no-print-args"]])
def test_the_list_of_arguments_can_be_left_out(flags, capsys):
    cli.main(["pretrain", "gpt", *TINY, "--train-iters=1", *flags])
    said = capsys.readouterr().out
    assert ("hidden_size ...." in said) != bool(flags) and "lm loss" in said
