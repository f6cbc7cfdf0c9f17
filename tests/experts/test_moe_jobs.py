"""Jobs with experts: their flags, resuming, what they log, and the example script."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import TINY, curve, example, train, words
from support.simulator import needs_simulator, take_counts

import megac
from megac import InputError, cli
from megac.commands.pretrain import script_of
from megac.flags import build_parser, parse_args
from megac.model.layer_spec import symbols_by_layer

SPARSE = "--num-experts 8 --moe-ffn-hidden-size 16"
BIASED = f"{SPARSE} --moe-router-score-function sigmoid --moe-router-enable-expert-bias"
BALANCED = f"""{BIASED} --moe-router-load-balancing-type aux_loss seq_aux_loss global_aux_loss
    --moe-aux-loss-coeff 0.1 0.2 0.3 --moe-z-loss-coeff 0.01 --moe-input-jitter-eps 0.1"""
LOSSES = ("load_balancing_loss", "seq_load_balancing_loss", "global_load_balancing_loss", "z_loss")
KEYS = ("iteration", "lm loss", "grad norm", "expert load", *LOSSES)
FAMILIES = {
    "gpt": "--moe-layer-freq [0,1] --fp16 --initial-loss-scale 64",
    "glm": "--seq-length 64 --max-position-embeddings 64 --length-per-sample 48 --deepnorm",
    "mamba": "--mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2 --hybrid-layer-pattern ME --bf16",
}


def parse(*flags, **keywords):
    return parse_args(words(TINY, *flags), **keywords)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_resumed_job_gives_the_same_bits(family, tmp_path):
    flags = words(BALANCED, FAMILIES[family], "--moe-router-bias-update-rate 0.002")
    model, history = train(flags, "--save", tmp_path, "--save-interval 2", family=family)
    resumed, later = train(flags, "--load", tmp_path, "--ckpt-step 2", family=family)
    assert curve(later, KEYS) == curve(history, KEYS)[2:] and None not in curve(later, KEYS)[0]
    state = model.state_dict()
    assert state["decoder.layers.1.mlp.router.expert_bias"].any()
    for other in (resumed, megac.load(tmp_path)):
        assert all(value.tobytes() == state[name].tobytes() for name, value in other.state_dict().items())


def test_a_checkpoint_gives_its_routing_and_refuses_another(tmp_path):
    train(BIASED, "--moe-layer-freq 2 --moe-aux-loss-coeff 0.1 --train-iters 1 --save", tmp_path)
    inherited = parse("--use-checkpoint-args --moe-z-loss-coeff 0.2 --moe-layer-freq [1,0] --load", tmp_path)
    config = inherited.model_config
    assert (inherited.num_experts, config.balance_losses, config.moe_z_loss_coeff) == (8, {"aux_loss": 0.1}, 0.2)
    with pytest.raises(InputError, match="moe_router_topk"):
        train(BIASED, "--moe-layer-freq 2 --moe-router-topk 3 --finetune --load", tmp_path)
    with pytest.raises(InputError, match="num_experts"):
        train("--finetune --load", tmp_path)
    with pytest.raises(SystemExit, match="no Hugging Face architecture"):
        cli.main(["export", str(tmp_path), str(tmp_path / "exported")])


def events_in(folder):
    from tensorboardX.proto.event_pb2 import Event

    data, at = next(folder.iterdir()).read_bytes(), 0
    while at < len(data):
        (size,) = struct.unpack_from("Q", data, at)
        yield Event.FromString(data[at + 12 : at + 12 + size])
        at += size + 16


def test_the_load_and_each_layers_losses_are_logged_and_plotted(tmp_path, capsys):
    files = "--metrics-file", tmp_path / "metrics", "--tensorboard-dir", tmp_path / "board"
    flags = "--moe-per-layer-logging --moe-expert-capacity-factor 1 --train-iters 2 --eval-iters 1"
    history = train(BALANCED, flags, *files).history
    record, log = json.loads((tmp_path / "metrics").read_text().splitlines()[-1]), capsys.readouterr().out
    loads = record["expert load"]
    assert record == history[-1] and list(loads) == ["0", "1"]
    assert record["dropped tokens"] == 1 - sum(map(sum, loads.values())) / (2 * 4 * 16 * 2) > 0
    assert record["max expert load"] == max(8 * max(load) / sum(load) for load in loads.values())
    assert f"max expert load: {record['max expert load']:.2f} | dropped tokens: {record['dropped tokens']:.2%}" in log
    assert f"layer 1: {' '.join(map(str, loads['1']))}\n" in log
    assert history.evaluations[0].keys() == {"iteration", "split", "lm loss"}
    board = {value.tag: value for event in events_in(tmp_path / "board") for value in event.summary.value}
    assert list(board["moe/expert_load_layer_1"].histo.bucket) == loads["1"]
    for name in LOSSES:
        by_layer = [board[f"moe/{name}_layer_{layer}"].simple_value for layer in range(2)]
        assert by_layer[0] != by_layer[1] and sum(by_layer) / 2 == pytest.approx(record[name])
    for figure in (history.plot("expert load"), history.plot_expert_load(layer=1)):
        assert figure.axes[0].images[0].get_array()[1].tolist() == [8 * n / sum(loads["1"]) for n in loads["1"]]
    with pytest.raises(KeyError, match="layer 2 has no experts"):
        history.plot_expert_load(2)


def test_a_diverged_step_is_rerun_with_the_bias_that_it_had():
    def forward_step(iterator, model):
        output, loss_func = example()["forward_step"](iterator, model)
        return output, lambda losses: loss_func(losses + (losses - losses.detach()).square().sqrt())

    with pytest.raises(InputError, match="A rerun of the step gave the same"):
        train(BALANCED, "--moe-router-bias-update-rate 1", forward_step=forward_step)


@needs_simulator
def test_a_step_waits_for_the_gpu_once(cuda):
    forward_step, waits = example()["forward_step"], []

    def counted(*args):
        waits.append(take_counts().get("waits for kernels", 0))
        return forward_step(*args)

    flags = "--device cuda --num-layers 1 --train-iters 3 --micro-batch-size 1 --global-batch-size 2"
    history = train(BALANCED, flags, "--moe-expert-capacity-factor 1", forward_step=counted).history
    assert waits[3:] == [0, 1, 0] and "expert load" in history[1]


@pytest.mark.parametrize(
    ("freq", "layers"),
    [("1", "EEEE"), ("3", "E--E"), ("([0]*1+[1]*3)", "-EEE"), (" 2*([1] + [0])", "E-E-"), ("[0,0,1,0]", "--E-")],
)
def test_the_layer_frequency(freq, layers):
    config = parse(SPARSE, "--num-layers 4 --moe-layer-freq", [freq]).model_config
    assert symbols_by_layer(config) == [f"*{kind}" for kind in layers]


@pytest.mark.parametrize(
    "freq",
    ["0", "-1", "[]", "[2,1]", "[[1]]", "[1]*10**9", "[1]*9999999999", "len('a')", "[1", "[1]+" * 9999 + "[1]"],
    ids=lambda freq: freq[:16],
)
def test_a_layer_frequency_is_not_run_as_code(freq):
    with pytest.raises(InputError, match="expected a number above 0, or a 0 or 1 for each layer"):
        parse(SPARSE, [f"--moe-layer-freq={freq}"])


GROUPS = "--moe-router-num-groups 4 --moe-router-group-topk"
CONTRADICTIONS = {
    "--moe-router-topk 9": "--moe-router-topk 9 is more than --num-experts 8",
    "--moe-router-topk 1": "--moe-router-topk 1 needs --moe-router-pre-softmax",
    "--num-experts 4096": "--num-experts is 4096, and the limit is 2048",
    "--moe-router-enable-expert-bias": "needs --moe-router-score-function sigmoid",
    "--moe-router-norm-topk-prob true": "--moe-router-pre-softmax decides",
    "--moe-apply-probs-on-input": "needs --moe-router-topk 1, not 2",
    "--moe-shared-expert-gate": "needs --moe-shared-expert-intermediate-size",
    "--moe-router-num-groups 2": "needs --moe-router-group-topk",
    "--moe-router-group-topk 2": "needs --moe-router-num-groups",
    f"{GROUPS} 1 --num-experts 6": "6 does not divide by --moe-router-num-groups 4",
    f"{GROUPS} 5": "5 is more than --moe-router-num-groups 4",
    f"{GROUPS} 3": "3 is more than --moe-router-topk 2",
    f"{GROUPS} 1 --moe-router-topk 3": "3 is more than the experts in --moe-router-group-topk 1",
    f"{GROUPS} 1 --moe-router-group-score-topk 3": "3 is more than the 2 experts of a group",
    "--moe-aux-loss-coeff 1 2": "as many entries, not 1 and 2",
    "--moe-router-load-balancing-type aux_loss aux_loss": "aux_loss twice",
    "--moe-router-load-balancing-type quantile_balancing": "invalid choice: 'quantile_balancing'",
    "--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0.1": "does not work with a balance loss",
    "--moe-router-load-balancing-type sinkhorn --moe-router-score-function sigmoid": "another router than Sinkhorn",
    "--moe-expert-capacity-factor 0": "would drop every token",
    "--moe-layer-freq [1,0,1]": "3 entries, but --num-layers is 2",
    "--moe-layer-freq [0,0]": "at least one 1",
    "--hybrid-layer-pattern=-*": "has no E",
    "--hybrid-layer-pattern E* --moe-layer-freq 2": "--moe-layer-freq is not for hybrids",
    "--hybrid-layer-pattern E* --num-experts 0": "--num-experts must be given",
    "--moe-ffn-hidden-size 7 --tensor-model-parallel-size 2": "--moe-ffn-hidden-size 7 does not divide",
    "--moe-expert-rank-capacity-factor 1": "--moe-expert-rank-capacity-factor is refused",
}


@pytest.mark.parametrize("flags", CONTRADICTIONS)
def test_a_contradiction_is_one_line(flags):
    with pytest.raises(InputError, match=CONTRADICTIONS[flags]) as refusal:
        parse(SPARSE, flags, world_size=2)
    assert "\n" not in str(refusal.value)


def test_each_flag_changes_the_job_or_is_listed_as_having_no_effect():
    sigmoid, shared = "--moe-router-score-function sigmoid", "--moe-shared-expert-intermediate-size 8"
    top_1, biased = f"{sigmoid} --moe-router-topk 1", f"{sigmoid} --moe-router-enable-expert-bias"
    capacity, balanced = "--moe-expert-capacity-factor 0.5", "--moe-aux-loss-coeff 1"
    jobs = f"""
        --moe-router-topk 2, --num-experts 4, --moe-ffn-hidden-size 8, --moe-layer-freq 2, --moe-latent-size 8,
        {shared}, {shared} --moe-shared-expert-gate, {sigmoid},
        {top_1}, {top_1} --moe-apply-probs-on-input, {biased},
        {sigmoid} --moe-router-norm-topk-prob false, {biased} --moe-router-bias-update-rate 1, --moe-router-pre-softmax,
        --moe-router-topk-scaling-factor 2, {GROUPS} 1, {GROUPS} 1 --moe-router-group-score-topk 1, {balanced},
        {balanced} --moe-router-load-balancing-type seq_aux_loss, --moe-z-loss-coeff 1, {capacity},
        {capacity} --moe-token-drop-policy position, --moe-input-jitter-eps 0.5, --moe-router-force-load-balancing,
        --moe-router-force-biased 1, --moe-router-force-biased -1""".split(",")
    titles = ("Mixture of experts", "Routing")
    assert {name for name, flag in build_parser().flags.items() if flag.group in titles} <= set(words(*jobs))
    assert len({repr(curve(train(SPARSE, job, "--train-iters 2").history)) for job in jobs}) == len(jobs)
    idle = ["--ffn-hidden-size 8", "--moe-router-bias-update-rate 1", "--moe-token-drop-policy position"]
    idle += ["--moe-router-load-balancing-type seq_aux_loss", "--moe-router-dtype fp32", "--moe-grouped-gemm"]
    listed = {entry.split()[0] for entry in parse(SPARSE, *idle).ignored_flags}
    assert listed == {flags.split()[0] for flags in idle}


@pytest.mark.long
def test_the_example_script_trains_and_generates(tmp_path):
    command = ["bash", script_of("gpt").with_name("pretrain_moe_laptop.sh"), "--train-iters=40", "--log-interval=20"]
    environment = os.environ | {"OUT": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["MEGAC_CUDA_LIBRARY"] = str(tmp_path / "none")
    said = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    first, *_, last = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert last["lm loss"] < first["lm loss"] - 2 and b"tokens per expert, layer 2" in said and b"\ndef " in said
