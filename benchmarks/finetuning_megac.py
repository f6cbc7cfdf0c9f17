"""megac's side of the fine-tuning benchmark: the step that `pretrain --sft` runs. Prints one JSON line."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from finetuning_job import (
    ALPHA,
    CLIP,
    LEARNING_RATES,
    RANK,
    Sample,
    initial_a,
    read_samples,
    side_parser,
    time_and_print,
)
from megac_side import profile_table
from workload import peak_resident_bytes

import megac
from megac.model import add_lora
from megac.model.lora import adapted_linears
from megac.model.lora_targets import PARTS
from megac.training import profiler
from megac.training.forward_backward import run_micro_batches
from megac.utils import get_batch_on_this_tp_rank


def forward_step(batches: Iterator[Any], model: megac.nn.Module) -> tuple[megac.Tensor, Any]:
    tokens, labels, loss_mask, attention_mask, position_ids = get_batch_on_this_tp_rank(batches).values()

    def loss_func(losses: megac.Tensor) -> tuple[megac.Tensor, dict[str, megac.Tensor]]:
        loss = (losses * loss_mask).sum() / loss_mask.sum()
        return loss, {"loss": loss}

    return model(tokens, position_ids, attention_mask, labels), loss_func


def main() -> None:
    parser = side_parser(__doc__)
    parser.add_argument("--profile", action="store_true", help="then print one more step's time by op")
    args, imported = parser.parse_args(), peak_resident_bytes()
    megac.set_device("cpu")
    model = megac.load(args.model, dtype=(dtype := getattr(megac, args.dtype))).train()
    if args.mode == "lora":
        for path, linear in adapted_linears(add_lora(model, RANK, ALPHA)).items():
            _, _, layer, _, name = path.split(".")
            inputs = linear.weight.size(1)
            linear.lora_A.assign(np.concatenate([initial_a(int(layer), part, inputs) for part in PARTS[name]]))
    optimizer = megac.optim.AdamW(model, LEARNING_RATES[args.mode], weight_decay=0.0, clip_grad=CLIP)

    def step(sample: Sample) -> float:
        batches = iter([{key: value[None] for key, value in sample.items()}])
        options = {"count": 1, "size": 1, "seed": 0, "step": optimizer.steps, "optimizer": optimizer}
        losses = run_micro_batches(forward_step, [model], [batches], **options)
        optimizer.step(losses.grad_scale())
        return losses.report()["loss"]

    time_and_print(args, step, imported, f"megac on {megac.describe_device()}")
    if args.profile:
        first = read_samples(args.samples)[0]
        print(profile_table(lambda _: step(first), range(1), profiler.measure(dtype)))


if __name__ == "__main__":
    main()
