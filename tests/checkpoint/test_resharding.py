"""Seeded random models, each saved under one random layout and read under another."""

import itertools
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.checkpoints import assert_same_tensors, tensors_in
from support.ranks import needs_mpi, on_ranks

import megac
from megac import checkpoint, mpu
from megac.model import ModelConfig
from megac.model.models import build_model
from megac.training.trainer import get_model

pytestmark = needs_mpi


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_config(rng):
    heads, is_hybrid, is_padded = pick(rng, 4, 8), rng.random() < 0.5, rng.random() < 0.3
    pattern = "".join(rng.choice(list("MM*-"), 8)) if is_hybrid else None
    return ModelConfig(
        num_layers=8 if is_hybrid else 4,
        hidden_size=pick(rng, 8, 24),
        num_attention_heads=heads,
        num_query_groups=pick(rng, 1, 2, 4, heads),
        kv_channels=pick(rng, 2, 6),
        ffn_hidden_size=pick(rng, 4, 20),
        gate=pick(rng, None, "first", "second"),
        qk_layernorm=pick(rng, False, True),
        normalization=pick(rng, "LayerNorm", "RMSNorm"),
        add_bias_linear=pick(rng, False, True),
        untie_embeddings_and_output_weights=pick(rng, False, True),
        position_embedding_type=pick(rng, "learned_absolute", "rope"),
        max_position_embeddings=5,
        vocab_size=int(rng.integers(2, 40)),
        make_vocab_size_divisible_by=pick(rng, 1, 8, 128),
        padded_vocab_size=44 if is_padded else None,
        padded_vocab_in_softmax=is_padded,
        params_dtype=pick(rng, megac.float32, megac.bfloat16, megac.float16),
        hybrid_layer_pattern=pattern,
        mamba_num_heads=pick(rng, 4, 12),
        mamba_head_dim=pick(rng, 2, 4),
        mamba_num_groups=4,
        mamba_state_dim=pick(rng, 1, 3),
    )


def random_layout(rng, ranks):
    """Returns the tensor, pipeline and virtual pipeline parallel sizes, and the ZeRO stage."""
    grids = [(t, p) for t, p in itertools.product((1, 2, 4), repeat=2) if ranks % (t * p) == 0]
    tensor, pipeline = pick(rng, *grids)
    return tensor, pipeline, pick(rng, None, 2) if pipeline == 2 else None, int(rng.integers(4))


def built(config, layout, source=None):
    """Builds and loads the model and its optimizer, in the same order as a job that resumes."""
    mpu.initialize_model_parallel(*layout[:3])
    chunks = get_model(lambda pre_process, post_process: build_model(config, pre_process, post_process))
    if source and layout[3] < 3:
        source.load_weights(chunks)
    optimizer = megac.optim.AdamW(chunks, zero_stage=layout[3])
    if source and layout[3] == 3:
        source.load_weights(chunks)
    if source:
        source.load_optimizer(optimizer)
    return chunks, optimizer


def save_random_state(config, folder, rng):
    model = build_model(config)
    optimizer = megac.optim.AdamW(model)
    for parameter, state in itertools.product(optimizer.parameters, optimizer.state_names):
        optimizer.write(parameter, state, parameter.shard(rng.normal(size=parameter.whole_shape).astype("f")))
    checkpoint.save(folder, 1, model, optimizer)


def load_and_save_again(folder, cases):
    for seed, config, layouts in cases:
        for iteration, layout in enumerate(layouts, 2):
            source = checkpoint.find(folder / str(seed))
            chunks, optimizer = built(config, layout, source)
            stored = source.tensors()
            for parameter in optimizer.parameters:  # a tied copy and a replica are never saved, but must be right
                assert parameter.gather().tobytes() == stored[parameter.name][...].tobytes(), (seed, parameter)
            checkpoint.save(folder / str(seed), iteration, chunks, optimizer, in_background=iteration % 2)
            checkpoint.finish_saving()


@pytest.mark.parametrize(
    "ranks, seeds", [(2, 4), *(pytest.param(*case, marks=pytest.mark.long) for case in ((3, 10), (4, 100), (8, 20)))]
)
def test_every_bit_survives_resharding_through_random_layouts(tmp_path, ranks, seeds):
    cases = []
    for seed in range(seeds):
        rng = np.random.default_rng([ranks, seed])
        cases.append((seed, config := random_config(rng), [random_layout(rng, ranks) for _ in range(2)]))
        save_random_state(config, tmp_path / str(seed), rng)
    on_ranks(ranks, load_and_save_again, tmp_path, cases)
    for seed, _, _ in cases:
        first, last = (checkpoint.find(tmp_path / str(seed), iteration).folder for iteration in (1, 3))
        assert_same_tensors(tensors_in(last), tensors_in(first))


def peak_extra_memory(action):
    """Returns the peak of the memory that the action allocates, counting megac's and NumPy's."""
    megac.reset_peak_memory()
    tracemalloc.start()
    action()
    ours, others = megac.memory_stats(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return ours["max_allocated"] - ours["allocated"] + others


def memory_of_each_step(folder, config):
    megac.core.textfiles.MAX_CHARACTERS = 10**5  # a read reserves that much
    chunks, optimizer = built(config, (1, 1, None, 3))
    saving = peak_extra_memory(lambda: checkpoint.save(folder, 1, chunks, optimizer))
    source = checkpoint.find(folder)
    return (
        saving,
        peak_extra_memory(lambda: source.load_weights(chunks)),
        peak_extra_memory(lambda: source.load_optimizer(optimizer)),
    )


def test_ranks_write_equal_amounts_and_hold_a_few_tensors_at_a_time(tmp_path):
    config = ModelConfig(
        num_layers=12, hidden_size=128, num_attention_heads=4, vocab_size=50, max_position_embeddings=8
    )
    peaks = on_ranks(2, memory_of_each_step, tmp_path, config)
    sizes = [sum(x.nbytes for x in load_file(path).values()) for path in tmp_path.rglob("weights-*")]
    assert len(sizes) == 2 and min(sizes) > 0.99 * max(sizes)
    assert np.max(peaks) < sum(sizes) / 4
