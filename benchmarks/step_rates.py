"""The rates that step_model.py assumes for an H100. All are estimates: none was measured with megac.

`make gpu-check` prints each op's measured rate, to replace them with.
"""

from dataclasses import dataclass

from megac.training.profiler import Span

LAUNCH_SECONDS, STEP_SECONDS = 2.5e-6, 1e-3  # between two kernels; and around the host's one wait in a step
# A GEMM takes its FLOPs at the first rate plus its bytes at the second, since most of its traffic is overlapped.
GEMM_FLOPS, GEMM_BYTES = 730e12, 8e12
# The best FP8 and bf16 GEMMs that stas00/ml-engineering found on an H100 ran at 1,403 and 794 TFLOP/s. Transformer
# Engine's speedups over bf16 are 1.92x for the GEMMs alone, and with casts 1.69x (delayed) and 1.41x (blockwise). If
# the casts cost the same, blockwise GEMMs have 0.82 of the others' rate.
FP8_GEMM_FLOPS = dict.fromkeys(("delayed", "tensorwise"), GEMM_FLOPS * 1403 / 794)
FP8_GEMM_FLOPS["blockwise"] = 0.82 * FP8_GEMM_FLOPS["delayed"]
# At GEMM_FLOPS the formula is 5% below what Transformer Engine reports for CUTLASS's grouped GEMM, so the peer gets
# that rate. megac's gathers rows, and has tiles of 128 by 128 and no clusters. This rate puts it 6% to 11% below what
# SonicMoE reports for its forward GEMMs.
GROUPED_GEMM_FLOPS = 600e12
FP8_ACTIVATION_BYTES = 2.5e12  # only two blocks fit on an SM, so its arithmetic is not all hidden
# The main kernel's FLOP/s on endless sequences, by head size: forward, backward. They are FlashAttention-3's class.
ATTENTION_FLOPS = {64: (460e12, 488e12), 128: (660e12, 602e12)}
ATTENTION_START_KEYS = 325  # starting and storing a tile of queries costs as much as this many more keys
# The small kernels around attention's main ones, by the simulator's names: bytes for each element of Q.
ATTENTION_SIDE_BYTES = {"attention backward preprocess": 4, "attention's dq": 6, "attention's dk and dv": 5}
ATTENTION_SIDE_BYTES["attention dropout keys"] = 0
SCAN_BYTES = {"scan": 1.7e12, "scan backward": 0.9e12}  # megac's; a block walks its chunks one after another


@dataclass(frozen=True)
class Rates:
    bytes: float  # a second, in a memory-bound kernel
    attention: tuple[float, float]  # its time over that at ATTENTION_FLOPS: forward, backward
    attention_dropout: tuple[float, float]  # and what dropout multiplies those by

    def attention_seconds(self, call: Span, has_dropout: bool) -> float:
        (tokens, heads, size), backward = call.shape, call.name.endswith("backward")
        keys = call.flops / ((10 if backward else 4) * tokens * heads * size)
        seconds = call.flops / ATTENTION_FLOPS[size][backward] * (1 + ATTENTION_START_KEYS / keys)
        return seconds * self.attention[backward] * (self.attention_dropout[backward] if has_dropout else 1)


# Backward, blocks add to dQ in order, and the last one writes it. Dropout adds 44% to the forward loop's instructions
# and 54% to the backward loop's, of which half is taken to overlap with the tensor cores' work.
MEGAC = Rates(2.75e12, attention=(1, 1.07), attention_dropout=(1.22, 1.27))
CUDNN = Rates(2.6e12, attention=(0.97, 0.97), attention_dropout=(1.3, 1.3))
FLEX_ATTENTION = Rates(2.6e12, attention=(1.6, 1.6), attention_dropout=(1, 1))


def gemm_seconds(flops: float, traffic: float, rate: float = GEMM_FLOPS) -> float:
    return flops / rate + traffic / GEMM_BYTES
