"""An estimate, not a measurement, of a decode step of generation.py's model on an H100.

The kernels and their bytes are counted in the simulator. The times below are assumptions.
"""

import report
import step_rates as rates
from generation import GPT2, NEW_TOKENS, PROMPT_TOKENS, TARGETS
from step_counts import own_launches, take_counts, use_idle_simulator

import megac
from megac.generation.kv_cache import KVCache
from megac.generation.model_runner import Decode, ModelRunner, SamplingParams
from megac.training.profiler import record_spans

KERNEL_SECONDS = 4e-6  # a small kernel's latency in a graph, with the gap before it
HOST_SECONDS, HOST_SECONDS_PER_SEQUENCE = 1e-4, 1e-5  # megac's Python between two replays, while the GPU idles
PEER_SECONDS = 3e-3  # transformers' step, which is bound by its Python


def figures_of(model: megac.model.GPTModel, size: int) -> dict[str, str]:
    length = PROMPT_TOKENS + NEW_TOKENS["cuda"] // 2
    cache = KVCache(model, size, size * length)
    slots, runner = cache.reserve(size, length), ModelRunner(model, cache, cuda_graphs=False)
    for _ in range(2):  # the first step also initializes the weights
        for slot in slots:
            slot.length = length - 1
        take_counts()
        with record_spans() as spans:
            runner.decode([[Decode(slot, 0, length - 1, SamplingParams(), 0) for slot in slots]])
    kernels, traffic = own_launches(take_counts()), sum(span.bytes for span in spans[1:])
    seconds = kernels * KERNEL_SECONDS + traffic / rates.MEGAC.bytes + HOST_SECONDS + size * HOST_SECONDS_PER_SEQUENCE
    return {
        "Kernels in the graph": f"{kernels}",
        "Least traffic, MB": f"{traffic / 1e6:,.0f}",
        "Estimated step, ms": f"{1e3 * seconds:.2f}",
        "Estimated speed over transformers": f"**{PEER_SECONDS / seconds:.1f}x**",
        "Target": f"{TARGETS['cuda'][size]}x",
    }


def main() -> None:
    use_idle_simulator()
    megac.set_device("cuda")
    config = megac.model.ModelConfig(**GPT2, max_position_embeddings=1024, params_dtype=megac.bfloat16)
    model = megac.model.GPTModel(config)
    print(report.columns("Estimate", {f"Batch {size}": figures_of(model, size) for size in TARGETS["cuda"]}))


if __name__ == "__main__":
    main()
