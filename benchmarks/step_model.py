"""A model, not a measurement, of each GPU workload's step on an H100, for megac and for both variants of its peer.

megac's kernels are counted in the simulator, so the model follows the code. The peer has the same GEMMs and attention,
and the other work that peer_counts.py estimates. step_rates.py turns both into time.
"""

import math
from collections import Counter
from typing import NamedTuple

import report
import step_rates as rates
from peer_counts import peer_counts
from step_counts import Counted, count, use_idle_simulator
from workload import GPU_WORKLOADS, SELECTIVE, VARIANTS, WORKLOADS, workload_named

PARTS = "GEMMs", "Attention", "Scan", "Memory-bound kernels", "Between kernels"


class Estimate(NamedTuple):
    parts: Counter[str]  # seconds
    peak_bytes: float

    @property
    def seconds(self) -> float:
        return self.parts.total()


def attention_seconds(step: Counted, speeds: rates.Rates, side_kernels: dict[str, int]) -> float:
    calls = [call for call in step.calls if call.name.startswith("attention")]
    side_bytes = math.prod(calls[0].shape) * sum(
        rates.ATTENTION_SIDE_BYTES[name] * n for name, n in side_kernels.items()
    )
    has_dropout = step.workload.config["attention_dropout"] > 0
    return sum(speeds.attention_seconds(call, has_dropout) for call in calls) + side_bytes / speeds.bytes


def megac_estimate(step: Counted) -> Estimate:
    side_kernels = {name: launches for name, launches in step.counts.items() if name.startswith("attention")}
    parts = Counter({"Attention": attention_seconds(step, rates.MEGAC, side_kernels)})
    for call in step.calls:
        if call.name in rates.SCAN_BYTES:
            parts["Scan"] += call.bytes / rates.SCAN_BYTES[call.name]
        elif call.name == "FP8 GEMM":
            rate = rates.FP8_GEMM_FLOPS[step.workload.config["fp8_recipe"]]
            parts["GEMMs"] += rates.gemm_seconds(call.flops, call.bytes, rate)
        elif call.name.startswith("grouped GEMM"):
            parts["GEMMs"] += rates.gemm_seconds(call.flops, call.bytes, rates.GROUPED_GEMM_FLOPS)
        elif call.name.startswith("FP8 activation"):
            parts["Memory-bound kernels"] += call.bytes / rates.FP8_ACTIVATION_BYTES
        elif not call.flops:
            parts["Memory-bound kernels"] += call.bytes / rates.MEGAC.bytes
        elif not call.name.startswith("attention"):
            parts["GEMMs"] += rates.gemm_seconds(call.flops, call.bytes)
    launches = step.own_launches + step.counts["cublasLtMatmul"]
    parts["Between kernels"] = rates.STEP_SECONDS + launches * rates.LAUNCH_SECONDS
    return Estimate(parts, step.peak_bytes)


def peer_estimate(step: Counted, variant: str) -> Estimate:
    workload, config = step.workload, step.workload.config
    speeds, counts = (
        rates.FLEX_ATTENTION if workload.prefix else rates.CUDNN,
        peer_counts(workload, step.parameters, variant),
    )
    # cuDNN also sums dQ in fp32 and then casts it, and sums dK and dV over each group of heads.
    side_kernels = ["attention backward preprocess"] + ["attention's dq"] * (not workload.prefix)
    side_kernels += ["attention's dk and dv"] * ("num_query_groups" in config)
    passes = sum(call.name == "attention backward" for call in step.calls)
    parts = Counter({"Attention": attention_seconds(step, speeds, dict.fromkeys(side_kernels, passes))})
    gemms = [call for call in step.calls if call.flops and not call.name.startswith(("attention", "scan"))]
    for call in gemms:
        m, n, k = call.shape
        matrix = m * n if call.name.endswith("a^T b") else n * k
        other_experts = (config["num_experts"] - 1) * matrix if call.name.startswith("grouped") else 0
        parts["GEMMs"] += rates.gemm_seconds(call.flops, 2 * ((m + n) * k + m * n + other_experts))
    parts["Scan"], parts["Memory-bound kernels"] = counts.scan_bytes / speeds.bytes, counts.bytes / speeds.bytes
    parts["Between kernels"] = rates.STEP_SECONDS + (counts.launches + len(gemms)) * rates.LAUNCH_SECONDS
    return Estimate(parts, counts.peak_bytes)


def figures_of(name: str) -> dict[str, str]:
    step, target = count(workload_named(name)), WORKLOADS[name]["target"]
    ours, selective = megac_estimate(step), megac_estimate(count(workload_named(name, SELECTIVE)))
    peers = {label: peer_estimate(step, variant) for variant, label in VARIANTS.items()}
    theirs = min(peers.values(), key=lambda estimate: estimate.seconds)
    found = {f"{part}, ms": f"{1e3 * ours.parts[part]:.0f} / {1e3 * theirs.parts[part]:.0f}" for part in PARTS}
    found["Step, ms"] = f"{1e3 * ours.seconds:,.0f} / {1e3 * theirs.seconds:,.0f}"
    found |= {f"The peer's step with {label}, ms": f"{1e3 * peer.seconds:,.0f}" for label, peer in peers.items()}
    found["Modelled speed of attention"] = f"{theirs.parts['Attention'] / ours.parts['Attention']:.2f}x"
    found["Peak, GiB"] = f"{ours.peak_bytes / 2**30:.1f} / {theirs.peak_bytes / 2**30:.1f}"
    for label, own in {"Modelled speed and memory": ours, "The same with selective recompute": selective}.items():
        found[label] = f"**{theirs.seconds / own.seconds:.2f}x**, {own.peak_bytes / theirs.peak_bytes:.2f}x"
    return found | {"Targets": f"{target['speed']:.2f}x, {target['memory']:.2f}x"}


def main() -> None:
    use_idle_simulator()
    print(report.columns("Model: megac / the faster peer", {f"`{name}`": figures_of(name) for name in GPU_WORKLOADS}))


if __name__ == "__main__":
    main()
