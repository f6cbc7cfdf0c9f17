"""Decoding with sublayers of the user's own."""

import pytest
from support.decoding import assert_steps_match, decoded, prompts_of, small_model
from support.overrides import Wrapper, override, sublayers

import megac
from megac import InputError


def test_wrapped_sublayers_decode_as_in_full_passes():
    model, prompts = small_model("hybrid", qk_layernorm=True), prompts_of("hybrid", [3, 6])
    for path in reversed(sublayers(model)):
        if not path.endswith(("conv1d", "decoder")):
            override(model, path, Wrapper, lambda y: y + 0.1 * y.tanh())
    assert assert_steps_match(model, prompts, decoded(model, prompts, 3)) == 6


def test_a_layer_that_shifts_tokens_is_refused():
    model = small_model("gpt")
    override(model, "decoder.layers.1", Wrapper, lambda y: megac.cat([y[:1], y[:-1]]))
    with pytest.raises(InputError, match=r"decoder\.layers\.1 \(Wrapper\)"):
        megac.generate(model, [[1, 2, 3]], 4)
