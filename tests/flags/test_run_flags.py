"""Flags that change how a job evaluates, decays its weights, pads and stops."""

import os
import signal

import numpy as np
from support.jobs import MODEL, RUN, curve, example, train, words

from megac import get_args


def test_evaluation_has_its_own_batch_sizes_and_start():
    def evaluated(flags):
        sizes = []

        def forward_step(iterator, model):
            losses, loss_func = example()["forward_step"](iterator, model)
            sizes.extend([] if model.training else [len(losses)])
            return losses, loss_func

        _, history = train("--eval-interval 1 --start-eval-at-iter 3", flags, forward_step=forward_step)
        return history, sizes

    plain, sizes = evaluated("--eval-iters 3")
    other, other_sizes = evaluated("--eval-iters 2 --eval-global-batch-size 6 --eval-micro-batch-size 3")
    assert (sizes, other_sizes) == ([2] * 24, [3] * 16) and curve(plain) == curve(other)
    assert [record["iteration"] for record in other.evaluations] == [3, 4, 4, 4]
    losses = [[record["lm loss"] for record in history.evaluations] for history in (plain, other)]
    np.testing.assert_allclose(*losses, rtol=1e-6)


def test_only_the_qk_norms_gain_weight_decay():
    flags = "--qk-layernorm --train-iters 1 --weight-decay 0.5 --lr-decay-style constant"
    plain, decayed = (train(flags, more)[0].state_dict() for more in ("", "--apply-wd-to-qk-layernorm"))
    for name, value in plain.items():
        is_gain = name.endswith(("q_layernorm.weight", "k_layernorm.weight"))
        np.testing.assert_allclose(value - decayed[name], 0.5 * 1e-2 * is_gain, atol=1e-6)


def test_null_tokenizers_padding_has_no_loss():
    masks = []

    def forward_step(iterator, model):
        batch = next(iterator)
        masks.append(np.array_equal(batch["loss_mask"], batch["text"][:, 1:] != 5) and not batch["loss_mask"].all())
        return example()["forward_step"](iter([batch]), model)

    flags = "--tokenizer-type NullTokenizer --vocab-size 7 --null-tokenizer-pad-id 5 --mock-data --train-iters 1"
    train(flags, base=words(MODEL, RUN, "--device cpu"), forward_step=forward_step)
    assert masks == [True, True]


def test_another_signal_saves_and_exits(tmp_path, capsys):
    def forward_step(iterator, model):
        if get_args().curr_iteration == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return example()["forward_step"](iterator, model)

    _, history = train("--exit-signal-handler --exit-signal SIGUSR1 --save", tmp_path, forward_step=forward_step)
    assert len(history) == 2 and "after receiving SIGUSR1" in capsys.readouterr().out
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
