"""A user's script, whose --form chooses how it cuts its batch and what its loss_func returns. Its masks are uneven."""

from functools import partial

import numpy as np

import megac
from megac import get_args, mpu, nn
from megac.model import GPTModel, MambaModel
from megac.training import pretrain
from megac.utils import (
    average_losses_across_data_parallel_group,
    get_batch_on_this_cp_rank,
    get_ltor_masks_and_position_ids,
    sum_across_context_parallel_group,
)

EOD = 0


class TokenShift(nn.Module):
    """A layer that mixes tokens, written with no thought of context parallelism. It adds a loss too."""

    def __init__(self, layer, size):
        self.layer, self.mix = layer, nn.Linear(size, size)

    def forward(self, hidden, batch):
        rows = batch.unpack(hidden)
        batch.add_loss("size", hidden.square().mean(), 0.5)
        batch.add_loss("first channel", hidden[:, 0], 0.5)
        return self.layer(hidden + batch.pack(self.mix(megac.cat([rows[:, :1], rows[:, :-1]], 1))), batch)


class ShiftedGPT(GPTModel):
    def make_layer(self, number, rotary):
        return TokenShift(super().make_layer(number, rotary), self.config.hidden_size)


def model_provider(pre_process=True, post_process=True):
    args = get_args()
    kind = MambaModel if args.hybrid_layer_pattern else ShiftedGPT if "layer" in args.form else GPTModel
    model = kind(pre_process=pre_process, post_process=post_process)
    if "hook" in args.form:
        model.decoder.layers[0].mixer.conv1d.register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def datasets(samples):
    """Documents of about 5 tokens. The loss mask hides a prompt, which may cover all of a rank's tokens."""
    rng, length = np.random.default_rng(0), get_args().seq_length
    text = rng.integers(1, 64, (samples[0], length + 1)) * (rng.random((samples[0], length + 1)) > 0.2)
    counted = np.arange(length) >= rng.integers(0, length, (samples[0], 1))
    return [{"text": row, "counted": mask} for row, mask in zip(text, counted, strict=True)], None, None


def get_batch(iterator):
    form, data = get_args().form, next(iterator)
    text = np.asarray(data["text"])
    tokens, labels = text[:, :-1], text[:, 1:]
    mask, loss_mask, positions = get_ltor_masks_and_position_ids(tokens, EOD, "packed" in form, "packed" in form, True)
    loss_mask = loss_mask * megac.tensor(np.asarray(data["counted"], np.float32))
    if "padded" in form:
        mask = np.asarray(data["counted"])
    if "one-token" in form:
        mask = (np.arange(tokens.size) == 0).reshape(tokens.shape)
        loss_mask = megac.tensor(mask.astype(np.float32))
    batch = {
        "tokens": tokens,
        "labels": labels,
        "loss_mask": loss_mask,
        "attention_mask": mask,
        "position_ids": positions,
    }
    if "own-cut" in form:
        ranks, rank = mpu.get_context_parallel_world_size(), mpu.get_context_parallel_rank()
        columns = np.arange(tokens.shape[1]).reshape(2 * ranks, -1)[[rank, -1 - rank]].ravel()
        return [
            None if key == "attention_mask" else megac.tensor(np.asarray(x)[:, columns]) for key, x in batch.items()
        ]
    return (batch if "whole" in form else get_batch_on_this_cp_rank(batch)).values()


def loss_func(loss_mask, labels, output):
    form = get_args().form
    if "logits" in form:
        output = nn.functional.cross_entropy(output.view(-1, output.size(2)), labels.view(-1), reduction="none")
    total, count = (output.view(-1) * loss_mask.view(-1)).sum(), loss_mask.sum()
    if "summed" in form:
        total, count = sum_across_context_parallel_group(megac.cat([total.view(1), count.view(1)]))
    if "mean" not in form:
        return total, count, {"lm loss": (total, count)}
    loss = total / count.clamp(min=1)
    factor = get_args().context_parallel_size if "multiplied" in form else 1
    return loss * factor, {"lm loss": average_losses_across_data_parallel_group([loss])[0]}


def forward_step(iterator, model):
    form = get_args().form
    tokens, labels, loss_mask, mask, positions = get_batch(iterator)
    if "sparing" in form and not mpu.is_pipeline_first_stage():
        tokens = positions = mask = None
    output = model(tokens, positions, mask, labels=None if "logits" in form else labels, loss_mask=loss_mask)
    return output, partial(loss_func, loss_mask, megac.tensor(np.asarray(labels)))


def add_flags(parser):
    parser.add_argument("--form", nargs="*", default=[])
    return parser


if __name__ == "__main__":
    pretrain(datasets, model_provider, forward_step, extra_args_provider=add_flags)
