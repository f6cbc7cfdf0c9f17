"""PyTorch's side of a comparison, on one workload. Prints one JSON line.

torch.compile on each block and on the loss head, cuDNN attention and no other (FlexAttention for GLM's mask), gradient
clipping and fused AdamW. In bf16 there are two variants. `autocast` casts fp32 weights in every micro-batch. `masters`
keeps the weights and their gradients in bf16, and updates fp32 copies.
"""

import fcntl
import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np
import report
import torch
import torch._inductor.config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch_mamba import HAS_MAMBA_SSM
from workload import (
    CLIP,
    REHEARSAL,
    VARIANTS,
    WEIGHT_DECAY,
    Workload,
    peak_resident_bytes,
    side_parser,
    time_steps,
    workload_of,
)

# Each peer's module here, and the package whose version is reported.
PEERS = {"PyTorch": ("torch_model", "torch"), "transformers": ("transformers_model", "transformers")}
KEPT_IN_FP32 = ("dt_bias", "A_log", ".D")


def on_gpu() -> bool:
    return torch.get_default_device().type == "cuda"


def block_mask_of(workload: Workload) -> BlockMask:
    prefix, length = torch.tensor(workload.prefix_lengths()), workload.seq_length
    return create_block_mask(
        lambda b, h, q, k: (k <= q) | (k < prefix[b]), len(prefix), None, length, length, prefix.device
    )


def mask_of(workload: Workload) -> Any:
    """FlexAttention has no backward pass on the CPU, so there the mask is dense."""
    if not workload.prefix:
        return None
    if on_gpu():
        return block_mask_of(workload)
    column = torch.arange(workload.seq_length)
    return (column <= column[:, None]) | (column < torch.tensor(workload.prefix_lengths())[:, None, None, None])


def precision_of(model: torch.nn.Module, variant: str) -> AbstractContextManager[Any]:
    casts = variant == "autocast" and model.dtype == torch.bfloat16
    return torch.autocast(torch.get_default_device().type, torch.bfloat16, enabled=casts)


def masters_of(model: torch.nn.Module, variant: str) -> dict[torch.Tensor, torch.Tensor]:
    """Casts the model's weights if the variant does, and gives the fp32 tensor that the optimizer updates for each."""
    masters = {}
    for name, weight in model.named_parameters():
        masters[weight] = weight
        if variant == "masters" and not name.endswith(KEPT_IN_FP32):
            masters[weight], weight.data = weight.detach(), weight.data.to(model.dtype, copy=True)
    return masters


def step_of(workload: Workload, model: torch.nn.Module, variant: str) -> Callable[[int], tuple[float, float]]:
    masters, mask = masters_of(model, variant), mask_of(workload)
    copies = [weight for weight, master in masters.items() if master is not weight]
    groups = [
        {"params": [p for p in masters.values() if (p.ndim > 1) == decays], "weight_decay": WEIGHT_DECAY * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, workload.learning_rate, fused=True)

    def step(number: int) -> tuple[float, float]:
        total = 0
        for tokens, labels in torch.tensor(workload.batches(number)):
            with precision_of(model, variant):
                loss = model(tokens, labels, mask) / workload.micro_batches
            loss.backward()
            total = total + loss.detach()
        for weight in copies:
            masters[weight].grad, weight.grad = weight.grad.float(), None
        norm = torch.nn.utils.clip_grad_norm_(masters.values(), CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if copies:
            with torch.no_grad():
                torch._foreach_copy_(copies, [masters[weight] for weight in copies])
        return float(total), float(norm)

    return step


def fill_compile_cache(workload: Workload, model: torch.nn.Module, variant: str, lock: str) -> None:
    """Many processes may do this side by side. The logits take tens of GB, so only one at a time runs its head."""
    torch._inductor.config.autotune_local_cache = False  # timings from a shared card must not choose the kernels
    masters_of(model, variant)
    tokens, labels = torch.tensor(workload.batches(0))[0]
    with precision_of(model, variant):
        hidden = model.hidden(tokens, mask_of(workload))
    hidden.backward(torch.ones_like(hidden))
    torch.cuda.empty_cache()
    with open(lock, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with precision_of(model, variant):
            loss = model.loss(hidden.detach().requires_grad_(), labels)
        loss.backward()
        torch.cuda.empty_cache()


def megac_weights(workload: Workload) -> dict[str, Any]:
    """Initial weights depend only on the seed and their names, so the CPU makes those that megac has on the GPU."""
    from megac_side import build_model, weights_of

    return weights_of(build_model(workload, "cpu"))


def main() -> None:
    parser = side_parser(__doc__)
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--variant", choices=VARIANTS, default="autocast")
    parser.add_argument("--weights", metavar="NPZ", help="megac's initial weights; a GPU workload makes them itself")
    parser.add_argument("--compile-only", metavar="LOCK", help="fill the compiler's cache, sharing this lock file")
    args = parser.parse_args()
    workload = workload_of(args).shallow() if args.compile_only else workload_of(args)
    if workload.device == "cuda" and not REHEARSAL:
        if not torch.cuda.is_available():
            report.unmeasured("PyTorch finds no GPU")
        torch.set_default_device("cuda")
    torch.optim.AdamW([torch.zeros(1)])  # its first use imports much of torch
    module, package = PEERS[workload.peer]
    make_model = import_module(module).Model
    imported, model = peak_resident_bytes(), make_model(workload.config)
    began = time.time()
    if args.weights or (workload.device == "cuda" and not args.compile_only):
        model.load_megac_weights(np.load(args.weights) if args.weights else megac_weights(workload))
    loading_s = time.time() - began
    if not args.eager:
        model.compile_parts()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if on_gpu() else nullcontext():
        if args.compile_only:
            fill_compile_cache(workload, model, args.variant, args.compile_only)
            return
        result = time_steps(workload, step_of(workload, model, args.variant), args.steps, args.lockstep)
    result["version"] = version(package)
    if workload.model == "MambaModel" and workload.peer == "PyTorch":
        result["version"] += " with mamba_ssm" if HAS_MAMBA_SSM else " with a chunked scan"
    result["first_step_ended"] -= loading_s  # which only the comparison needs
    result["peak_bytes"] = torch.cuda.max_memory_allocated() if on_gpu() else peak_resident_bytes() - imported
    print(json.dumps(result))


if __name__ == "__main__":
    main()
