"""If one of several ranks fails in a save, all report it, and the old or the new checkpoint loads."""

import itertools
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support.checkpoints import everything, resumed, trained
from support.faults import at_operation, before_each_file_operation, full_disk
from support.models import TINY
from support.ranks import launch_command, needs_mpi, on_ranks, with_support

import megac
from megac import checkpoint, mpu
from megac.model import GPTModel, ModelConfig
from megac.tokenizer import ByteTokenizer

pytestmark = needs_mpi

SMALL = {"add_bias_linear": False, "normalization": "RMSNorm", "position_embedding_type": "rope"}


@pytest.fixture
def expected(tmp_path):
    """The contents of the checkpoints in the folders 1 and 2, by iteration."""
    runs = {steps: trained(steps, **SMALL) for steps in (1, 2)}
    for steps, run in runs.items():
        checkpoint.save(tmp_path / str(steps), steps, *run)
    return {steps: everything(*run) for steps, run in runs.items()}


def surviving_iteration(directory, expected):
    iteration = checkpoint.find(directory).iteration
    assert everything(*resumed(directory, **SMALL)) == expected[iteration]
    return iteration


def load_iteration_2(folder, tensor, pipeline):
    mpu.initialize_model_parallel(tensor, pipeline)
    ends = {"pre_process": mpu.is_pipeline_first_stage(), "post_process": mpu.is_pipeline_last_stage()}
    model, source = GPTModel(ModelConfig(**TINY | SMALL), **ends), checkpoint.find(folder / "2")
    source.load_weights(model)
    source.load_optimizer(optimizer := megac.optim.AdamW(model, zero_stage=3))
    return model, optimizer


def save(directory, run, in_background, failing_rank, fault):
    with before_each_file_operation(fault if mpu.get_world_group().rank == failing_rank else lambda *_: None):
        checkpoint.save(directory, 2, *run, {}, ByteTokenizer(), retain_interval=10, in_background=in_background)
        checkpoint.finish_saving()


def fail_each_operation(folder, layout, stride):
    """Returns this rank's error for each (in_background, failing rank, number of the file operation that fails)."""
    run, errors = load_iteration_2(folder, *layout), {}
    world = mpu.get_world_group()
    for case in itertools.product((False, True), world.ranks):
        for number in itertools.count(1, stride):
            directory, fault = folder / str((*case, number)), at_operation(number, full_disk)
            if world.rank == 0:
                shutil.copytree(folder / "1", directory)
            try:
                save(directory, run, *case, fault)
                errors[*case, number] = None
            except OSError as error:
                errors[*case, number] = str(error)
            if max(world.all_gather_object(fault.count)) < number:
                del errors[*case, number]
                break
    return errors


@pytest.mark.parametrize(
    "ranks, layout, stride",
    [(2, (1, 1), 7), *(pytest.param(4, layout, 1, marks=pytest.mark.long) for layout in ((2, 2), (2, 1), (1, 2)))],
)
def test_a_failed_file_operation_on_any_rank_is_reported_by_all(tmp_path, expected, ranks, layout, stride, tally):
    errors, *others = on_ranks(ranks, fail_each_operation, tmp_path, layout, stride)
    assert all(other == errors for other in others)
    outcomes = Counter()
    for (in_background, failing_rank, number), error in errors.items():
        directory = tmp_path / str((in_background, failing_rank, number))
        outcomes[iteration := surviving_iteration(directory, expected)] += 1
        assert (iteration == 2) if error is None else ("No space" in error and f"(rank {failing_rank})" in error)
        if failing_rank:
            assert iteration == 1 and not (directory / "iter_0000002").exists()
    assert {failing_rank for _, failing_rank, _ in errors} == set(range(ranks)) and outcomes[2]
    tally(outcomes)


@pytest.mark.long
@pytest.mark.parametrize("failing_rank, in_background", [(0, False), (1, True)])
def test_a_checkpoint_survives_killing_a_rank_at_any_file_operation(
    tmp_path, expected, failing_rank, in_background, tally
):
    outcomes = []
    for number in itertools.count(1):
        directory = shutil.copytree(tmp_path / "1", tmp_path / "run")
        command = [*launch_command(2), __file__, *map(str, (tmp_path, int(in_background), failing_rank, number))]
        ended = subprocess.run(command, env=with_support(), capture_output=True, text=True, timeout=120)
        outcomes.append(surviving_iteration(directory, expected))
        shutil.rmtree(directory)
        if ended.returncode == 0:
            break
        assert f"rank {failing_rank} was killed" in ended.stderr
        assert outcomes[-1] == 2 or "success" not in ended.stdout  # the lock file is removed after that line
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [1, 2]
    tally(Counter(outcomes[:-1]))


if __name__ == "__main__":
    top, (background, killed_rank, change) = Path(sys.argv[1]), map(int, sys.argv[2:])
    kill = at_operation(change, lambda: signal.raise_signal(signal.SIGKILL))
    save(top / "run", load_iteration_2(top, 1, 1), background, killed_rank, kill)
