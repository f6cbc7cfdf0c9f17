"""The hybrid example with every sublayer overridden: LoRA on each linear layer, and norms of the user's own."""

import sys
from pathlib import Path

from megac import nn
from megac.examples import pretrain_mamba as script
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megac.training import pretrain

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.overrides import WAYS, override, sublayers


class LoRA(nn.Module):
    def __init__(self, base):
        self.base, (outputs, inputs) = base, base.weight.whole_shape
        if isinstance(base, ColumnParallelLinear):
            self.a = nn.Linear(inputs, 4, bias=False)
            self.b = ColumnParallelLinear(4, outputs, bias=False, split=base.weight.split)
        else:
            self.a, self.b = RowParallelLinear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)

    def forward(self, x):
        y, bias = self.base(x)
        return y + (self.b(self.a(x))[0] if isinstance(self.a, nn.Linear) else self.b(self.a(x)[0])), bias


class OwnNorm(nn.Module):
    def __init__(self, size):
        self.gain = nn.Parameter.described((size,), nn.init.ones_)

    def forward(self, x):
        return x.tanh() * self.gain


def model_provider(pre_process=True, post_process=True):
    model = script.model_provider(pre_process, post_process)
    modules = dict(model.named_modules())
    for path in reversed(sublayers(model)):
        way = WAYS[len(path) % len(WAYS)]
        if isinstance(modules[path], ColumnParallelLinear | RowParallelLinear):
            override(model, path, lambda base, _: LoRA(base), None)
        elif isinstance(modules[path], nn.LayerNorm):
            override(model, path, lambda norm, _: OwnNorm(*norm.weight.whole_shape), None)
        elif path != "decoder":  # each pipeline stage has one
            override(model, path, way, lambda y: y + 0.1 * y.tanh())
    return model


if __name__ == "__main__":
    pretrain(script.train_valid_test_datasets_provider, model_provider, script.forward_step)
