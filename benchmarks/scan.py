"""Mamba-2's convolution and scan, forward plus backward, beside a peer's.

On the CPU that is transformers. On a GPU it is mamba_ssm, or without it the compiled chunked scan of torch_mamba.py.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import report
from sides import PEER_PYTHON, SideFailed, run_side, tuned_environment
from workload import REHEARSAL

STATE, TAPS, TARGET = 128, 4, 1.3


class Shape(NamedTuple):
    samples: int
    length: int
    heads: int
    size: int
    groups: int


class Setting(NamedTuple):
    dtype: str
    tolerance: float
    calls: int  # in one timing
    chunks: tuple[int, ...]  # the peer gets the fastest
    shapes: tuple[Shape, ...]


SETTINGS = {
    "cpu": Setting("float32", 1e-3, 1, (64,), (Shape(1, 4096, 8, 64, 2), Shape(1, 1024, 32, 64, 8))),
    # hybrid-450m, the 8B hybrid, Mamba-2 2.7B and Nemotron Nano 9B
    "cuda": Setting(
        "bfloat16",
        3e-2,
        10,
        (128, 256),
        tuple(Shape(4, 4096, *mixer) for mixer in [(32, 64, 8), (128, 64, 8), (80, 64, 1), (128, 80, 8)]),
    ),
}
if REHEARSAL:
    SETTINGS["cuda"] = SETTINGS["cuda"]._replace(calls=1, shapes=(Shape(1, 160, 2, 64, 1),))


def inputs_of(shape: Shape) -> tuple[dict[str, Any], Any, Any]:
    """The weights by megac's names, one sample of the first projection's output, and one of y's gradient."""
    rng, inner = np.random.default_rng(0), shape.heads * shape.size
    channels = inner + 2 * shape.groups * STATE
    weights = {
        "conv1d.weight": rng.uniform(-0.5, 0.5, (channels, 1, TAPS)),
        "conv1d.bias": rng.uniform(-0.5, 0.5, channels),
        "dt_bias": np.log(np.geomspace(0.001, 0.1, shape.heads)),
        "A_log": np.log(rng.uniform(1, 16, shape.heads)),
        "D": np.ones(shape.heads),
    }
    widths = inner + channels + shape.heads, inner
    return weights, *(rng.standard_normal((shape.length, width), np.float32) for width in widths)


def milliseconds(call: Callable[[], object], wait: Callable[[], None], calls: int) -> float:
    marks = []
    for _ in range(7):
        for _ in range(calls):
            call()
        wait()
        marks.append(time.perf_counter())
    return 1e3 * median(np.diff(marks)[1:]) / calls


def megac_side(device: str, shape: Shape) -> dict[str, Any]:
    import megac
    from megac.model.mamba import MambaMixer

    megac.set_device(device)
    setting, (weights, *rows) = SETTINGS[device], inputs_of(shape)
    sizes = {"mamba_num_heads": shape.heads, "mamba_head_dim": shape.size, "mamba_num_groups": shape.groups}
    unused = dict.fromkeys(["num_layers", "hidden_size", "num_attention_heads", "vocab_size"], 1)
    dtype, batch = getattr(megac, setting.dtype), megac.Batch(shape.samples, shape.length)
    mixer = MambaMixer(megac.model.ModelConfig(**sizes, **unused, position_embedding_type="none", params_dtype=dtype))
    parameters = dict(mixer.named_parameters())
    for name, value in weights.items():
        parameters[name].assign(value)
    projected, dy = (megac.Tensor(np.tile(sample, (shape.samples, 1)), dtype) for sample in rows)

    def call() -> None:
        mixer._scan(projected, batch).backward(dy)

    call()
    found = {"name": megac.describe_device(), "gradients": [parameters[n].grad.numpy().tolist() for n in weights]}
    return found | {"ms": milliseconds(call, megac.synchronize, setting.calls)}


def peer_side(device: str, shape: Shape) -> dict[str, Any]:
    import torch
    import torch_mamba

    peer = "torch"
    if device == "cuda" and torch_mamba.HAS_MAMBA_SSM:
        from causal_conv1d import causal_conv1d_fn
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined as scan

        peer = "mamba_ssm"
    elif device == "cpu":
        from transformers.models.mamba2.modeling_mamba2 import causal_conv1d_fn
        from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan as scan

        peer = "transformers"
    setting, (weights, *rows) = SETTINGS[device], inputs_of(shape)
    dtype, inner = getattr(torch, setting.dtype), shape.heads * shape.size
    device, chunks = "cpu" if REHEARSAL else device, setting.chunks[: 1 if peer == "torch" else None]
    projected, dy = (torch.tensor(sample).to(device, dtype).repeat(shape.samples, 1, 1) for sample in rows)
    v, raw = (part.requires_grad_() for part in projected[..., inner:].detach().tensor_split([-shape.heads], -1))
    filters, bias, dt_bias, a_log, skip = leaves = [
        torch.tensor(value).to(device, dtype if "conv" in name else torch.float32).requires_grad_()
        for name, value in weights.items()
    ]

    def own(chunk: int) -> torch.Tensor:
        xbc, steps = torch_mamba.convolve(v, filters, bias), torch.nn.functional.softplus(raw.float() + dt_bias)
        return torch_mamba.scan(xbc, steps, -a_log.exp(), skip, shape.groups, STATE)

    def packaged(chunk: int) -> torch.Tensor:
        xbc = causal_conv1d_fn(v.mT, filters[:, 0], bias, activation="silu").mT
        x, B, C = xbc.split([inner, shape.groups * STATE, shape.groups * STATE], -1)
        x, B, C = x.unflatten(-1, (-1, shape.size)), B.unflatten(-1, (-1, STATE)), C.unflatten(-1, (-1, STATE))
        return scan(x, raw, -a_log.exp(), B, C, chunk_size=chunk, D=skip, dt_bias=dt_bias, dt_softplus=True)

    forward = torch.compile(own) if peer == "torch" else packaged

    def call(chunk: int) -> tuple[torch.Tensor, ...]:
        y = forward(chunk)
        return torch.autograd.grad(y, [*leaves, v, raw], dy.view_as(y).to(y.dtype))

    wait = getattr(torch, device).synchronize
    return {
        "name": f"{peer} {version(peer)}",
        "gradients": [gradient.tolist() for gradient in call(chunks[0])[: len(leaves)]],
        "ms": min(milliseconds(lambda chunk=chunk: call(chunk), wait, setting.calls) for chunk in chunks),
    }


def run(python: str, side: str, device: str, shape: Shape, **environment: str) -> dict[str, Any]:
    return run_side(python, "scan.py", device, "--shape", *shape, "--side", side, **environment)


def run_peer(device: str, shape: Shape, ours: dict[str, Any]) -> dict[str, Any]:
    """On the CPU the peer is the faster of the stock and the tuned run."""
    environments = [{}, tuned] if device == "cpu" and (tuned := tuned_environment()) else [{}]
    theirs = min((run(PEER_PYTHON, "peer", device, shape, **each) for each in environments), key=lambda run: run["ms"])
    for found, expected in zip(ours["gradients"], theirs["gradients"], strict=True):
        gap = np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)
        if not gap <= SETTINGS[device].tolerance:
            raise SideFailed(f"{shape}: a gradient of megac and of {theirs['name']} differ by {gap:.2g}")
    return theirs


def main() -> None:
    sides = {"megac": megac_side, "peer": peer_side}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=SETTINGS)
    parser.add_argument("--shape", type=int, nargs=5, metavar=Shape._fields, help="this one, not the usual ones")
    parser.add_argument("--side", choices=sides, help="run only that side on --shape, and print JSON")
    parser.add_argument("--alone", action="store_true", help="without the peer")
    args = parser.parse_args()
    if args.side:
        print(json.dumps(sides[args.side](args.device, Shape(*args.shape))))
        return
    if args.device == "cuda":
        report.need_gpu()
    print(report.table(["Batch", "Heads x width", "Groups", "megac, ms", "Peer, ms", "Speed"], []))
    peer, failures = "unmeasured", []
    for shape in [Shape(*args.shape)] if args.shape else SETTINGS[args.device].shapes:
        ours, cells = run(sys.executable, "megac", args.device, shape), ["unmeasured", ""]
        try:
            if not args.alone:
                theirs = run_peer(args.device, shape, ours)
                goal = f" (target {TARGET}x)" * (peer := theirs["name"]).startswith("mamba_ssm")
                cells = [f"{theirs['ms']:.2f}", f"**{theirs['ms'] / ours['ms']:.2f}x**{goal}"]
        except SideFailed as error:
            failures.append(str(error))
        sizes = f"{shape.samples} x {shape.length}", f"{shape.heads} x {shape.size}", shape.groups
        print(report.row([*sizes, f"{ours['ms']:.2f}", *cells]))
    print(f"\nmegac on {ours['name']}, in {SETTINGS[args.device].dtype}; the peer is {peer}.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
