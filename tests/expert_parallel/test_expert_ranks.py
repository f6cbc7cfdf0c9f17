"""Expert parallelism through the Python API: Megatron's step, uneven ranks, repeatability, checkpoints and memory."""

import copy
import tracemalloc
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from support.jobs import curve, train
from support.megatron_steps import (
    assert_all_close,
    load_fixture,
    recorded_config,
    recorded_model,
    run_recorded_step,
    tensors_in,
)
from support.ranks import needs_mpi, on_ranks

import megac
from megac import _C, checkpoint, mpu, optim
from megac.model import GPTModel

pytestmark = needs_mpi
MODEL, DISPATCHERS = load_fixture("softmax_model"), ("allgather", "alltoall")
FC1 = "decoder.layers.0.mlp.experts.linear_fc1.weight"


@contextmanager
def layout(tensor=1, expert=1, expert_tensor=None):
    mpu.initialize_model_parallel(tensor, expert_model_parallel_size=expert, expert_tensor_parallel_size=expert_tensor)
    yield
    mpu.destroy_model_parallel()


def new_model(**settings):
    megac.manual_seed(1)
    return GPTModel(recorded_config(MODEL, **settings))


def megatron_step(dispatcher, global_coefficient):
    settings = {"moe_token_dispatcher_type": dispatcher, "moe_aux_loss_coeff": (0.1, global_coefficient)}
    return run_recorded_step(recorded_model(MODEL, **settings), MODEL)


# The real tokens of the two ranks' samples. Rank 1's is also shorter.
LENGTHS = [(8, 3), (0, 5), (1, 0), (0, 0)]


def uneven_gradients(dispatcher="allgather", **settings):
    """With a bias that sends all tokens to the first experts, so that in the second pass rank 1 receives nothing."""
    sigmoid = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True, "moe_z_loss_coeff": 0}
    model = new_model(moe_token_dispatcher_type=dispatcher, moe_aux_loss_coeff=(0, 0), **sigmoid, **settings)
    optimizer, replicas = optim.SGD(model), mpu.get_data_parallel_group()
    for bias in (0, 10):
        model.decoder.layers[0].mlp.router.expert_bias[: model.config.moe_router_topk] = bias
        for lengths in LENGTHS:
            for sample in range(replicas.rank, 2, replicas.size):
                tokens = MODEL["tokens"][0, sample : sample + 1, : 8 - 2 * sample]
                keep = np.arange(tokens.size)[None] < lengths[sample]
                (model(tokens, None, keep, tokens) * megac.tensor(keep)).sum().backward()
    return {name: p.gather(optimizer.read(p, "grad")) for name, p in model.named_parameters()}


def rows_received():
    """Returns the ids of this rank's tokens, and those that its experts are given."""
    model, seen = new_model(moe_token_dispatcher_type="alltoall"), {}
    layer = model.decoder.layers[0].mlp
    routing, forward = layer.router.routing, layer.experts.forward
    layer.router.routing = lambda *args: seen.setdefault("routed", routing(*args))
    layer.experts.forward = lambda x, ids, weights: forward(x, seen.setdefault("received", ids), weights)
    with megac.no_grad():
        model.eval()(MODEL["tokens"][mpu.get_world_group().rank])
    return seen["routed"][1].numpy(), seen["received"].numpy()


class Normalized(optim.CustomOptimizer):
    def update_parameter(self, weight, grad, state, group):
        return weight - grad / grad.abs().amax()


def updates_from_given_gradients():
    """Stochastic rounding and a user's update of a whole tensor must see the same stack under any layout."""
    rounding = optim.Precision(exp_avg="bf16", exp_avg_sq="bf16")
    results = []
    for make, state in (
        (partial(optim.AdamW, precision=rounding), "exp_avg"),
        (partial(Normalized, defaults={"lr": 1}), "master"),
    ):
        layer = new_model(params_dtype=megac.bfloat16, add_bias_linear=True).decoder.layers[0].mlp
        experts = list(layer.experts.parameters())
        optimizer = make(layer.experts)
        for p in experts:
            gradient = p.shard(np.random.default_rng(0).normal(size=p.whole_shape).astype(np.float32))
            is_counted = p.split or not mpu.get_expert_tensor_parallel_rank()
            (p.float() * gradient * bool(is_counted)).sum().backward()
        optimizer.step()
        results.append([p.gather(optimizer.read(p, state)) for p in experts])
    return results


def gradients_with_frozen_experts():
    model = new_model(moe_token_dispatcher_type="alltoall", moe_aux_loss_coeff=(0.1, 0))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = ".router." in name
    optimizer, replicas = optim.SGD(model, zero_stage=3), mpu.get_data_parallel_group()
    for tokens in MODEL["tokens"][replicas.rank : 2 : replicas.size]:
        model(tokens, labels=tokens).mean().backward()
    return {p.name: optimizer.read(p, "grad").numpy() for p in optimizer.parameters}


def peak_bytes_of(action):
    """In megac's allocator and NumPy's together, above what was there before."""
    before = _C.memory_stats()["allocated"]
    _C.reset_peak_memory()
    tracemalloc.start()
    result = action()
    in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, _C.memory_stats()["max_allocated"] - before, in_numpy


WIDE = {"num_experts": 16, "moe_ffn_hidden_size": 4096, "num_layers": 1}


def peaks_over_one_stack(folder):
    """Each figure is what comes on top of the rank's own weights, over the size of all experts' linear_fc1."""
    model = new_model(**WIDE)
    own, stack = sum(4 * p.local_size for p in model.parameters()), 4 * dict(model.named_parameters())[FC1].whole_size
    _, *initializing = peak_bytes_of(lambda: [p._materialize() for p in model.parameters()])
    _, *saving = peak_bytes_of(lambda: checkpoint.save(folder, 1, model))
    saved, model = checkpoint.find(folder), new_model(**WIDE)
    _, *loading = peak_bytes_of(lambda: saved.load_weights(model))
    return np.array([initializing[0] - own, initializing[1], *saving, loading[0] - own, loading[1]]) / stack


def on_two_ranks(folder):
    results = {}
    with layout(expert=2):
        results["megatron"] = [megatron_step(each, 0.2 / 2) for each in DISPATCHERS]
        results["uneven"] = [uneven_gradients(each) for each in DISPATCHERS]
        results["rows"], results["initial"] = rows_received(), [new_model().state_dict()]
        results["updates"], results["frozen"] = updates_from_given_gradients(), gradients_with_frozen_experts()
        results["peaks"] = peaks_over_one_stack(folder / "wide")
        results["getters"] = mpu.get_expert_model_parallel_rank(), mpu.get_expert_model_parallel_world_size()
        with pytest.raises(megac.InputError, match="generation needs an expert_model_parallel_size of 1"):
            megac.generate(new_model().eval(), [[1, 2]], 2)
        with pytest.raises(megac.InputError, match="num_experts 5 does not divide among 2 expert-parallel ranks"):
            new_model(num_experts=5)
    with layout(expert_tensor=2):
        results["uneven"].append(uneven_gradients())
        results["initial"].append(new_model().state_dict())
    with layout(2, 2, 1):
        finished = new_model()
        results["uneven"] += [uneven_gradients("alltoall"), uneven_gradients(sequence_parallel=True)]
    results["initial"].append(finished.state_dict())  # without the layout's groups, as after `pretrain`
    with pytest.raises(RuntimeError, match="is divided among 2 ranks, but EXPERT now has 1"):
        copy.deepcopy(dict(finished.named_parameters())[FC1]).gather()
    return results | {"jobs": jobs_on_two_ranks(folder)}


JOB = """--num-experts 4 --moe-ffn-hidden-size 32 --moe-aux-loss-coeff 0.1 --micro-batch-size 1 --global-batch-size 2
    --num-layers 1 --lr 1e-3 --adam-eps 1e-3 --swiglu"""
EP = "--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def job(*flags):
    _, history = train(JOB, *flags)
    return curve(history), history.evaluations


def jobs_on_two_ranks(folder):
    evaluated = "--eval-iters 1 --eval-interval 4"
    return {
        "plain": job(EP, evaluated, "--save-interval 2 --async-save --save", folder / "job"),
        "again": job(EP, evaluated),
        "recomputed": job(EP, evaluated, RECOMPUTED),
        "resumed": job(EP, evaluated, "--ckpt-step 2 --load", folder / "job"),
        "resharded": job("--expert-tensor-parallel-size 2 --zero-stage 1 --ckpt-step 2 --load", folder / "job"),
        "from one": job(EP, "--ckpt-step 2 --load", folder / "one"),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("experts")


@pytest.fixture(scope="module")
def one_process(folder):
    return job("--eval-iters 1 --eval-interval 4 --save-interval 2 --save", folder / "one")


@pytest.fixture(scope="module")
def ranks(folder, one_process):
    return on_ranks(2, on_two_ranks, folder)


def test_a_step_matches_megatron_whose_expert_gradients_are_not_ep_times_too_large(ranks):
    """Megatron divides global_aux_loss by the data-parallel size, so megac matches it at half the coefficient."""
    recorded = load_fixture("softmax_step_2_ranks")
    for gradients, logged in (step for rank in ranks for step in rank["megatron"]):
        assert_all_close(gradients, tensors_in(recorded, "grad"))
        assert_all_close(logged, tensors_in(recorded, "log"))


def test_ranks_may_send_and_receive_any_number_of_tokens_or_none(ranks):
    expected = uneven_gradients()
    for gradients in (each for rank in ranks for each in rank["uneven"]):
        assert_all_close(gradients, expected)


def test_the_all_to_all_sends_a_token_once_and_only_where_it_is_needed(ranks):
    routed, each = np.concatenate([rank["rows"][0] for rank in ranks]), recorded_config(MODEL).num_experts // 2
    for number, rank in enumerate(ranks):
        own = np.where(routed // each == number, routed, -1)
        np.testing.assert_equal(rank["rows"][1], own[(own >= 0).any(1)])
    assert len(routed) < sum(len(rank["rows"][1]) for rank in ranks) < 2 * len(routed)
    assert [rank["getters"] for rank in ranks] == [(0, 2), (1, 2)]


def test_initial_weights_do_not_depend_on_the_layout(ranks):
    expected = new_model().state_dict()
    np.testing.assert_equal([rank["initial"] for rank in ranks], [[expected] * 3] * 2)
    assert len({expert.tobytes() for expert in expected[FC1]}) == len(expected[FC1])


def test_stochastic_rounding_and_a_users_optimizer_do_not_depend_on_the_layout(ranks):
    np.testing.assert_equal([rank["updates"] for rank in ranks], [updates_from_given_gradients()] * 2)


def with_both_kinds_of_expert_parallelism(folder):
    with layout(expert=2, expert_tensor=2):
        checkpoint.save(folder, 1, new_model(add_bias_linear=True))
        return updates_from_given_gradients(), checkpoint.load(folder).state_dict()


@pytest.mark.long
def test_a_stack_that_is_divided_along_two_axes(tmp_path):
    expected = updates_from_given_gradients(), new_model(add_bias_linear=True).state_dict()
    np.testing.assert_equal(on_ranks(4, with_both_kinds_of_expert_parallelism, tmp_path), [expected] * 4)
    np.testing.assert_equal(checkpoint.load(tmp_path).state_dict(), expected[1])


def test_routers_train_through_frozen_experts(ranks):
    assert_all_close(ranks[1]["frozen"], gradients_with_frozen_experts())


@pytest.mark.usefixtures("ranks")
def test_a_tensor_in_parts_is_sliced_as_a_whole_one(folder):
    stored, whole = checkpoint.find(folder / "wide").tensors()[FC1], new_model(**WIDE).state_dict()[FC1]
    assert len(stored.parts) == 2
    for key in np.s_[...], np.s_[-1], np.s_[9, 3:5], np.s_[5:12:3, :7], np.s_[4:4], np.s_[..., 2], np.s_[8:]:
        np.testing.assert_equal(stored[key], whole[key], strict=True)


def test_no_rank_builds_all_the_experts(ranks, folder):
    """A rank's own linear_fc1 is 0.5 and its linear_fc2 0.25. All the experts of one linear_fc1 would be 1."""
    assert all(rank["peaks"].max() < 0.8 for rank in ranks), [rank["peaks"] for rank in ranks]
    np.testing.assert_equal(checkpoint.load(folder / "wide").state_dict(), new_model(**WIDE).state_dict())


def test_reruns_recomputation_and_resuming_are_bit_identical(ranks):
    jobs = ranks[0]["jobs"]
    assert jobs["plain"] == jobs["again"] == jobs["recomputed"]
    assert jobs["resumed"] == (jobs["plain"][0][2:], jobs["plain"][1])


def test_a_checkpoint_continues_under_another_layout(ranks, folder, one_process):
    jobs = ranks[0]["jobs"]
    for found, _ in jobs["resharded"], jobs["from one"], job("--ckpt-step 2 --load", folder / "job"):
        np.testing.assert_allclose(found, one_process[0][2:], rtol=1e-5)


def test_evaluation_gives_the_loss_of_one_process(ranks, one_process):
    found, expected = ([each["lm loss"] for each in run[1]] for run in (ranks[0]["jobs"]["plain"], one_process))
    assert expected and found == pytest.approx(expected, rel=1e-5)
