"""megac's side of a comparison: the step that `pretrain` runs, on one workload. Prints one JSON line."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import report
from workload import (
    CLIP,
    WEIGHT_DECAY,
    Workload,
    peak_resident_bytes,
    side_parser,
    time_steps,
    workload_of,
)

import megac
from megac.training import profiler
from megac.training.forward_backward import run_micro_batches


def mask_of(workload: Workload) -> megac.AttentionMask | None:
    if not workload.prefix:
        return None
    hi = np.maximum(np.arange(1, workload.seq_length + 1), workload.prefix_lengths()[:, None])
    return megac.AttentionMask(*hi.shape, hi=megac.tensor(hi))


def loss_func(losses: megac.Tensor) -> tuple[megac.Tensor, dict[str, megac.Tensor]]:
    loss = losses.mean()
    return loss, {"loss": loss}


def build_model(workload: Workload, device: str | None = None) -> megac.nn.Module:
    megac.set_device(device or workload.device)
    megac.manual_seed(1234)
    return getattr(megac.model, workload.model)(config=megac.model.ModelConfig(**workload.config))


def weights_of(model: megac.nn.Module) -> dict[str, Any]:
    return {name: value.astype(np.float32) for name, value in model.state_dict().items()}


def step_of(workload: Workload, model: megac.nn.Module) -> Callable[[int], tuple[float, float]]:
    optimizer = megac.optim.AdamW(model, workload.learning_rate, weight_decay=WEIGHT_DECAY, clip_grad=CLIP)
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


def profile_table(step: Callable[[int], object], numbers: range, limits: profiler.Ceilings) -> str:
    steps = []
    for number in numbers:
        with profiler.record_spans() as found:
            step(number)
        steps.append(profiler.ProfiledStep(number, 0, found))
    return report.table(profiler.HEADER, profiler.rows(steps, limits))


def main() -> None:
    parser = side_parser(__doc__)
    parser.add_argument("--save-weights", metavar="NPZ", help="write the initial weights for the peer, and stop")
    parser.add_argument("--profile", action="store_true", help="then print one more step's time by op")
    args = parser.parse_args()
    workload, imported = workload_of(args), peak_resident_bytes()
    if on_gpu := workload.device == "cuda":
        report.need_gpu()
    if (recipe := workload.config.get("fp8_recipe")) and (reason := megac._C.why_no_fp8("cuda", recipe == "blockwise")):
        report.unmeasured(reason)
    model = build_model(workload)
    result = {"device": megac.describe_device()}
    if args.save_weights:
        np.savez(args.save_weights, **weights_of(model))
        print(json.dumps(result))
        return
    step = step_of(workload, model)
    result |= time_steps(workload, step, args.steps, args.lockstep)
    result["peak_bytes"] = megac.memory_stats()["max_allocated"] if on_gpu else peak_resident_bytes() - imported
    print(json.dumps(result), flush=True)
    if args.profile:
        print(profile_table(step, range(1), profiler.measure(model.config.params_dtype)))


if __name__ == "__main__":
    main()
