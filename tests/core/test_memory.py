"""The caching allocator, and running out of memory."""

import gc
import os

import pytest
from support.models import tiny_gpt, train_step

import megac

MIB = 2**20


@pytest.fixture(autouse=True)
def _clean_cache():
    gc.collect()
    megac.empty_cache()
    yield
    megac.set_memory_limit(0)


def stat(name):
    return megac.memory_stats()[name]


def test_blocks_never_overlap_and_are_all_freed(rng):
    before, live = (stat("allocated"), stat("reserved")), {}
    for number in range(600):
        if live and rng.random() < 0.45:
            value = rng.choice(list(live))
            assert (live.pop(value).numpy() == value).all()
        else:
            live[number] = megac.full([int(2 ** rng.uniform(0, 18))], float(number))
    assert all((tensor.numpy() == value).all() for value, tensor in live.items())
    live.clear()
    megac.empty_cache()
    assert (stat("allocated"), stat("reserved")) == before


def test_the_peak_counts_live_bytes(device):
    megac.reset_peak_memory()
    before = stat("allocated")
    tensors = [megac.zeros(MIB // 64) for _ in range(3)]
    tensors.clear()
    assert (stat("max_allocated") - before, stat("allocated")) == (3 * MIB // 16, before)


@pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="under ASan the allocator caches nothing")
def test_steps_stop_asking_the_system_for_memory(rng):
    model = tiny_gpt(hidden_size=128, vocab_size=4000)
    optimizer, found = megac.optim.AdamW(model), []
    for _ in range(5):
        train_step(model, optimizer, rng.integers(4000, size=(4, 33)))
        found.append((stat("driver_calls"), stat("allocated")))
    assert found[1] == found[-1]


def test_growing_shapes_leave_no_outgrown_segments_on_the_cpu():
    """As under --sft, where a step may have a few more tokens than any before."""
    megac.empty_cache()
    before = stat("reserved")
    for rows in range(1000, 1500, 50):
        activations = [megac.zeros(rows, 1024) for _ in range(8)]
        needed = sum(each.numel() * 4 for each in activations)
        del activations
    assert stat("reserved") - before < 1.05 * needed


def test_recomputation_lowers_the_peak(rng):
    def peak(**settings):
        model = tiny_gpt(num_layers=8, **settings)
        optimizer, tokens = megac.optim.AdamW(model), rng.integers(50, size=(32, 33))
        train_step(model, optimizer, tokens)
        megac.reset_peak_memory()
        train_step(model, optimizer, tokens)
        return stat("max_allocated") - stat("allocated")

    assert peak(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1) < 0.5 * peak()


@pytest.mark.parametrize("kind", [megac.nn.LayerNorm, megac.nn.RMSNorm])
@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16])
def test_a_linear_layer_recomputes_a_norms_output_bit_for_bit(device, rng, kind, dtype):
    x, norm = megac.tensor(rng.normal(size=(64, 96)), dtype), kind(96, dtype=dtype)
    for parameter in norm.parameters():
        parameter.detach().normal_(1, 0.3)

    def run(between):
        layer = megac.nn.Linear(96, 8, dtype=dtype)
        layer.weight.detach().fill_(1)
        before = stat("allocated")
        y = layer(between(norm(x)))
        saved_bytes = stat("allocated") - before
        y.sum().backward()
        return saved_bytes, layer.weight.grad.numpy()

    (less, found), (more, expected) = run(lambda y: y), run(lambda y: y * 1)
    assert more - less >= x.numpy().nbytes - 512
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("shape", [(2**40,), (2**31, 2**31), (2**62, 4)])
def test_an_absurd_size_is_refused(shape):
    with pytest.raises(MemoryError, match="out of memory"):
        megac.zeros(*shape)


def test_cached_memory_is_released_before_an_allocation_fails():
    megac.set_memory_limit(stat("reserved") + 16 * MIB)
    for size in (6, 8, 12, 16):
        assert megac.zeros(size * MIB // 4).numel()
    with pytest.raises(MemoryError, match=r"out of memory on cpu: 32\.0 MiB more"):
        megac.zeros(8 * MIB)


def test_a_step_that_runs_out_of_memory_anywhere_leaks_nothing_and_can_be_repeated(rng):
    model, tokens = tiny_gpt(hidden_size=64), rng.integers(50, size=(64, 33))
    optimizer = megac.optim.AdamW(model, lr=0)
    expected, failures = train_step(model, optimizer, tokens), 0
    before = stat("allocations")
    while True:
        megac.empty_cache()
        megac.set_memory_limit(stat("reserved") + 2 * MIB * failures)
        try:
            found = train_step(model, optimizer, tokens)
            break
        except MemoryError:
            failures += 1
        assert stat("allocations") == before
    assert failures > 5
    assert found == expected


def test_blocks_of_a_few_mebibytes_waste_little():
    before = stat("reserved")
    tensors = [megac.zeros(3 * MIB // 4 + 100) for _ in range(8)]
    assert stat("reserved") - before < len(tensors) * 3.2 * MIB
