"""One seed gives one run, whatever the process or the layout."""

import hashlib

from support.jobs import TINY, curve, train, words
from support.mixers import hybrid
from support.ranks import needs_mpi, on_ranks

import megac
from megac import mpu

HYBRID = "--hybrid-layer-pattern M* --mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2 --bf16"


def initial_weights(ranks):
    mpu.initialize_model_parallel(ranks)
    megac.manual_seed(7)
    weights = hybrid("M*-", make_vocab_size_divisible_by=1).state_dict()
    mpu.destroy_model_parallel()
    return {name: hashlib.sha256(value.tobytes()).hexdigest() for name, value in weights.items()}


def test_a_hybrid_job_repeats_bit_for_bit(device):
    """Pitfall 16: fused attention and Mamba, with dropout."""
    base = words(TINY, HYBRID, "--train-iters 2 --global-batch-size 2 --device", device)
    first, again, other = (curve(train(f"--seed {seed}", family="mamba", base=base).history) for seed in (1, 1, 2))
    assert first == again != other


@needs_mpi
def test_initial_weights_do_not_depend_on_the_tensor_ranks():
    """Pitfall 16: one tensor rank against two."""
    assert on_ranks(2, initial_weights, 2)[0] == initial_weights(1)
