"""Decoding with a KV cache gives the logits of a full pass, with each variant of the layers."""

import numpy as np
import pytest
from support.decoding import assert_steps_match, decoded, prompts_of, small_model
from support.families import GEMMA2, PHI3, VARIANTS
from support.latent import DEEPSEEK

import megac

PROMPTS = prompts_of("llama", [1, 5, 18])
LATENT = DEEPSEEK | {"num_query_groups": None, "window_size": 2, "window_attn_skip_freq": (0, 1)}


@pytest.mark.parametrize("name", [*VARIANTS, "latent"])
def test_decode_steps_match_a_full_pass(name):
    model = small_model("llama", **VARIANTS.get(name, LATENT))
    assert assert_steps_match(model, PROMPTS, decoded(model, PROMPTS, 5), 1e-4) == 15


def test_cuda_graphs_apply_each_layers_window(cuda, recwarn):
    model = small_model("llama", **GEMMA2)
    assert assert_steps_match(model, PROMPTS[:2], decoded(model, PROMPTS[:2], 6), 1e-4) == 12
    assert not recwarn.list


def test_a_narrowed_batch_equals_one_built_with_the_window(rng):
    for window in range(6):
        starts = np.maximum.accumulate(np.arange(12) * (rng.random((3, 12)) < 0.2), 1)
        inputs = 3, 12, None, starts, None, rng.random((3, 12)) < 0.8
        narrowed, built = megac.Batch(*inputs).with_window(window), megac.Batch(*inputs, window)
        np.testing.assert_equal(narrowed.ranges.numpy(), built.ranges.numpy())


def test_longrope_refuses_positions_beyond_its_factors():
    model = small_model("llama", **PHI3, max_position_embeddings=4)
    assert model([[1, 2, 3, 4]]).shape[:2] == (1, 4)
    with pytest.raises(IndexError, match=r"position 4 is beyond the 4 positions.*--long-context"):
        model([[1, 2, 3, 4, 5]])
