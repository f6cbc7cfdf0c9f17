"""The mixer under tensor parallelism, and layer patterns under pipeline parallelism."""

import numpy as np
from support import recurrence
from support.jobs import TINY, words
from support.mixers import CHUNK, config_of, error, hybrid, mixer_of, packed, starts_of
from support.ranks import needs_mpi, on_ranks

import megac
from megac import mpu
from megac.commands.pretrain import script_of
from megac.flags import parse_args
from megac.testing.layouts import Comparison, compare_layouts

pytestmark = needs_mpi


def job_of(pattern):
    layers = f"--num-layers {len(pattern.replace('|', ''))} --hybrid-layer-pattern={pattern}"
    return words(TINY, "--mamba-head-dim 8 --mamba-state-dim 8", layers)


def worst_errors():
    """Returns the largest error in the output or any gathered gradient, by tensor-parallel size and length."""
    worst = {}
    for ranks in (1, 2, 4):
        mpu.initialize_model_parallel(ranks)
        config, rng = config_of(heads=8, groups=4), np.random.default_rng(0)
        mixer, weights = mixer_of(config, rng)
        for length in (1, CHUNK - 1, CHUNK, CHUNK + 1):
            u, d_out = rng.normal(size=(2, length, 16)).astype(np.float32)
            expected, backward = recurrence.mixer(config, weights, u, starts_of([length]))
            mixer.zero_grad()
            out = mixer(given := megac.Tensor(u, requires_grad=True), packed([length]))
            out.backward(megac.Tensor(d_out))
            found = {name: p.gather(p.grad) for name, p in mixer.named_parameters()} | {"input": given.grad}
            errors = [error(found[name], value) for name, value in backward(d_out.astype(np.float64)).items()]
            worst[ranks, length] = np.max([error(out, expected), *errors])
        mpu.destroy_model_parallel()
    return worst


def test_the_mixer_matches_the_recurrence_on_one_two_and_four_tensor_parallel_ranks():
    """Four groups, so that the gated norm's width must not follow the ranks."""
    for worst in on_ranks(4, worst_errors):
        assert len(worst) == 12
        assert all(value < 2e-5 for value in worst.values()), worst


def layers_by_chunk(pattern):
    args = parse_args(words(job_of(pattern), "--pipeline-model-parallel-size 2"))
    mpu.initialize_model_parallel(1, 2, chunks := args.virtual_pipeline_model_parallel_size)
    found = []
    for chunk in range(chunks):
        with mpu.virtual_stage(chunk):
            names = [name.split(".") for name, _ in hybrid(pattern).named_parameters()]
            found.append(sorted({int(name[2]) for name in names if name[1] == "layers"}))
    return found


def test_segments_are_assigned_to_ranks_round_robin():
    assert on_ranks(2, layers_by_chunk, "M-M|*|-|MM") == [[[0, 1, 2], [4]], [[3], [5, 6]]]


def test_stages_may_begin_with_any_kind_or_be_empty():
    """With dropout, packed documents and recomputation, as in one process."""
    patterns = "M*M|-", "-*|M", "|M*", "M*|", "M||*|-M", "M*-M"
    layout = "--pipeline-model-parallel-size 2 --recompute-granularity full --recompute-method uniform"
    jobs = [words(job_of(pattern), "--reset-attention-mask") for pattern in patterns]
    comparisons = [Comparison(script_of("mamba"), job, f"{layout} --recompute-num-layers 2") for job in jobs]
    assert compare_layouts(comparisons, 2) == [[]] * len(patterns)
