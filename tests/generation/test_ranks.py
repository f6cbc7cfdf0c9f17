"""Generation under tensor, sequence and pipeline parallelism."""

import threading

import pytest
from support.decoding import assert_steps_match, decoded, prompts_of, small_model
from support.mixers import CHUNK
from support.ranks import needs_mpi, on_ranks

import megac
from megac import mpu
from megac.generation import Request, complete, engine, generate
from megac.generation.async_engine import AsyncEngine

pytestmark = needs_mpi
FAMILIES = "gpt", "llama", "window", "hybrid", "glm", "glm 2-D learned"
BEAMS = Request([1, 2], 5, beam_width=3)


def prompts_for(family):
    return prompts_of(family, [1, 2, CHUNK + 1, 17])


def served(model):
    """Returns rank 0's beams, from a request that shares the engine with one that is then aborted."""
    async_engine = AsyncEngine(model, 3, 200, 4)
    if mpu.get_world_group().rank:
        return async_engine.run()
    (answer,), (aborted,) = async_engine.submit([BEAMS]), async_engine.submit([Request([1], 150)])

    def client():
        try:
            aborted.tokens_from(4)
            aborted.abort()
            answer.wait()
        finally:
            async_engine.stop()

    threading.Thread(target=client).start()
    async_engine.run()
    return answer.beams


def decode_under(layouts):
    found, engine.TIME_SLICE = {}, 2
    for tensor, stages, sequence_parallel in layouts:
        mpu.initialize_model_parallel(tensor, stages)
        for family in FAMILIES:
            model, prompts = small_model(family, sequence_parallel=sequence_parallel), prompts_for(family)
            tokens = decoded(model, prompts, 6)
            assert decoded(model, prompts[1::2], 6) == tokens[1::2]
            megac.manual_seed(mpu.get_world_group().rank)
            unseeded = generate(model, prompts, 4, top_k=0)
            beams = complete(model, [BEAMS])[0].beams
            assert served(model) == (None if mpu.get_world_group().rank else beams)
            found[family, tensor, stages, sequence_parallel] = tokens, beams, unseeded
    return found


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [(1, 2, False), (2, 1, True), (2, 1, False)]),
        pytest.param(4, [(2, 2, False), (2, 2, True)], marks=pytest.mark.long),
    ],
)
def test_every_rank_decodes_as_a_full_forward_pass_in_one_process_does(ranks, layouts):
    """Under tensor, sequence and pipeline parallelism."""
    first, *others = on_ranks(ranks, decode_under, layouts)
    assert all(other == first for other in others)
    for (family, *_), (tokens, beams, _) in first.items():
        model = small_model(family)
        assert assert_steps_match(model, prompts_for(family), tokens) >= 6
        assert beams == [(each.ids, pytest.approx(each.score, abs=1e-5)) for each in complete(model, [BEAMS])[0].beams]
