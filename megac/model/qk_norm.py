"""OLMo 2's QK norm: one RMSNorm over all of a token's query heads, and one over all of its key heads."""

from megac import mpu
from megac._C import Tensor
from megac.distributed.comm import TensorMapping
from megac.model.config import ModelConfig
from megac.nn import RMSNorm


class AcrossHeadsRMSNorm(RMSNorm):
    """It takes this tensor-parallel rank's heads, [tokens, heads * head_size], and each rank has the whole weight."""

    def __init__(self, config: ModelConfig, heads: int) -> None:
        size, self.group = config.head_size, mpu.get_tensor_model_parallel_group()
        super().__init__(heads * size, config.norm_epsilon, config.params_dtype, config.apply_layernorm_1p)
        self.first_channel = self.group.rank * heads // self.group.size * size

    def forward(self, x: Tensor, /) -> Tensor:
        if self.group.size == 1:
            return super().forward(x)
        # The mean of the ranks' means is right even where several ranks share a key head.
        wide, both_ways = x.float(), TensorMapping.ALL_REDUCE
        mean_square = self.group.apply_mapping((wide * wide).mean(-1, keepdim=True), both_ways, both_ways)
        gain = self.weight[self.first_channel : self.first_channel + x.size(-1)].float() + self.gain_offset
        return (wide * (mean_square / self.group.size + self.eps) ** -0.5 * gain).to(x.dtype)
