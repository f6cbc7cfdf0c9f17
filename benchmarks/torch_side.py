"""PyTorch's side of a comparison, on one workload. Prints one JSON line.

bf16 autocast over fp32 weights, torch.compile on each block and on the loss head, cuDNN attention (FlexAttention for
GLM's mask), mamba_ssm's fused kernels, gradient clipping and fused AdamW.
"""

import json
import time
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask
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

# Each peer's module here, and the package whose version is reported.
PEERS = {"PyTorch": ("torch_model", "torch"), "transformers": ("transformers_model", "transformers")}


def mask_of(workload: Workload) -> Any:
    """FlexAttention has no backward pass on the CPU, so there the mask is dense."""
    if not workload.prefix:
        return None
    prefix, length = torch.tensor(workload.prefix_lengths()), workload.seq_length
    if workload.device == "cuda":
        return create_block_mask(lambda b, h, q, k: (k <= q) | (k < prefix[b]), len(prefix), None, length, length)
    column = torch.arange(length)
    return (column <= column[:, None]) | (column < prefix[:, None, None, None])


def train(workload: Workload, model: torch.nn.Module, steps: int) -> dict[str, Any]:
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": WEIGHT_DECAY * decays}
        for decays in (True, False)
    ]
    optimizer, mask = torch.optim.AdamW(groups, LEARNING_RATE, fused=True), mask_of(workload)

    def step(number: int) -> tuple[float, float]:
        total = 0
        for tokens, labels in torch.tensor(workload.batches(number)):
            with torch.autocast(workload.device, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
                loss = model(tokens, labels, mask) / workload.micro_batches
            loss.backward()
            total = total + loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return float(total), float(norm)

    return time_steps(workload, step, steps)


def main() -> None:
    parser = side_parser(__doc__)
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--weights", metavar="NPZ", help="megac's initial weights")
    args = parser.parse_args()
    workload = workload_of(args)
    on_gpu = workload.device == "cuda"
    if on_gpu:
        torch.set_default_device("cuda")
    torch.optim.AdamW([torch.zeros(1)])  # its first use imports much of torch
    module, package = PEERS[workload.peer]
    make_model = import_module(module).Model
    imported, model = peak_resident_bytes(), make_model(workload.config)
    began = time.time()
    if args.weights:
        model.load_megac_weights(np.load(args.weights))
    loading_s = time.time() - began
    if not args.eager:
        model.compile_parts()
    result = train(workload, model, args.steps) | {"version": version(package)}
    result["first_step_ended"] -= loading_s  # which only the comparison needs
    result["peak_bytes"] = torch.cuda.max_memory_allocated() if on_gpu else peak_resident_bytes() - imported
    print(json.dumps(result))


if __name__ == "__main__":
    main()
