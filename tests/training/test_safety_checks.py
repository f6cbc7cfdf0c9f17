"""The optional checks of a job: checksums of checkpoints, spikes, and copies of the weights."""

import json
from argparse import Namespace

import pytest
from support.jobs import curve, example, train
from support.ranks import needs_mpi, on_ranks

import megac
from megac import InputError, checkpoint, mpu
from megac.training.spikes import SpikeDetector
from megac.training.trainer import StepResult


@pytest.mark.parametrize("more", ["", "--async-save"])
def test_a_changed_bit_in_any_file_is_found_before_loading(tmp_path, more):
    _, history = train("--verify-integrity --save-interval 2", more, "--save", tmp_path)
    resume, folder = ("--verify-integrity --ckpt-step 2 --load", tmp_path), tmp_path / "iter_0000002"
    assert curve(train(*resume)[1]) == curve(history)[2:]
    files = [path for path in (folder / "data-1").rglob("*") if path.is_file()]
    assert len(files) >= 4
    for path in files:
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(InputError, match=f"1 of its files fail their SHA-256 check: .*{path.name}"):
            checkpoint.verify(folder)
        path.write_bytes(content)
    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["state"]["consumed_train_samples"] += 4
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"SHA-256 check: checkpoint\.json"):
        train(*resume)


def test_without_checksums_a_job_cannot_resume_verified_but_can_fine_tune(tmp_path, capsys):
    train("--train-iters 1 --save", tmp_path)
    with pytest.raises(InputError, match="was saved without that flag"):
        train("--verify-integrity --load", tmp_path)
    train("--train-iters 1 --verify-integrity --finetune --load", tmp_path)
    assert "has no checksums" in capsys.readouterr().out


@pytest.mark.parametrize("flag, name", [("check_for_spiky_loss", "lm loss"), ("check_for_large_grads", "grad norm")])
def test_a_spike_is_ten_times_the_largest_of_the_first_hundred_values(flag, name):
    detector = SpikeDetector(Namespace(**{"check_for_spiky_loss": False, "check_for_large_grads": False, flag: True}))
    values = [float("inf"), *[0.1] * 99, 2.0, 19.0, 20.0, float("nan"), 20.0]
    found = [
        line for step, x in enumerate(values) for line in detector.warnings(StepResult({"lm loss": x}, x, 1, 0), step)
    ]
    assert [line.split(",")[0] for line in found] == [
        f"WARNING: {name} is 20 at iteration {step}" for step in (102, 104)
    ]


def checks_on_two_ranks(folder):
    def model_provider(**stage):
        model = example()["model_provider"](**stage)
        if mpu.get_world_group().rank:
            with megac.no_grad():
                model.decoder.layers[1].self_attention.k_layernorm.weight.fill_(1.001)
        return model

    def outcome(*flags, **replaced):
        try:
            return len(train("--qk-layernorm --train-iters 2", *flags, **replaced)[1])
        except InputError as error:
            return str(error).partition(":")[0]

    tensor, hashes = "--tensor-model-parallel-size 2", "--check-weight-hash-across-dp-replicas-interval 9"
    return [
        outcome("--test-mode", tensor, "--verify-integrity --save", folder),
        outcome("--test-mode --use-torch-fsdp2", hashes, "--verify-integrity --finetune --load", folder),
        *(outcome(*flags, model_provider=model_provider) for flags in (["--test-mode", tensor], [hashes])),
    ]


@needs_mpi
def test_copies_that_differ_among_the_ranks_stop_the_job(tmp_path):
    differ = "the weights of ranks 0 and 1 differ after iteration"
    assert on_ranks(2, checks_on_two_ranks, tmp_path) == [[2, 2, f"{differ} 1", f"{differ} 0"]] * 2
