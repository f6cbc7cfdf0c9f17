"""Decoding from the cache of latents, against full forward passes and against the dense definition."""

import numpy as np
import pytest
from support.attention import assert_accurate, dense_attention, rounding
from support.decoding import assert_steps_match, decoded, full_pass, prompts_of, small_model
from support.latent import MLA, YARN
from support.overrides import Wrapper, override, patch, sublayers
from support.simulator import ON_A_GPU, take_counts

import megac
from megac import _C, bfloat16, float16, float32
from megac.generation import Request, complete
from megac.generation.kv_cache import KVCache

LATENT = MLA | YARN | {"num_query_groups": None, "q_lora_rank": 12, "qk_layernorm": True}
ATTENTION = "decoder.layers.0.self_attention"


@pytest.mark.parametrize("family", ["gpt", "window", "hybrid", "glm 2-D rotary"])
def test_each_step_matches_a_full_pass(family):
    model, prompts = small_model(family, **LATENT), prompts_of(family, [1, 19, 5])
    answers = decoded(model, prompts, 6)
    assert assert_steps_match(model, prompts, answers, 1e-4) >= 12
    assert decoded(model, prompts[1:2], 6) == answers[1:2], "a sequence's bits depend on the rest of the batch"


def test_greedy_text_and_beams_are_those_of_the_uncached_model():
    model, prompt, new = small_model("llama", **LATENT | {"q_lora_rank": None}), [3, 1, 4], []
    for _ in range(12):
        new.append(int(full_pass(model, prompt, new)[-1].argmax()))
    assert megac.generate(model, [prompt], 12) == [prompt + new]
    beams = complete(model, [Request(prompt, 5, beam_width=3)])[0].beams
    scores = [full_pass(model, prompt, beam.ids[3:])[range(5), beam.ids[3:]].mean() for beam in beams]
    assert [beam.score for beam in beams] == pytest.approx(scores, abs=1e-4)
    assert len({tuple(beam.ids) for beam in beams}) == 3


def cached_values(model):
    """The number of values that the cache holds for each token."""
    cache = KVCache(model, 1, 1)
    (slot,) = cache.reserve(1, 1)
    slot.length = 1
    return sum(content.size for content in cache.swap_out([slot]))


def test_the_cache_holds_only_the_latent_and_the_shared_key():
    sizes = {"kv_lora_rank": 512, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}
    assert cached_values(small_model("llama", **LATENT | sizes, num_attention_heads=128)) == 2 * (512 + 64)


def test_overridden_sublayers_decode_as_in_full_passes():
    """The weight of a changed up projection cannot be absorbed, so its layer caches keys and values."""
    model, prompts = small_model("llama", **LATENT), prompts_of("llama", [3, 6])
    for path in reversed(sublayers(model)):
        if path.startswith(f"{ATTENTION}."):
            override(model, path, Wrapper, lambda y: y + 0.3 * y.tanh())
    assert assert_steps_match(model, prompts, decoded(model, prompts, 3), 1e-4) == 6
    assert cached_values(model) == 4 * (6 + 8 + 5) + (10 + 8)


def test_an_up_projection_that_mixes_tokens_is_refused():
    model = small_model("llama", **LATENT)
    override(model, f"{ATTENTION}.linear_kv_up_proj", Wrapper, lambda y: megac.cat([y[:1], y[:-1]]))
    with pytest.raises(megac.InputError, match=r"linear_kv_up_proj \(Wrapper\)"):
        megac.generate(model, [[1, 2, 3]], 4)


def test_queries_that_the_user_keeps_are_not_rotated_in_place():
    model, kept = small_model("llama", **LATENT), []
    override(model, f"{ATTENTION}.linear_q_up_proj", patch, lambda q: kept.extend([q, q.numpy().copy()]) or q)
    model([[1, 2, 3]])
    np.testing.assert_array_equal(kept[0].numpy(), kept[1])


class Absorbed:
    """Random inputs of the op. RoPE is the identity, since every position is 0."""

    def __init__(self, rng, ranges, sizes, dtype):
        self.ranges, self.dtype, (self.heads, self.nope, rope, v, rank) = ranges, dtype, sizes
        shapes = [(len(ranges), width) for width in (self.heads * (self.nope + rope), rope, rank)]
        shapes += [(self.heads * (self.nope + v), rank), (ranges[-1][1] + len(ranges), rank + rope)]
        factors = 1, 1, 1, rank**-0.5, 1
        self.arrays = [rounding(dtype)(f * rng.normal(size=shape)) for f, shape in zip(factors, shapes, strict=True)]

    def run(self, rows=slice(None)):
        ranges = np.array(self.ranges)[rows]
        arrays = [*(x[rows] for x in self.arrays[:3]), *self.arrays[3:]]
        q, shared_key, latent, weight, cache = (megac.tensor(x.astype(self.dtype)) for x in arrays)
        batch = megac.Batch(1, len(ranges), np.zeros((1, len(ranges)), int))
        batch.set_kv_cache_ranges(ranges.T, True)
        inputs = q, shared_key, _C.Rotary((1.0,)), self.heads, 0, 0.2, False
        out = _C.absorbed_attention(inputs, latent, weight, batch, cache)
        return out.numpy().astype(np.float64).reshape(len(ranges), self.heads, 1, -1)

    def dense(self, dtype):
        q, shared_key, latent, weight, cache = self.arrays
        cache, rank = cache.copy(), latent.shape[1]
        cache[[hi - 1 for _, hi in self.ranges]] = np.concatenate([latent, shared_key], 1)
        kv = rounding(dtype)(cache[:, :rank] @ weight.T).reshape(len(cache), self.heads, 1, -1)
        k = np.concatenate([kv[..., : self.nope], cache[:, None, None, rank:].repeat(self.heads, 1)], -1)
        seen = np.array([(lo <= np.arange(len(cache))) & (np.arange(len(cache)) < hi) for lo, hi in self.ranges])
        return dense_attention(q.reshape(len(q), self.heads, 1, -1), k, kv[..., self.nope :], seen, None, 1, dtype, 0.2)


STEP = [(0, 1), (3, 40), (40, 300)]
CHUNK = [(0, 4 + t) for t in range(66)]


@pytest.mark.parametrize(
    "ranges, sizes, dtype, kernel",
    [
        (STEP, (17, 8, 64, 8, 512), bfloat16, "attention decode"),
        (STEP, (2, 16, 8, 24, 40), float16, "attention decode"),
        (STEP, (3, 5, 2, 7, 9), float32, "plain attention"),
        (CHUNK, (2, 16, 8, 24, 40), bfloat16, "attention"),
        pytest.param(CHUNK, (2, 8, 32, 8, 256), float16, "attention decode", marks=pytest.mark.long),
    ],
    ids=lambda value: str(len(value) if isinstance(value, list) else value),
)
def test_steps_and_chunks_of_a_prompt_match_the_definition(device, rng, ranges, sizes, dtype, kernel):
    """The sizes are the heads, a head's channels without and with RoPE, its values', and the latent's."""
    problem = Absorbed(rng, ranges, sizes, dtype)
    if is_simulated := device == "cuda" and not ON_A_GPU:
        take_counts()
    out = problem.run()
    assert not is_simulated or kernel in take_counts()
    assert_accurate({"out": out}, problem.dense, dtype)
    if ranges is STEP:
        np.testing.assert_array_equal(problem.run(slice(1, 2)), out[1:2])
