"""The GPT example as users change it. --variant says how."""

from functools import partial
from runpy import run_path

import megac
from megac import get_args, mpu, nn, tensor_parallel
from megac.commands.pretrain import script_of
from megac.model import GPTModel
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megac.training import pretrain

GPT = run_path(str(script_of("gpt")))


class OwnLayer(nn.Module):
    """Has a gain that is read through a view, and parallel projections of each kind."""

    def __init__(self, size, gain_is_partial):
        gathers = not get_args().sequence_parallel
        self.gain = nn.Parameter.described((size, 1), nn.init.ones_, partial=gain_is_partial)
        self.up = ColumnParallelLinear(size, 2 * size, gather_output=gathers)
        self.down = RowParallelLinear(2 * size, size, input_is_parallel=not gathers, skip_bias_add=True)

    def forward(self, hidden, batch):
        inner, _ = self.up(hidden * self.gain.view(-1), batch)
        branch, bias = self.down(inner.tanh())
        return hidden + nn.functional.dropout(branch + bias, 0.2, self.training, batch=batch, site=1)


class WithOwnLayers(GPTModel):
    """The same layer runs first and third, so its gradient is not complete when the backward pass first leaves it."""

    def make_layer(self, number, rotary):
        if number == 0:
            self.twice = OwnLayer(self.config.hidden_size, False if get_args().variant == "wrong-layers" else None)
        layer = self.twice if number in (0, 2) else super().make_layer(number, rotary)
        if number == 2:
            del self.twice
        return layer


class OwnModel(nn.Module):
    """Megatron's contract for a pipeline stage, with none of megac's models inside."""

    def __init__(self, pre_process, post_process):
        classes = get_args().model_config.vocab_size
        self.table = nn.Embedding(classes, 12) if pre_process else None
        self.head = nn.Linear(12, classes) if post_process else None
        self.name_parameters()

    def set_input_tensor(self, hidden):
        self.hidden = hidden

    def forward(self, tokens, position_ids, attention_mask, labels):
        hidden = self.table(tokens).tanh() if self.table else self.hidden
        return nn.functional.cross_entropy(self.head(hidden), labels, reduction="none") if self.head else hidden


def model_provider(pre_process, post_process):
    variant = get_args().variant
    if variant == "own-model":
        return OwnModel(pre_process, post_process)
    kind = WithOwnLayers if variant.endswith("layers") else GPTModel
    return kind(pre_process=pre_process, post_process=post_process, parallel_output=variant != "gathered-logits")


def forward_step(data_iterator, model):
    variant = get_args().variant
    tokens, labels, loss_mask, mask, positions = GPT["get_batch"](data_iterator)
    if variant == "first-stage-has-the-batch" and not mpu.is_pipeline_first_stage():
        tokens = mask = positions = None
    if variant == "gathered-logits":
        output = megac.nn.functional.cross_entropy(model(tokens, positions, mask), labels, reduction="none")
    elif variant == "split-logits":
        output = tensor_parallel.vocab_parallel_cross_entropy(model(tokens, positions, mask), labels)
    else:
        output = model(tokens, positions, mask, labels=labels)
    return output, partial(GPT["loss_func"], loss_mask)


def add_variant(parser):
    parser.add_argument("--variant")


if __name__ == "__main__":
    pretrain(GPT["train_valid_test_datasets_provider"], model_provider, forward_step, extra_args_provider=add_variant)
