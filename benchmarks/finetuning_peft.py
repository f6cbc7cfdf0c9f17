"""transformers' side of the fine-tuning benchmark, with PEFT for LoRA. Prints one JSON line.

It computes logits only for the tokens that have a label, and uses SDPA and fused AdamW. bf16 is autocast, with trained
weights in fp32 and frozen ones in bf16. A step's conversations are
- `packed` into one row, whose positions give transformers a block-diagonal mask;
- `varlen`: packed too, but with one SDPA call for each, as the CPU has no variable-length FlashAttention;
- run `one-by-one`, with neither padding nor a mask; or
- `padded` to the longest.
"""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import numpy as np
import peft
import torch
from finetuning_job import (
    ALPHA,
    BATCHINGS,
    CLIP,
    IGNORED,
    LEARNING_RATES,
    RANK,
    Sample,
    initial_a,
    side_parser,
    time_and_print,
)
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, LlamaForCausalLM
from workload import peak_resident_bytes


@torch.compiler.disable
def varlen_attention(_module: Any, *inputs: torch.Tensor, position_ids: torch.Tensor, **_: Any) -> tuple[Any, None]:
    starts = (position_ids[0] == 0).nonzero()[1:, 0].tolist()
    conversations = zip(*(each.tensor_split(starts, 2) for each in inputs[:3]), strict=True)
    outputs = [scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True) for qkv in conversations]
    return torch.cat([output.transpose(1, 2) for output in outputs], 1), None


def micro_batches(sample: Sample, batching: str, is_static: bool) -> Iterator[list[torch.Tensor]]:
    """Yields tokens, labels and positions. A compiled model keeps the padding of a packed row, for a constant shape."""
    used = len(sample["tokens"]) if is_static and batching == "packed" else int(sample["attention_mask"].sum())
    columns = [torch.tensor(sample[key][:used]) for key in ("tokens", "labels", "position_ids")]
    starts = np.flatnonzero(sample["position_ids"][:used] == 0)[1:].tolist()
    tokens, labels, positions = (column.tensor_split(starts) for column in columns)
    if batching in ("packed", "varlen"):
        yield [column[None] for column in columns]
    elif batching == "one-by-one":
        yield from ([part[None] for part in each] for each in zip(tokens, labels, positions, strict=True))
    else:
        yield [pad_sequence(tokens, True), pad_sequence(labels, True, IGNORED), max(positions, key=len)[None]]


def add_adapters(model: torch.nn.Module) -> None:
    peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            _, _, layer, _, target, *_ = name.split(".")
            parameter.data = torch.tensor(initial_a(int(layer), target, parameter.size(1)))


def main() -> None:
    parser = side_parser(__doc__)
    parser.add_argument("--batching", choices=BATCHINGS, default="varlen")
    parser.add_argument("--compiled", action="store_true", help="torch.compile each layer")
    args = parser.parse_args()
    torch.optim.AdamW([torch.zeros(1)])  # its first use imports much of torch
    imported = peak_resident_bytes()
    weights = args.dtype if args.mode == "lora" else "float32"
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bfloat16")
    AttentionInterface.register("varlen", varlen_attention)
    attention = "varlen" if args.batching == "varlen" else "sdpa"
    model = LlamaForCausalLM.from_pretrained(args.model, dtype=weights, attn_implementation=attention).train()
    if args.mode == "lora":
        add_adapters(model)
    for layer in model.model.layers if args.compiled else ():
        layer.compile(dynamic=args.batching != "packed")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATES[args.mode], weight_decay=0.0, fused=True)

    def step(sample: Sample) -> float:
        total, count = 0.0, int((sample["labels"] != IGNORED).sum())
        for tokens, labels, positions in micro_batches(sample, args.batching, args.compiled):
            with autocast:
                hidden, kept = model.model(tokens, position_ids=positions, use_cache=False)[0], labels != IGNORED
                loss = cross_entropy(model.lm_head(hidden[kept]), labels[kept], reduction="sum") / count
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total

    time_and_print(
        args, step, imported, ", ".join(f"{name} {version(name)}" for name in ("transformers", "peft", "torch"))
    )


if __name__ == "__main__":
    main()
