import json

import pytest
from support.jobs import MEGATRON

from megac import float16, float32
from megac.core.devices import peak_tflops
from megac.flags import parse_args
from megac.model.layer_spec import flops_per_sample
from megac.optim.schedules import BatchSchedule, LRSchedule

MODEL = "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --max-position-embeddings 64 --vocab-size 10 "
SCHEDULES = json.loads((MEGATRON / "schedules.json").read_text())
FLOPS = [case for case in json.loads((MEGATRON / "flops.json").read_text()) if case["era"] == "2026"]


@pytest.mark.parametrize("case", SCHEDULES, ids=range(len(SCHEDULES)))
def test_schedules_are_bitwise_identical_to_megatrons(case):
    args = parse_args(MODEL + case["flags"])
    batches, rates = BatchSchedule.from_args(args), LRSchedule.from_args(args)
    seen = [batches.samples_after(steps) for steps in range(args.train_iters + 1)]
    assert args.train_iters == case["train_iters"]
    assert [batches.size(samples) for samples in seen[:-1]] == case["global_batch_size"]
    assert [rates.get_lr(samples) for samples in seen] == case["lr"]
    assert [rates.get_weight_decay(samples) for samples in seen] == case["weight_decay"]


@pytest.mark.parametrize(
    "first, step, final, ramp, samples",
    [(192, 24, 4224, 5493164, 219726562), (2, 2, 8, 7, 100), (4, 2, 10, 1, 99), (1, 1, 8, 49, 400)],
)
def test_the_batch_size_rampup_follows_its_formula(first, step, final, ramp, samples):
    flags = f"--rampup-batch-size {first} {step} {ramp} --global-batch-size {final} --train-samples {samples}"
    args = parse_args(f"{MODEL} --seq-length 8 --micro-batch-size 1 {flags}")
    batches, seen, steps = BatchSchedule.from_args(args), 0, 0
    while seen <= ramp:
        size = first + step * int(seen / (ramp / ((final - first) / step)))
        assert batches.size(seen) == size
        seen, steps = seen + size, steps + 1
    assert args.train_iters == steps + (samples - seen) // final


@pytest.mark.parametrize("case", FLOPS, ids=range(len(FLOPS)))
def test_flops_are_megatrons(case):
    args = parse_args(case["flags"] + " --vocab-size 50257")
    assert args.padded_vocab_size == case["padded_vocab_size"]
    assert case["global_batch_size"] * flops_per_sample(args.model_config, args.seq_length) == case["flops"]


def test_peak_flops_are_known_only_for_listed_gpus_in_16_bit_dtypes():
    assert peak_tflops("NVIDIA H100 80GB HBM3", float16) == 989
    assert peak_tflops("NVIDIA H100 PCIe", float16) < 989
    assert peak_tflops("NVIDIA H100 80GB HBM3", float32) is None
    assert peak_tflops("NVIDIA T4", float16) is None
