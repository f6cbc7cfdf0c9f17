"""Each optimizer under parallel layouts, against one process.

A parallel job resumes the one-process job's first checkpoint and saves after the last step. So the comparison covers
resharding in both directions, and every optimizer state.
"""

import numpy as np
import pytest
from support.models import tiny_gpt
from support.optimizers import PythonAdamW, RowNormalized, last_tensors, muon_update, relative_error, train_with
from support.ranks import needs_mpi, on_ranks

import megac
from megac import _C, mpu, nn, optim
from megac.nn.split import Split
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear

pytestmark = needs_mpi

# With a large eps, Adam does not magnify the rounding errors of gradients that should be zero.
BASE = "--micro-batch-size 1 --train-iters 3 --adam-eps 1e-3 --weight-decay 0.1 --clip-grad 0.5"
MUON = "--optimizer muon --muon-fp32-matmul-prec high --muon-extra-scale-factor 0.2"
GQA = "--group-query-attention --num-query-groups 2 --swiglu"
HYBRID = "--num-layers 2 --hybrid-layer-pattern M* --mamba-head-dim 8 --mamba-state-dim 4 --mamba-num-groups 2"
MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype"
TP2, TP4, PP2 = "--tensor-model-parallel-size 2", "--tensor-model-parallel-size 4", "--pipeline-model-parallel-size 2"
DISTRIBUTED = "--muon-tp-mode distributed"
# By name: the provider, the flags and the layouts on 4 ranks. With GQA, TP4 has more ranks than query groups.
JOBS = {
    "muon": (
        None,
        f"{MUON} {GQA} --muon-nesterov --decoupled-lr 0.02 --num-layers 4",
        [
            "--zero-stage 1",
            f"{TP2} --sequence-parallel --zero-stage 2",
            f"{TP2} {DISTRIBUTED} --zero-stage 3",
            f"{PP2} --num-layers-per-virtual-pipeline-stage 1 --zero-stage 3",
            f"{TP4} {DISTRIBUTED}",
        ],
    ),
    "muon unsplit": (None, f"{MUON} {GQA} --muon-no-split-qkv", [TP4, f"{TP2} {PP2} {DISTRIBUTED}"]),
    "muon hybrid": (None, f"{MUON} {HYBRID}", [f"{TP2} --zero-stage 3"]),
    "muon experts": (None, f"{MUON} --num-experts 4 --swiglu", [f"{TP2} --sequence-parallel --zero-stage 2"]),
    "muon on gpus": (None, f"{MUON} --num-layers 1", [f"{TP2} {DISTRIBUTED} --zero-stage 2 --device cuda"]),
    "bf16 moments": (None, f"{MOMENTS} bf16 {GQA}", [TP4, f"{TP2} --zero-stage 2"]),
    "fp8 moments": (None, f"{MOMENTS} fp8", [f"{PP2} --zero-stage 3"]),
    "elementwise": (PythonAdamW, GQA, [f"{TP2} --zero-stage 1", f"{PP2} --zero-stage 3"]),
    "whole": (RowNormalized, GQA, [TP4, f"{TP2} --zero-stage 3", f"{PP2} --zero-stage 2"]),
}
QUICK = [("muon", 2), ("muon", 4), ("bf16 moments", 1), ("whole", 1)]
ON_GPUS = ("muon on gpus", 0)
# Rounding keeps these from matching one process closely, but replicas must stay equal, and resuming exact.
LOWEST = f"""--bf16 --use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8
    {GQA} --check-weight-hash-across-dp-replicas-interval 1"""
LOWEST_LAYOUTS = [f"{TP2} --zero-stage 1 --main-params-dtype fp16", f"{PP2} --zero-stage 3 --optimizer muon", TP4]


def run(name, *flags):
    provider, own, _ = JOBS[name]
    history = train_with(provider, BASE, own, *flags, family="mamba" if "hybrid" in name else "gpt").history
    return [record["grad norm"] for record in history]


def train_layouts(folder, cases):
    norms = {}
    for name, number in cases:
        resume = "--ckpt-step 1 --load", folder / name, "--save", folder / f"{name}-{number}"
        norms[name, number] = run(name, JOBS[name][2][number], *resume)
    return norms


def compare_with_one_process(folder, cases, norms, found_norms):
    for name, number in cases:
        assert found_norms[name, number] == pytest.approx(norms[name][1:], rel=1e-4), (name, number)
        start = megac.checkpoint.find(folder / name, 1).tensors()
        expected, found = last_tensors(folder / name), last_tensors(folder / f"{name}-{number}")
        assert found.keys() == expected.keys()
        for key, values in expected.items():
            # Independent rounding would differ by about 3e-3 in bf16, and 5e-2 in FP8.
            assert relative_error(found[key], values, start[key][...] if key in start else 0) < 1e-3, (
                name,
                number,
                key,
            )


def train_one_process(folder, cases):
    return {name: run(name, "--save-interval 1 --save", folder / name) for name in dict(cases)}


def interrupt_and_resume(folder, jobs):
    for number, flags in enumerate(jobs):
        whole, resumed = folder / f"whole-{number}", folder / f"resumed-{number}"
        train_with(None, BASE, LOWEST, flags, "--save-interval 2 --save", whole)
        train_with(None, BASE, LOWEST, flags, "--ckpt-step 2 --load", whole, "--save", resumed)


def one_muon_step(layer, grad, weight=None, **options):
    weight = layer.weight if weight is None else weight
    optimizer = optim.Muon(nn.ModuleList([layer]), 1, weight_decay=0, fp32_matmul_prec="high", **options)
    before = weight.gather()
    optimizer.finish_grad_sync()
    optimizer.write(weight, "grad", weight.shard(grad.astype(np.float32)))
    optimizer.step()
    return before - weight.gather()


GRADS = np.random.default_rng(0).normal(size=(6, 16, 24))


def muon_on_shards():
    mpu.initialize_model_parallel(2)
    layers = {"rows": ColumnParallelLinear(24, 16, False), "columns": RowParallelLinear(24, 16, False)}
    found = {name: one_muon_step(layer, GRADS[0], tp_mode="blockwise") for name, layer in layers.items()}
    attention = tiny_gpt(hidden_size=24, num_query_groups=2, kv_channels=2).decoder.layers[0].self_attention
    found["qkv"] = one_muon_step(attention, GRADS[0], attention.linear_qkv.weight, tp_mode="blockwise")
    for axis, mode in (0, "duplicated"), (1, "distributed"), (2, "duplicated"):
        stack, split = nn.Module(), Split.evenly(axis, (GRADS.shape[axis] // 3,) * 3 if axis != 1 else (8, 8), 2)
        stack.weight = nn.Parameter.described(GRADS.shape, nn.init.zeros_, split=split)
        stack.weight.name = "experts.weight"
        found[axis] = one_muon_step(stack, GRADS, tp_mode=mode, zero_stage=2)
    mpu.destroy_model_parallel()
    return found


def shared_kv_head():
    """Two ranks hold each KV head, beside queries whose gradients differ by far more than FP8's range."""
    mpu.initialize_model_parallel(4)
    bias = nn.Parameter.described((64,), nn.init.zeros_, split=Split.by_heads(4, 2, 8, 4))
    optimizer = optim.AdamW([bias], precision=optim.Precision(exp_avg="fp8", exp_avg_sq="fp8"))
    bias.grad = megac.tensor([1e6 ** mpu.get_tensor_model_parallel_rank()] * 8 + [0.3] * 16)
    optimizer.step()
    mpu.destroy_model_parallel()
    return bias.numpy()[8:]


def flops_of_a_step():
    mpu.initialize_model_parallel()
    found = []
    for stage in 0, 1:
        optimizer = optim.Muon(nn.ModuleList(nn.Linear(32, 32) for _ in range(8)), zero_stage=stage)
        _C.start_profile()
        optimizer.step()
        found.append(sum(flops for _, _, _, flops, *_ in _C.stop_profile()[1:]))
    mpu.destroy_model_parallel()
    return found


def run_quick_cases(folder):
    norms = train_layouts(folder, QUICK)
    return {"norms": norms, "shards": muon_on_shards(), "flops": flops_of_a_step(), "kv": shared_kv_head()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    return folder, train_one_process(folder, QUICK), on_ranks(4, run_quick_cases, folder)


def test_layouts_give_the_one_process_update(results):
    """Megatron has miscounted the gradient norm under its layer-wise optimizer, and skipped the QKV split in some
    layouts, such as those with more ranks than query groups."""
    folder, norms, ranks = results
    compare_with_one_process(folder, QUICK, norms, ranks[0]["norms"])


@pytest.mark.long
def test_all_other_layouts_give_the_one_process_update(tmp_path):
    cases = [(name, number) for name, job in JOBS.items() for number in range(len(job[2]))]
    cases = [case for case in cases if case not in (*QUICK, ON_GPUS)]
    norms = train_one_process(tmp_path, cases)
    compare_with_one_process(tmp_path, cases, norms, on_ranks(4, train_layouts, tmp_path, cases)[0])


@pytest.mark.long
def test_muon_over_nccl_gives_the_one_process_update(cuda, tmp_path):
    norms = train_one_process(tmp_path, [ON_GPUS])
    compare_with_one_process(tmp_path, [ON_GPUS], norms, on_ranks(4, train_layouts, tmp_path, [ON_GPUS])[0])


@pytest.mark.long
def test_resuming_in_the_lowest_precision_is_bit_identical(tmp_path):
    on_ranks(4, interrupt_and_resume, tmp_path, LOWEST_LAYOUTS)
    for number in range(len(LOWEST_LAYOUTS)):
        resumed, whole = (last_tensors(tmp_path / f"{name}-{number}") for name in ("resumed", "whole"))
        assert whole
        np.testing.assert_equal(resumed, whole)


def test_ranks_that_share_a_kv_head_round_its_moments_alike(results):
    first, second, *_ = (rank["kv"] for rank in results[2])
    np.testing.assert_array_equal(first, second)


def test_blockwise_mode_orthogonalizes_each_shard_alone(results):
    for axis, name in enumerate(("rows", "columns")):
        expected = np.concatenate(list(map(muon_update, np.split(GRADS[0], 2, axis))), axis)
        assert relative_error(results[2][0]["shards"][name], expected) < 1e-4
    expected = np.concatenate(list(map(muon_update, np.split(GRADS[0], [4, 6, 8, 12, 14]))))  # each rank's Q, K and V
    assert relative_error(results[2][0]["shards"]["qkv"], expected) < 1e-4


@pytest.mark.parametrize("axis", range(3))
def test_stacked_experts_may_be_split_along_any_axis(results, axis):
    assert relative_error(results[2][0]["shards"][axis], np.stack(list(map(muon_update, GRADS)))) < 1e-4


def test_under_zero_the_ranks_share_the_newton_schulz_iterations(results):
    for rank in results[2]:
        assert rank["flops"] == [8 * 5 * 6 * 32**3, 2 * 5 * 6 * 32**3]
