"""What dropping padding saves in a training step, and how fast one core makes GLM's samples."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import report
from megac_side import loss_func
from workload import WORKLOADS, Workload

import megac
from megac.flags import parse_args
from megac.glm import build_train_valid_test_datasets
from megac.training.forward_backward import run_micro_batches

GLM_130B_DATA = """--glm --tokenizer-type IceTokenizer --seq-length 2048 --length-per-sample 2000 --gpt-prob 0.7
    --aggregated-samples-per-sequence 4 --short-seq-prob 0.02 --position-embedding-type rotary --micro-batch-size 1
    --num-layers 1 --hidden-size 8 --num-attention-heads 1"""


def padding_gain(rounds: int) -> float:
    """A step on a batch computed padded, over one with its padding dropped. Lengths are spread evenly up to full."""
    workload = Workload(**WORKLOADS["gpt-cpu"])
    megac.set_device(workload.device)
    model = megac.model.GPTModel(megac.model.ModelConfig(**workload.config))
    optimizer, size = megac.optim.AdamW(model, 1e-4, clip_grad=1.0), workload.micro_batch_size
    keep = np.arange(workload.seq_length) < ((np.arange(size) + 0.5) / size * workload.seq_length)[:, None]
    (tokens, labels), weights = workload.batches(0)[0], megac.tensor(keep).float()

    def seconds(mask: Any) -> float:
        def forward_step(_: None, model: megac.nn.Module) -> tuple[megac.Tensor, Any]:
            return model(tokens, None, mask, labels) * weights, loss_func

        start = time.perf_counter()
        losses = run_micro_batches(
            forward_step, [model], [None], count=1, size=size, seed=0, step=0, optimizer=optimizer
        )
        optimizer.step(losses.grad_scale())
        return time.perf_counter() - start

    return median([seconds(None) / seconds(keep) for _ in range(rounds + 1)][1:])


def sampling_rate(samples: int = 20000) -> float:
    """Tokens a second with GLM-130B's settings, from the file to micro-batches of one sample."""
    args = parse_args(GLM_130B_DATA.split())
    with tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).integers(20000, 150000, 20_000_000, np.int32).tofile(Path(folder, "text.bin"))
        train, _, _ = build_train_valid_test_datasets([f"{folder}/text"], "1", [samples, 0, 0], 2048, 2000, 4, args)
        start = time.perf_counter()
        tokens = sum(train.collate([train[index]])["slot_lengths"].sum() for index in range(samples))
        return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="pairs of steps, with and without padding")
    args = parser.parse_args()
    rows = [
        ["Half-padded `gpt-cpu` batch, dropped against computed", f"**{padding_gain(args.rounds):.2f}x**", "1.7x"],
        ["GLM's sampling on one core, tokens a second", f"**{sampling_rate() / 1e6:.0f} million**", "5 million"],
    ]
    print(report.table(["Measure", "Result", "Target"], rows))


if __name__ == "__main__":
    main()
