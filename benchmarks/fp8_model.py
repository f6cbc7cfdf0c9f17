"""A model, not a measurement, of a step in FP8 on an H100, beside the same step in bf16. See step_model.py."""

import report
import step_rates as rates
from step_counts import count, use_idle_simulator
from step_model import PARTS, megac_estimate, peer_estimate
from workload import FP8_BASELINE, FP8_WORKLOADS, VARIANTS, WORKLOADS, workload_named


def main() -> None:
    use_idle_simulator()
    baseline = count(workload_named(FP8_BASELINE))
    bf16, peer = megac_estimate(baseline), min(peer_estimate(baseline, variant).seconds for variant in VARIANTS)
    columns = {}
    for name in FP8_WORKLOADS:
        step, target = count(workload_named(name)), WORKLOADS[name]["target"]
        recipe, ours = step.workload.config["fp8_recipe"], megac_estimate(step)
        found = {
            f"{part}, ms": f"{1e3 * ours.parts[part]:.0f} / {1e3 * bf16.parts[part]:.0f}"
            for part in PARTS
            if ours.parts[part]
        }
        found["Step, ms"] = f"{1e3 * ours.seconds:.0f} / {1e3 * bf16.seconds:.0f}"
        found["Peak, GiB"] = f"{ours.peak_bytes / 2**30:.1f} / {bf16.peak_bytes / 2**30:.1f}"
        flops, rate = sum(call.flops for call in step.calls if call.name == "FP8 GEMM"), rates.FP8_GEMM_FLOPS[recipe]
        found["Assumed FP8 TFLOP/s"] = f"{rate / 1e12:,.0f}"
        for side, seconds, key in ("megac", bf16.seconds, "over_bf16"), ("PyTorch", peer, "speed"):
            found[f"Modelled speed over {side} in bf16 (target {target[key]}x)"] = f"**{seconds / ours.seconds:.2f}x**"
            allowed = seconds / target[key] - (ours.seconds - flops / rate)
            found[f"FP8 TFLOP/s that {target[key]}x needs"] = f"{flops / allowed / 1e12:,.0f}"
        columns[recipe] = found
    print(report.columns(f"Model of `{FP8_BASELINE}`: FP8 / bf16", columns))


if __name__ == "__main__":
    main()
