"""Each expert's load, for the log lines, the metrics file and TensorBoard."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megac import mpu
from megac.model.experts import expert_layers
from megac.nn import Module


def load_metrics(chunks: Sequence[Module], has_capacity: bool) -> dict[str, Any]:
    """Describes the last step, which has already waited for the device. All ranks of a pipeline must call.

    "expert load" has each expert's tokens, by the layer's number. "max expert load" is the most that an expert got,
    over the mean of its layer. "dropped tokens" is the fraction of the tokens' choices that a capacity dropped.
    """
    local = {layer.number: layer.load.tolist() for layer in expert_layers(chunks)}
    stages = mpu.get_pipeline_model_parallel_group().all_gather_object(local)
    counts = dict(sorted(item for stage in stages for item in stage.items()))
    if not (choices := sum(map(sum, counts.values()))):
        return {}
    loads = {str(number): each[:-1] for number, each in counts.items()}
    most = max(max(load) * len(load) / max(sum(load), 1) for load in loads.values())
    dropped = {"dropped tokens": sum(each[-1] for each in counts.values()) / choices} if has_capacity else {}
    return {"max expert load": most, **dropped, "expert load": loads}


def format_loads(loads: dict[str, list[int]]) -> str:
    return "\n".join(
        f"    tokens per expert, layer {layer}: {' '.join(map(str, load))}" for layer, load in loads.items()
    )


def add_load_histograms(writer: Any, loads: dict[str, list[int]], iteration: int) -> None:
    """A layer's histogram has one bucket for each expert, as high as its load."""
    for layer, load in loads.items():
        experts = np.arange(len(load), dtype=np.float64)
        moments = {"num": sum(load), "sum": experts @ load, "sum_squares": experts**2 @ load}
        buckets = {"bucket_limits": (experts + 0.5).tolist(), "bucket_counts": load}
        name = f"moe/expert_load_layer_{layer}"
        writer.add_histogram_raw(name, min=-0.5, max=len(load) - 0.5, **moments, **buckets, global_step=iteration)
