"""ZeRO's stages: their memory, and their results in `pretrain` and in a custom training loop."""

import itertools

import numpy as np
import pytest
from support.jobs import curve, train
from support.ranks import needs_mpi, on_ranks

import megac
from megac import mpu, optim, zero
from megac.model import GPTModel, ModelConfig

pytestmark = needs_mpi

CONFIG = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 100}
CONFIG |= {"position_embedding_type": "rope", "hidden_dropout": 0, "attention_dropout": 0}
TOKENS = np.random.default_rng(0).integers(100, size=(2, 2, 1, 8))


def jobs_at_each_stage():
    flags = "--num-layers 8 --hidden-size 128 --bf16 --train-iters 3 --log-params-norm --log-num-zeros-in-grad"
    histories = [train(flags, f"--zero-stage {stage}").history for stage in (0, 1, 2, 3, 3)]
    return [(history[-1]["peak bytes"], curve(history)) for history in histories]


def test_each_stage_lowers_peak_memory_and_gives_the_same_bits_on_two_ranks():
    for results in on_ranks(2, jobs_at_each_stage):
        peaks, curves = zip(*results, strict=True)
        assert all(later < 0.96 * earlier for earlier, later in itertools.pairwise(peaks[:4]))
        assert all(one == curves[0] for one in curves)


def custom_loop(stage, micro_batches):
    megac.manual_seed(0)
    model = GPTModel(ModelConfig(**CONFIG))
    optimizer = optim.AdamW(model, lr=0.01, eps=0.01, zero_stage=stage)
    weight = model.decoder.layers[1].mlp.linear_fc1.weight
    with zero.GatheredParameters(weight, modifier_rank=0):
        weight[:64] = 0.5 + mpu.get_data_parallel_rank()
    model.decoder.layers[2].mlp.linear_fc2.bias.assign(np.arange(32) / 32)
    for _ in range(2):
        model.zero_grad()
        for tokens in micro_batches:
            model(tokens, labels=tokens).mean().backward()
        norm = optimizer.step()
    return model, (norm, optimizer.parameter_norm(), optimizer.count_zero_gradients()), model.state_dict()


def custom_loop_at_each_stage():
    mpu.initialize_model_parallel()
    results = [custom_loop(stage, TOKENS[mpu.get_data_parallel_rank()]) for stage in range(4)]
    weight = results[3][0].decoder.layers[0].mlp.linear_fc1.weight
    assert weight.shape == (128, 32)
    with pytest.raises(RuntimeError, match="under ZeRO-3 this parameter is gathered only"):
        weight.numpy()
    return [result[1:] for result in results]


def test_a_custom_loop_trains_like_one_process_at_every_stage():
    _, figures, state = custom_loop(0, TOKENS.reshape(4, 1, 8))
    for found_figures, found_state in itertools.chain(*on_ranks(2, custom_loop_at_each_stage)):
        assert found_figures[:2] == pytest.approx(figures[:2], 1e-5)
        assert found_figures[2] == pytest.approx(figures[2], abs=32 * 3)  # a key's bias has no gradient but rounding
        for name, expected in state.items():
            np.testing.assert_allclose(found_state[name], expected, rtol=0, atol=1e-5, err_msg=name)


def loss_with_a_zero_head():
    mpu.initialize_model_parallel(2)
    model = GPTModel(ModelConfig(**CONFIG, untie_embeddings_and_output_weights=True))
    model.output_layer.weight.zero_()
    losses = model(TOKENS[0, 0], labels=TOKENS[1, 0])
    losses.sum().backward()
    return losses.numpy(), model.output_layer.weight.grad.numpy()


def test_vocabulary_padding_stays_out_of_the_softmax_under_tensor_parallelism():
    (first, gradient), (second, padding) = on_ranks(2, loss_with_a_zero_head)
    np.testing.assert_allclose([first, second], np.log(100), rtol=1e-6)
    assert gradient[:100].any(axis=1).all()
    assert not gradient[100:].any()
    assert not padding.any()
