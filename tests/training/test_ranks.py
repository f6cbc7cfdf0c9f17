"""Jobs on two ranks: the checks between the ranks, and results that must not depend on the layout."""

import hashlib
import os

import numpy as np
import pytest
from support.jobs import DATA, MEGATRON, curve, example, train, words
from support.mixers import hybrid
from support.ranks import needs_mpi, on_ranks

import megac
from megac import InputError, mpu

GPT = example()
IN_SAMPLES = "--train-iters 0 --train-samples 19"  # the last batch has fewer micro-batches than there are stages
DIFFERENCES = {
    "--lr 1": "--lr is 0.01 on rank 0 and 1.0 on rank 1",
    "--num-layers 3": "--num-layers is 2 on rank 0",
    "--tensor-model-parallel-size 2": "--tensor-model-parallel-size is 1 on rank 0",
    "--train-iters 2": "--train-iters is 4",
    "--split 50,25,25": "--split is",
}


def initial_weights(ranks):
    mpu.initialize_model_parallel(ranks)
    megac.manual_seed(7)
    weights = hybrid("M*-", make_vocab_size_divisible_by=1).state_dict()
    mpu.destroy_model_parallel()
    return {name: hashlib.sha256(value.tobytes()).hexdigest() for name, value in weights.items()}


def jobs_on_two_ranks(folder):
    is_second = os.environ["RANK"] == "1"

    def refusal(*flags, **replaced):
        with pytest.raises(InputError) as caught:
            train(*flags, **replaced)
        return str(caught.value)

    def drifting(iterator, model):
        with megac.no_grad():
            if is_second and model.training and megac.get_args().curr_iteration == 2:
                next(iter(model.parameters())).fill_(0)
        return GPT["forward_step"](iterator, model)

    for flags, message in DIFFERENCES.items():
        assert message in refusal(flags * is_second)
    mounted = folder / f"node-{is_second}"
    mounted.symlink_to(MEGATRON)
    paths = words("--data-path", mounted / "corpus_text_document", "--vocab-file", mounted / "vocab.json")
    assert curve(train(paths).history) == curve(train().history)
    assert "the fingerprint of the training set is" in refusal(DATA[:2], [DATA[1]] * is_second, "--split 1,0,0")
    assert "--data-path is" in refusal(paths, train_valid_test_datasets_provider=lambda _: ([{}] * 99, None, None))
    check = "--check-weight-hash-across-dp-replicas-interval 2"
    assert "ranks 0 and 1 differ after iteration 4" in refusal(check, "--global-batch-size 4", forward_step=drifting)
    for stage in (0, 3):
        train(check, "--bf16 --zero-stage", stage, "--local-rank", int(is_second), "--save", folder / str(stage))
    assert "does not resume" in refusal("--save", folder / "0")
    interleaved = "--pipeline-model-parallel-size 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
    uneven = "--global-batch-size 6 --microbatch-group-size-per-virtual-pipeline-stage 3"
    return curve(train(interleaved, uneven, IN_SAMPLES).history, ["lm loss"]), initial_weights(2)


@needs_mpi
def test_ranks_compare_their_flags_and_weights_and_match_a_single_rank(tmp_path):
    """The initial weights are the same at tensor-parallel sizes 1 and 2. The checks share one launch."""
    (interleaved, weights), _ = on_ranks(2, jobs_on_two_ranks, tmp_path)
    plain = curve(train("--num-layers 4 --global-batch-size 6", IN_SAMPLES).history, ["lm loss"])
    np.testing.assert_allclose(interleaved, plain, rtol=1e-5)
    assert weights == initial_weights(1)
