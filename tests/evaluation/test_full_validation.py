"""--full-validation."""

import copy
import json
from collections import Counter

import numpy as np
import pytest
from support.jobs import DATA, MEGATRON, MODEL, RUN, TOKENIZER, curve, example, train, words
from support.ranks import needs_mpi, on_ranks

import megac
from megac.evaluation import evaluate
from megac.generation import Request, stream
from megac.training.full_validation import rounds
from megac.utils import average_losses_across_data_parallel_group

FULL = "--full-validation --skip-train"
PREFIX = MEGATRON / "corpus_text_document"


@pytest.mark.parametrize("ranks", [1, 2, 3, 6, 7, 64])
def test_the_rounds_give_every_sample_the_same_weight(ranks):
    for samples in range(1, 140):
        weights = Counter()
        for position, distinct, count in rounds(samples, ranks, 3):
            for rank, number in np.ndindex(ranks, count):
                weights[position + number * distinct + rank % distinct] += distinct
        assert weights == dict.fromkeys(range(samples), ranks)


def validated(*flags, family="gpt", **keywords):
    """Returns the model, the validation loss and the validation set."""
    provider, datasets = example(family)["train_valid_test_datasets_provider"], []

    def provide(sizes):
        datasets[:] = provider(sizes)
        return datasets

    model, history = train(FULL, *flags, family=family, train_valid_test_datasets_provider=provide, **keywords)
    return model, history.evaluations[0]["lm loss"], datasets and datasets[1]


def test_the_loss_is_the_mean_over_one_epoch_whatever_the_batch_size():
    model, loss, samples = validated("--split 90,3,7 --eod-mask-loss")
    tokens = samples.dataset.sequence_lengths[samples.sequences.start : samples.sequences.stop].sum()
    assert len(samples) == (tokens - 1) // 16 > 4
    masks = np.stack([sample["loss_mask"] for sample in samples])
    losses = masks * np.concatenate([model([s["tokens"]], labels=[s["labels"]]).numpy() for s in samples])
    assert loss == pytest.approx(np.mean(losses.sum(1) / masks.sum(1)), rel=1e-6)
    flags = "--split 90,3,7 --eod-mask-loss --micro-batch-size 500 --global-batch-size 500"
    assert validated(flags, "--dataloader-type cyclic")[1] == pytest.approx(loss, rel=1e-12)
    assert validated(flags, "--calculate-per-token-loss")[1] == pytest.approx(losses.sum() / masks.sum(), rel=1e-6)


def test_a_weighted_blend_gives_each_sample_once():
    base = words(TOKENIZER, MODEL, RUN, "--device cpu --split 90,3,7 --data-path")
    _, loss, samples = validated(base=words(base, PREFIX))
    _, blended_loss, blended = validated(base=words(base, "9", PREFIX, "1", PREFIX))
    assert blended.sample_counts.tolist() == [len(samples)] * 2
    assert blended_loss == pytest.approx(loss, rel=1e-12)


@pytest.mark.parametrize("copies", [1, 2], ids=["one file", "a weighted blend"])
def test_with_sft_each_conversation_counts_once(tmp_path, copies):
    chats = [[{"role": "user", "content": "q" * n}, {"role": "assistant", "content": "ab" * n}] for n in range(1, 12)]
    (path := tmp_path / "chat.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    flags = "--sft --tokenizer-type ByteTokenizer --chat-template basic --calculate-per-token-loss --device cpu"
    data = words("--train-data-path", path, "--valid-data-path", [path] if copies == 1 else [9, path, 1, path])
    base = words(MODEL, RUN, flags, data, "--seq-length 64 --max-position-embeddings 64")
    model, loss, _ = validated(base=base)
    losses = []
    for chat in chats:
        _, ids, mask = model.tokenizer.apply_chat_template(chat, with_mask=True)
        losses += model([ids[:-1]], labels=[ids[1:]]).numpy()[0, mask[1:]].tolist()
    assert loss == pytest.approx(np.mean(losses), rel=1e-6)


def test_glm_reads_each_row_once():
    flags = "--length-per-sample 96 --seq-length 128 --max-position-embeddings 128 --split 60,20,20"
    _, loss, samples = validated(flags, family="glm")
    assert len(samples) == len(samples.text) > 1 and np.isfinite(loss)
    for index in range(len(samples)):
        np.testing.assert_equal(samples[index], samples.text[index])


def test_it_leaves_training_as_it_was_and_repeats_its_samples():
    _, history = train("--split 90,3,7 --full-validation --eval-interval 2")
    assert curve(history) == curve(train("--split 90,3,7")[1])
    assert [each["iteration"] for each in history.evaluations] == [2, 4, 4]
    assert history.evaluations[1] == history.evaluations[2]


@pytest.mark.parametrize(
    "flags, message",
    [
        ([*DATA, "--split=1,0,0"], "needs a validation set"),
        ([*DATA, "--dataloader-type=external"], "--full-validation needs --dataloader-type single or cyclic"),
        (["--mock-data"], "--full-validation needs data files"),
    ],
)
def test_data_without_a_whole_validation_set_is_refused(flags, message):
    with pytest.raises(megac.InputError, match=message):
        train(FULL, flags, base=words(TOKENIZER, MODEL, RUN, "--device cpu"))


def averaging_step(iterator, model):
    """Reports the mean over the data-parallel ranks, as Megatron's older scripts do."""
    output, loss_func = example()["forward_step"](iterator, model)

    def averaged(losses):
        loss = loss_func(losses)[0]
        return loss, {"lm loss": average_losses_across_data_parallel_group([loss])[0]}

    return output, averaged


def losses_on_layouts(layouts):
    """There are 7 samples, which no data-parallel size divides."""

    def provide(sizes):
        training, valid, _ = example()["train_valid_test_datasets_provider"](sizes)
        return training, [valid[index] for index in range(7)], None

    common = "--full-validation --train-iters 1 --num-layers 4 --global-batch-size 8"
    steps = [example()["forward_step"]] * (len(layouts) - 1) + [averaging_step]
    histories = [
        train(common, flags, train_valid_test_datasets_provider=provide, forward_step=step).history
        for flags, step in zip(layouts, steps, strict=True)
    ]
    return [history.evaluations[0]["lm loss"] for history in histories]


INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"


@needs_mpi
@pytest.mark.parametrize(
    "ranks, layouts",
    [
        (2, ["--zero-stage 3", INTERLEAVED, ""]),
        pytest.param(
            4, [INTERLEAVED, "--tensor-model-parallel-size 2 --sequence-parallel", "", ""], marks=pytest.mark.long
        ),
    ],
)
def test_every_layout_gives_the_loss_of_one_process(ranks, layouts):
    (expected,) = losses_on_layouts([""])
    for losses in on_ranks(ranks, losses_on_layouts, layouts):
        assert losses == pytest.approx([expected] * len(layouts), rel=2e-6)


def scores_after_training(layouts):
    """Of each layout: the validation loss, and the loss of the trained model on a text."""
    flags, scores = "--full-validation --split 90,3,7 --train-iters 1 --num-layers 4 --num-experts 4", []
    for layout in layouts:
        model, history = train(flags, "--global-batch-size 8 --moe-router-load-balancing-type none", layout)
        scores += [history.evaluations[0]["lm loss"], evaluate(model, ["The tall heron. " * 20]).loss]
    return scores


@needs_mpi
@pytest.mark.long
def test_experts_and_the_models_that_pretrain_returns_score_as_on_one_process():
    layouts = ["--expert-model-parallel-size 2", "--zero-stage 3", INTERLEAVED]
    layouts += ["--tensor-model-parallel-size 2 --sequence-parallel"]
    layouts += ["--expert-model-parallel-size 2 --context-parallel-size 2 --moe-token-dispatcher-type alltoall"]
    expected = scores_after_training([""])
    for scores in on_ranks(2, scores_after_training, layouts):
        assert scores == pytest.approx(expected * len(layouts), rel=1e-5)


def use_after_training(layouts):
    results = []
    for layout in layouts:
        model = copy.deepcopy(train("--train-iters 1 --num-layers 2", layout).model)
        streamed = [token.id for token in stream(model, Request([1, 2, 3], 4, top_k=1))]
        results.append((evaluate(model, ["The tall heron."]).loss, *megac.generate(model, [[1, 2, 3]], 4), streamed))
    assert not megac.mpu.model_parallel_is_initialized()
    return results


@needs_mpi
def test_the_parts_of_a_model_that_pretrain_returns_evaluate_and_generate():
    ((loss, ids, _),) = use_after_training([""])
    layouts = ["--tensor-model-parallel-size 2 --sequence-parallel", "--pipeline-model-parallel-size 2"]
    for results in on_ranks(2, use_after_training, layouts):
        assert results == [(pytest.approx(loss, rel=1e-5), ids, ids)] * 2


def losses_after_training(layout):
    return train("--train-iters 1", layout).model.eval()([[1, 2, 3]], labels=[[2, 3, 4]]).numpy()


@needs_mpi
def test_the_shards_that_pretrain_returns_can_be_called():
    for losses in on_ranks(2, losses_after_training, "--tensor-model-parallel-size 2 --sequence-parallel"):
        assert losses == pytest.approx(losses_after_training(""), rel=1e-5)
