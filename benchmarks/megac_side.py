"""megac's side of a comparison: the step that `pretrain` runs, on one workload. Prints one JSON line."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from workload import (
    CLIP,
    LEARNING_RATE,
    WEIGHT_DECAY,
    Workload,
    peak_resident_bytes,
    side_parser,
    time_steps,
    workload_of,
)

import megac
from megac.training.micro_batches import run_micro_batches


def mask_of(workload: Workload) -> megac.AttentionMask | None:
    if not workload.prefix:
        return None
    hi = np.maximum(np.arange(1, workload.seq_length + 1), workload.prefix_lengths()[:, None])
    return megac.AttentionMask(*hi.shape, hi=megac.tensor(hi))


def loss_func(losses: megac.Tensor) -> tuple[megac.Tensor, dict[str, megac.Tensor]]:
    loss = losses.mean()
    return loss, {"loss": loss}


def model_of(workload: Workload) -> megac.nn.Module:
    megac.set_device(workload.device)
    return getattr(megac.model, workload.model)(config=megac.model.ModelConfig(**workload.config))


def step_of(workload: Workload, model: megac.nn.Module) -> Callable[[int], tuple[float, float]]:
    optimizer = megac.optim.AdamW(model, LEARNING_RATE, weight_decay=WEIGHT_DECAY, clip_grad=CLIP)
    mask, sizes = mask_of(workload), {"count": workload.micro_batches, "size": workload.micro_batch_size}

    def forward_step(batches: Iterator[Any], model: megac.nn.Module) -> tuple[megac.Tensor, Any]:
        tokens, labels = next(batches)
        return model(tokens, None, mask, labels), loss_func

    def step(number: int) -> tuple[float, float]:
        batches = iter(workload.batches(number))
        losses = run_micro_batches(forward_step, [model], [batches], **sizes, seed=0, step=number, optimizer=optimizer)
        norm = optimizer.step(losses.grad_scale())
        return losses.report()["loss"], norm

    return step


def main() -> None:
    parser = side_parser(__doc__)
    parser.add_argument("--save-weights", metavar="NPZ", help="write the initial weights for the peer, and stop")
    args = parser.parse_args()
    workload, imported = workload_of(args), peak_resident_bytes()
    model = model_of(workload)
    result = {"device": megac.describe_device()}
    if args.save_weights:
        np.savez(args.save_weights, **{name: value.astype(np.float32) for name, value in model.state_dict().items()})
    else:
        result |= time_steps(workload, step_of(workload, model), args.steps)
        on_gpu = workload.device == "cuda"
        result["peak_bytes"] = megac.memory_stats()["max_allocated"] if on_gpu else peak_resident_bytes() - imported
    print(json.dumps(result))


if __name__ == "__main__":
    main()
