"""Decoding by CUDA graphs: the bits of eager decoding, with one launch and one wait a token."""

import gc
import threading

import numpy as np
import pytest
from support.decoding import FAMILIES, SIZES, prompts_of, small_model
from support.latent import DEEPSEEK
from support.simulator import needs_simulator, take_counts

import megac
from megac import _C, nn
from megac.commands import generate
from megac.generation import Request, complete, cuda_graphs, stream
from megac.model import GPTModel, ModelConfig

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.filterwarnings("error")]
TINY = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}


def assert_same_as_eager(model, requests, **limit):
    """Returns the counts of the run with graphs."""

    def answers(**settings):
        return [(each.tokens, each.beams, each.ending) for each in complete(model, requests, **limit, **settings)]

    expected = answers(cuda_graphs=False)
    assert "cudaGraphLaunch" not in take_counts()
    assert answers() == expected
    return take_counts()


def started(model, count, prompt=(1, 2, 3), **settings):
    """A stream after its first replay, and the list of its tokens so far."""
    tokens = stream(model, Request(list(prompt), count, seed=1, top_logprobs=2), **settings)
    return tokens, [next(tokens) for _ in range(len(prompt) + 3)]


LATENT = DEEPSEEK | {"num_query_groups": None}
EXPERTS = {"num_experts": 4, "moe_expert_capacity_factor": 0.5, "moe_input_jitter_eps": 0.1}
SHARED_EXPERTS = EXPERTS | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
SHARED_EXPERTS |= {"moe_shared_expert_intermediate_size": 16, "moe_shared_expert_gate": True, "moe_latent_size": 16}
MODELS = {family: (family, {}) for family in FAMILIES} | {
    "latent": ("llama", LATENT),
    "latent on tensor cores": ("llama", LATENT | {"kv_lora_rank": 64, "qk_head_dim": 8, "v_head_dim": 8}),
    "experts": ("gpt", EXPERTS),
    "hybrid with shared experts": ("hybrid", SHARED_EXPERTS | {"hybrid_layer_pattern": "M*EE/E"}),
    "trained in FP8": ("llama", {"fp8": "hybrid", "num_query_groups": 4}),
}


@needs_simulator
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("gpt", "llama", "mamba", "glm")])
def test_a_replayed_step_is_one_upload_one_launch_and_one_wait(name, monkeypatch):
    model = small_model(MODELS[name][0], **MODELS[name][1], params_dtype=megac.bfloat16)
    expected = list(stream(model, request := Request([1, 2, 3], 6, seed=1, top_logprobs=2), cuda_graphs=False))
    tokens = stream(model, request)
    found = [next(tokens) for _ in range(len(expected) - 2)]
    monkeypatch.setattr(nn.Module, "__call__", lambda *args: pytest.fail("a layer ran"))
    take_counts()
    found += [next(tokens), next(tokens)]
    counts = take_counts()
    assert found == expected
    assert [counts.pop(name) for name in ("cudaGraphLaunch", "waits for kernels", "cudaMemcpyAsync")] == [2, 2, 4]
    del counts["bytes uploaded"], counts["bytes downloaded"]
    assert counts.pop("kernels in graphs") == sum(counts.values())


@needs_simulator
@pytest.mark.parametrize(("family", "dtype"), [("hybrid", megac.bfloat16), ("glm 2-D learned", megac.float32)], ids=str)
def test_continuous_batching_with_every_kind_of_request(family, dtype):
    """Requests join and leave, in reused slots, so one graph serves different sequences."""
    kinds = {"top_k": 1}, {"top_p": 0.9}, {"beam_width": 2}, {"repetition_penalty": 1.5}, {"top_logprobs": 3}
    prompts = prompts_of(family, [2, 5, 3, 4, 6])
    requests = [Request(prompts[n], 4 + n % 3, seed=n, **kind) for n, kind in enumerate(kinds)]
    counts = assert_same_as_eager(small_model(family, params_dtype=dtype), requests, max_sequences=3)
    assert counts["cudaGraphLaunch"] > counts["cudaStreamBeginCapture"] > 1


@needs_simulator
@pytest.mark.parametrize("name", ["llama", "latent on tensor cores"])
def test_a_text_outgrows_the_rope_table_and_the_splits_of_attention(name):
    model = small_model("llama", **TINY, **MODELS[name][1], params_dtype=megac.bfloat16)
    requests = [Request(prompt, 8, seed=1) for prompt in prompts_of("llama", [124, 3])]
    found = [answer.tokens for answer in complete(model, requests)]  # first, while the table is still small
    assert take_counts()["cudaStreamBeginCapture"] == 2
    assert found == [answer.tokens for answer in complete(model, requests, cuda_graphs=False)]


@pytest.mark.long
@needs_simulator
@pytest.mark.parametrize("name", MODELS)
def test_more_sequences_than_one_graph_holds(name):
    family, settings = MODELS[name]
    requests = [Request(each, 4 + n % 5, seed=n) for n, each in enumerate(prompts_of(family, range(2, 21)))]
    assert assert_same_as_eager(small_model(family, **settings, params_dtype=megac.bfloat16), requests)[
        "cudaGraphLaunch"
    ]


def test_a_stream_follows_weights_that_move_and_train():
    """The optimizer moves the weights into its buckets, and the longer batch replaces RoPE's table."""

    def run(cuda_graphs):
        model = small_model("llama", **TINY)
        tokens, found = started(model, 13, cuda_graphs=cuda_graphs)
        optimizer = megac.optim.AdamW(model, lr=0.1)
        for length in (2, 2, 65):
            found += [next(tokens) for _ in range(3)]
            model(np.ones((1, length), int), labels=np.ones((1, length), int)).mean().backward()
            optimizer.step()
        return found + list(tokens)

    assert run(True) == run(False)


def test_two_streams_share_the_graphs_memory():
    models = small_model("llama", **TINY), small_model("mamba", hidden_size=16)
    expected = [list(stream(model, Request([1, 2], 6, seed=1), cuda_graphs=False)) for model in models]
    together = zip(*(stream(model, Request([1, 2], 6, seed=1)) for model in models), strict=True)
    assert list(map(list, zip(*together, strict=True))) == expected


@needs_simulator
def test_memory_is_bounded_and_returned(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 1)
    model = small_model("gpt", **TINY)
    megac.generate(model, [[1]], 2)
    gc.collect()
    _C.empty_cache()
    before = _C.memory_stats()
    take_counts()
    requests = [Request([1], count, seed=1) for count in (4, 7, 10)]
    counts = assert_same_as_eager(model, requests)
    assert counts["cudaStreamBeginCapture"] == counts["cudaGraphExecDestroy"] == 3
    _C.empty_cache()
    assert [_C.memory_stats()[key] for key in ("allocated", "reserved")] == [before["allocated"], before["reserved"]]


@needs_simulator
def test_without_memory_for_a_graph_decoding_goes_on_eagerly():
    model = small_model("gpt", **TINY)
    megac.generate(model, [[1]], 2)
    gc.collect()
    _C.empty_cache()
    _C.set_memory_limit(_C.memory_stats()["reserved"] + 2**20)  # less than a segment of the graph pool
    try:
        counts = assert_same_as_eager(model, [Request([1], 4, seed=1)])
    finally:
        _C.set_memory_limit(0)
    assert counts["cudaStreamBeginCapture"] and "cudaGraphLaunch" not in counts


class Scaled(nn.Module):
    def __init__(self, scale):
        self._scale = scale

    def forward(self, hidden, batch):
        return hidden + self._scale(hidden, batch) * hidden.sin()


def model_with(scale, **attributes):
    megac.manual_seed(1)
    model = GPTModel(ModelConfig(**SIZES | TINY))
    model.decoder.layers.append(layer := Scaled(scale))
    vars(layer).update(attributes)
    return model


@needs_simulator
def test_a_users_layer_is_captured_only_if_it_says_so():
    requests = [Request([1, 2], 5, seed=1)]
    assert "cudaStreamBeginCapture" not in assert_same_as_eager(model_with(lambda *_: 2), requests)
    by_position = model_with(lambda hidden, batch: batch.positions[0].float().to("cuda")[:, None], capturable=True)
    assert assert_same_as_eager(by_position, requests)["cudaGraphLaunch"] == 3


KEPT = []
NOT_CAPTURABLE = {
    "a wait for the GPU": lambda hidden, batch: megac.tensor(batch.positions.numpy().T / 2),
    "a copy from the host": lambda hidden, batch: megac.tensor([2.0]),
    "outlives it": lambda hidden, batch: KEPT.append(hidden * 2) or 2,
}


@needs_simulator
@pytest.mark.parametrize("cause", NOT_CAPTURABLE)
def test_a_capture_that_fails_warns_and_runs_eagerly(cause):
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{cause}"):
        counts = assert_same_as_eager(model_with(NOT_CAPTURABLE[cause], capturable=True), [Request([1, 2], 5, seed=1)])
    KEPT.clear()
    assert counts["cudaStreamBeginCapture"] == 1 and "cudaGraphLaunch" not in counts


def test_a_profile_sees_each_kernel():
    tokens, _ = started(small_model("gpt", **TINY), 5)
    _C.start_profile()
    next(tokens)
    assert "sample" in [name for name, *_ in _C.stop_profile()]


def test_a_graph_runs_nothing_until_it_is_replayed_and_checks_its_ids():
    table, ids, total = nn.Embedding(4, 8), _C.full((2,), 0, np.int32, "cuda"), megac.zeros(2, 8)
    weights, ones = table.weight.numpy(), megac.ones(8, 8)
    with megac.no_grad():
        graph = _C.CUDAGraph(lambda: total.copy_(total + table(ids) @ ones), ids)  # a GEMM of cuBLASLt's
    assert not total.numpy().any()
    graph.replay(np.int32([3, 1]))
    np.testing.assert_allclose(graph.replay(np.int32([3, 1])).numpy()[:, 0], 2 * weights[[3, 1]].sum(1), atol=1e-5)
    with pytest.raises(IndexError, match=r"token id 4 at position 1 is outside \[0, 4\)"):
        graph.replay(np.int32([0, 4]))
    ones = None
    with pytest.raises(RuntimeError, match="has been freed"):
        graph.replay(np.int32([0, 1]))


def test_another_threads_ops_wait_for_the_capture():
    ids, results = _C.full((1,), 0, np.int32, "cuda"), []
    other = threading.Thread(target=lambda: results.append((megac.ones(2) * 3).tolist()))

    def function():
        other.start()
        other.join(0.05)
        return ids + 1

    graph = _C.CUDAGraph(function, ids)
    other.join()
    assert results == [[3, 3]] and graph.replay(np.int32([4])).tolist() == [5]


@needs_simulator
def test_the_command_has_megatrons_switch(tmp_path, capsys):
    megac.checkpoint.save(tmp_path, 1, small_model("gpt", **TINY))
    launches = []
    for flags in ([], ["--cuda-graph-impl", "none"]):
        take_counts()
        generate.main(["--load", str(tmp_path), "--prompt", "1 2", "--tokens-to-generate", "4", "--ignore-eod", *flags])
        launches.append(take_counts().get("cudaGraphLaunch", 0))
    with_graphs, without = capsys.readouterr().out.splitlines()[-2:]
    assert launches == [2, 0] and with_graphs == without
