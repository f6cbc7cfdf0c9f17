"""Decode steps against full forward passes, and each request alone against itself in a batch."""

import numpy as np
import pytest
from support.decoding import FAMILIES, VOCAB_SIZE, assert_steps_match, decoded, full_pass, prompts_of, small_model
from support.mixers import CHUNK

import megac
from megac.generation import Request, complete, generate, stream


@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_matches_a_full_pass(device, family):
    """Alone and in a batch, after prompts of 1, 2 and a chunk and 1 tokens."""
    model, prompts = small_model(family), prompts_of(family, [1, 2, CHUNK + 1])
    count = 8
    together = decoded(model, prompts, count)
    assert decoded(model.train(), prompts[:1], count) == together[:1]
    assert assert_steps_match(model, prompts, together) >= (count if "glm" in family else 3 * count)


@pytest.mark.parametrize("dtype", [megac.bfloat16, megac.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_steps_in_16_bits_match_a_full_pass(device, family, dtype):
    model, prompts = small_model(family, params_dtype=dtype), prompts_of(family, [2, 7])
    together = decoded(model, prompts, 3)
    assert decoded(model, prompts[1:], 3) == together[1:]
    assert assert_steps_match(model, prompts, together, 0.15 if dtype == megac.bfloat16 else 0.02) == 6


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["gpt", "window", "hybrid", "glm"])
def test_an_answer_does_not_depend_on_its_batch(family, dtype):
    """Bit for bit, in either order, with several batches a step, and in reused cache slots."""
    model = small_model(family, params_dtype=dtype, ffn_hidden_size=600)
    prompts = prompts_of(family, [2, 40, 17, 70, *range(12, 30)])
    kinds = {"top_k": 1}, {"top_p": 0.9, "seed": 5}, {"beam_width": 3}, {"prompt_logprobs": True, "seed": 5}
    requests = [Request(each, 3 + n % 7, top_logprobs=4, **kinds[n % 4]) for n, each in enumerate(prompts)]

    def answers(requests, **limit):
        return [(answer.tokens, answer.beams, answer.ending) for answer in complete(model, requests, **limit)]

    alone = [answers([request])[0] for request in requests]
    assert answers(requests) == alone
    assert answers(requests[::-1]) == alone[::-1]
    assert answers(requests, max_sequences=4) == alone


@pytest.mark.parametrize("family", ["gpt", "hybrid"])
def test_prompt_logprobs_match_a_full_pass(family):
    model, (prompt,) = small_model(family, max_position_embeddings=300), prompts_of(family, [260])
    (answer,) = complete(model, [Request(prompt, 0, prompt_logprobs=True)])
    expected = full_pass(model, prompt[:1], prompt[1:])[np.arange(259), prompt[1:]]
    assert (answer.ids, answer.tokens[0].logprob) == (prompt, None)
    np.testing.assert_allclose([token.logprob for token in answer.tokens[1:]], expected, rtol=0, atol=2e-5)


def test_vocabulary_padding_is_never_sampled(device):
    """That holds even if the padding takes part in the softmax, and is as likely as any token."""
    model = small_model("llama", padded_vocab_size=128, padded_vocab_in_softmax=True, num_layers=1)
    model.output_layer.weight.assign(np.zeros((128, 32)))
    answers = complete(model, [Request([1], 30, seed=0)] * 16)
    tokens = [token for answer in answers for token in answer.tokens[1:]]
    assert {token.id for token in tokens} == set(range(VOCAB_SIZE))
    np.testing.assert_allclose([token.logprob for token in tokens], -np.log(128), rtol=1e-6)


def test_decoding_leaves_a_model_as_it_was():
    """Even between two tokens of a stream: it trains on with the same dropout, and nothing stays allocated."""
    model, tokens = small_model("hybrid"), np.arange(12).reshape(2, 6)

    def loss():
        return model(tokens, labels=tokens).mean().item()

    megac.manual_seed(5)
    expected, held = [loss(), loss()], megac.memory_stats()["allocated"]
    megac.manual_seed(5)
    streamed = stream(model, Request([1, 2], 5, top_k=1))
    first = [next(streamed).id for _ in range(4)]
    found = [loss()]
    assert [first + [token.id for token in streamed]] == generate(model, [[1, 2]], 5)
    assert [*found, loss()] == expected
    assert megac.memory_stats()["allocated"] == held
