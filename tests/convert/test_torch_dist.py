"""Megatron's torch_dist checkpoints: models, the optimizer's state in each of its forms, and resuming."""

import re
import shlex
from functools import cache

import numpy as np
import pytest
from support.checkpoints import assert_same_tensors, run, tensors_in
from support.jobs import MEGATRON, curve, train, words
from support.megatron_steps import assert_close, recorded_weights_and_args
from support.torch_dist import Piece, buckets, flattened, model_space, write

import megac
from megac.convert.architecture import ConfigReader
from megac.convert.megatron_args import config_from_args
from megac.model.models import build_model

SIZES = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "ffn_hidden_size": 8, "padded_vocab_size": 32}
SIZES |= {"position_embedding_type": "rope", "swiglu": True, "qk_layernorm": True}
PLAIN = {"normalization": "RMSNorm", "add_bias_linear": False}
MAMBA = {"mamba_state_dim": 8, "mamba_head_dim": 8, "mamba_num_groups": 2, "mamba_num_heads": 4}
MODELS = {
    "gpt": SIZES | {"position_embedding_type": "learned_absolute", "max_position_embeddings": 8},
    "experts": SIZES | PLAIN | {"num_experts": 2, "mtp_num_layers": 1, "untie_embeddings_and_output_weights": True},
    "hybrid": SIZES | PLAIN | MAMBA | {"num_layers": 4, "num_experts": 2, "hybrid_layer_pattern": "M*ME/M-"},
    # In this one, two norms of a head lie end to end, and equal one norm of the hidden size.
    "wide": SIZES | PLAIN | {"hidden_size": 128},
}
RUN = {"consumed_train_samples": 20, "global_batch_size": 4, "train_iters": 9, "lr": 0.1}
GROUPS = {"optimizer": {"param_groups": [{"step": 4}]}}


def config_of(args):
    return config_from_args(ConfigReader(args, "args"), False, args.get("hybrid_layer_pattern"), None)


@cache
def random_run(kind):
    """Returns bf16 weights and their states. As early in a real run, the weights of the norms round to 1."""
    rng, config = np.random.default_rng(0), config_of(MODELS[kind])
    shapes = {name: value.shape for name, value in build_model(config).state_dict().items()}
    states = {
        state: {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
        for state in ("master", "exp_avg", "exp_avg_sq")
    }
    for name in filter(re.compile(r"norm\.weight$|\.D$").search, shapes):
        states["master"][name] = 1 + states["master"][name] / 10_000
    return config, {name: value.astype(megac.bfloat16) for name, value in states["master"].items()}, states


def optimizer_pieces(states, config, ranks, form):
    for state, tensors in states.items():
        if form == "dp_reshardable":
            yield from buckets(tensors, config, ranks, state.replace("master", "param"))
            continue
        state = state.replace("master", "param" if form == "fully_reshardable" else "fp32_param")
        pieces = model_space(tensors, config, ranks, f"{'chained_0.' * (form == 'plain')}optimizer.state.{state}.")
        yield from flattened(pieces) if form == "fully_sharded_model_space" else pieces


def flat(states):
    return {f"{state}/{name}": value for state, tensors in states.items() for name, value in tensors.items()}


def imported(folder, *flags):
    run("import", folder / "theirs", folder / "ours", *flags)
    return megac.checkpoint.find(folder / "ours")


@pytest.mark.parametrize("name, ranks", [("softmax", 1), ("deepseek", 2)])
def test_experts_latent_attention_and_mtp_give_megatrons_losses(tmp_path, name, ranks):
    weights, args, fixture = recorded_weights_and_args(name)
    args |= {"swiglu": True}
    write(tmp_path / "theirs", model_space(weights, config_of(args), ranks), args, common_file=ranks == 1)
    assert imported(tmp_path).state == {}
    model = megac.load(tmp_path / "ours")
    np.testing.assert_equal(model.state_dict(), weights)
    assert_close(model(fixture["tokens"][0], labels=fixture["labels"][0]).numpy(), fixture["token_losses"][0])


FORMS = ["plain", "fully_reshardable", "fully_sharded_model_space", "dp_reshardable"]
QUICK = [("gpt", FORMS[0], 1), ("experts", FORMS[1], 1), ("hybrid", FORMS[2], 1), ("hybrid", FORMS[3], 2)]
QUICK += [("experts", FORMS[3], 1), ("wide", FORMS[3], 1)]
CASES = [(kind, form, ranks) for kind in MODELS for form in FORMS for ranks in (1, 2)]


@pytest.mark.parametrize(
    "kind, form, ranks", [case if case in QUICK else pytest.param(*case, marks=pytest.mark.long) for case in CASES]
)
def test_the_optimizer_comes_in_every_form(tmp_path, kind, form, ranks):
    config, weights, states = random_run(kind)
    pieces = [*model_space(weights, config, ranks), *optimizer_pieces(states, config, ranks, form)]
    objects = {"optimizer.distributed.dp_group_idx_0.optimizer/shard_0_1": GROUPS["optimizer"]}
    counters = {"objects": objects} if form == "dp_reshardable" else {"optimizer": {0: GROUPS}}
    write(tmp_path / "theirs", pieces, MODELS[kind] | RUN, iteration=5, **counters)
    saved = imported(tmp_path)
    assert_same_tensors(tensors_in(tmp_path / "ours"), weights | flat(states))
    saved.load_optimizer(optimizer := megac.optim.AdamW(megac.load(tmp_path / "ours").train()))
    assert (saved.iteration, optimizer.steps) == (5, 4)


def test_numbered_experts_and_separate_gates_are_joined(tmp_path):
    """Megatron Bridge's `singleton_local_shards`. The chunks here are also transposed in memory."""
    _, weights, _ = random_run("experts")
    tensors = {}
    for name, value in weights.items():
        for number, entry in enumerate(value) if ".experts." in name else [(0, value)]:
            key = name.replace(".experts.", f".experts.experts.{number}.")
            tensors |= dict(
                zip((f"{key}_w", f"{key}_v"), np.split(entry, 2), strict=True) if "fc1" in key else {key: entry}
            )
    pieces = [Piece(key, value.shape, (0,) * value.ndim, np.asfortranarray(value)) for key, value in tensors.items()]
    write(tmp_path / "theirs", pieces, MODELS["experts"])
    imported(tmp_path)
    assert_same_tensors(tensors_in(tmp_path / "ours"), weights)


def unreadable(case, config, weights, states):
    """Returns the pieces and objects of an optimizer, and the args."""
    pieces = list(optimizer_pieces(states, config, 1, "plain"))
    match case:
        case "do not round":
            masters = {name: 1.1 * value for name, value in states["master"].items()}
            return optimizer_pieces(states | {"master": masters}, config, 1, "dp_reshardable"), {}, {}
        case "int16":
            return [p._replace(array=p.array.astype("h")) if "fp32_param" in p.key else p for p in pieces], {}, {}
        case "dp_zero_gather_scatter":
            return [], {"optimizer.distributed.dp_group_idx_0.param_state/shard_0_1": {}}, {}
        case "none for embedding":
            return [p for p in pieces if "word_embeddings" not in p.key], {}, {}
    return pieces, {}, {"optimizer": case}


@pytest.mark.parametrize("case", ["do not round", "int16", "dp_zero_gather_scatter", "none for embedding", "soap"])
def test_what_is_left_behind_is_named(tmp_path, capsys, case):
    config, weights, states = random_run("wide")
    pieces, objects, args = unreadable(case, config, weights, states)
    objects |= {"rng_state/shard_0.0_1.1": None, "my_state/shard_0_1": None, "decoder._extra_state/shard_0_1": None}
    args |= MODELS["wide"] | RUN | {"fp8": "hybrid"}
    write(tmp_path / "theirs", [*model_space(weights, config, 1), *pieces], args, objects, iteration=5)
    saved, lines = imported(tmp_path), capsys.readouterr().out.splitlines()
    assert (saved.iteration, saved.has_optimizer) == (5, False) and "--no-load-optim resumes" in lines[1]
    for line, word in zip(lines[2:], (case, "RNG", "FP8", "my_state"), strict=True):
        assert line.startswith("left behind: ") and word in line
    assert_same_tensors(tensors_in(tmp_path / "ours"), weights)


def test_equal_biases_are_not_guessed_at(tmp_path, capsys):
    config, _, states = random_run("gpt")
    masters = {name: value * (not name.endswith("bias")) + np.float32(0) for name, value in states["master"].items()}
    weights = {name: value.astype(megac.bfloat16) for name, value in masters.items()}
    pieces = optimizer_pieces(states | {"master": masters}, config, 1, "dp_reshardable")
    write(tmp_path / "theirs", [*model_space(weights, config, 1), *pieces], MODELS["gpt"] | RUN, iteration=5)
    assert not imported(tmp_path).has_optimizer
    assert re.search(r"name no parameters, and \S+bias equals", capsys.readouterr().out)


JOB = """--swiglu --position-embedding-type rope --padded-vocab-size 352 --padded-vocab-in-softmax --train-iters 6
    --lr-decay-style cosine --lr-warmup-iters 1 --min-lr 1e-3 --hidden-dropout 0.1 --attention-dropout 0.1"""
ARGS = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "ffn_hidden_size": 64, "padded_vocab_size": 352}
ARGS |= {"swiglu": True, "position_embedding_type": "rope", "max_position_embeddings": 32, "seq_length": 16}
ARGS |= {"seed": 1234, "split": "80,15,5", "data_path": ["/elsewhere/corpus_text_document"], "weight_decay": 0.01}
ARGS |= {"consumed_train_samples": 12, "global_batch_size": 4, "train_iters": 6}
SCHEDULER = {"max_lr": 1e-2, "min_lr": 1e-3, "lr_warmup_steps": 4, "lr_decay_steps": 24, "lr_decay_style": "cosine"}
THEIR_STATES = {"muon_momentum": "momentum_buffer", "lion_momentum": "exp_avg"}


def stop_and_convert(folder, flags, kind="adam", form="plain"):
    """Runs 6 steps, and writes the checkpoint of the third as Megatron would. Returns the history."""
    _, history = train(JOB, flags, "--save-interval 3 --save", folder / "whole")
    saved, states = megac.checkpoint.find(folder / "whole", 3), {}
    for key, value in tensors_in(saved.folder).items():
        state, _, name = key.rpartition("/")
        state = "momentum_buffer" if (kind, state) == ("sgd", "exp_avg") else THEIR_STATES.get(state, state)
        states.setdefault(state, {})[name] = value
    pieces = [*model_space(states.pop(""), saved.config, 2), *optimizer_pieces(states, saved.config, 2, form)]
    steps = saved.state["scheduled_samples"] // 4
    optimizer = {"optimizer": {"state": {"common_step": np.array(steps, "f")}}}
    if scale := saved.state["loss_scale"]:
        trackers = {"growth_tracker": scale["clean_steps"], "hysteresis_tracker": scale["overflows_left"]}
        optimizer["grad_scaler"] = {"scale": np.array([scale["value"]], "f")} | trackers
    common = {"iteration": 3, "optimizer": optimizer, "opt_param_scheduler": SCHEDULER | {"num_steps": 4 * steps}}
    write(folder / "theirs", pieces, ARGS | {"optimizer": kind}, **common)
    return history


@pytest.mark.parametrize(
    "flags, kind, form",
    [
        ("--fp16 --initial-loss-scale 524288 --hysteresis 1 --loss-scale-window 3", "adam", "plain"),
        ("--bf16", "muon", "plain"),
        pytest.param("", "sgd", "plain", marks=pytest.mark.long),
        pytest.param("", "lion", "plain", marks=pytest.mark.long),
    ],
)
def test_a_run_continues_bit_for_bit(tmp_path, flags, kind, form):
    history = stop_and_convert(tmp_path, flags := f"{flags} --optimizer {kind}", kind, form)
    imported(tmp_path)
    assert curve(train(JOB, flags, "--load", tmp_path / "ours")[1]) == curve(history[3:])


def test_loading_megatrons_folder_says_what_to_run_and_that_works(tmp_path, capsys):
    history = stop_and_convert(tmp_path := tmp_path / "my runs", "--bf16", form="dp_reshardable")
    job = words(JOB, "--bf16 --load", tmp_path / "theirs", "--save", tmp_path / "theirs")
    with pytest.raises(megac.InputError, match="Megatron's torch_dist") as error:
        train(job)
    command, flags = re.findall("`(.*?)`", str(error.value))
    run(*shlex.split(command)[1:])
    assert curve(train(job, flags)[1]) == curve(history[3:])
    assert "WARNING" not in capsys.readouterr().out
    train(job, flags, "--ckpt-step 3 --seed 5 --exit-interval 4 --data-path", MEGATRON / "corpus_text_document")
    assert "was saved with --seed 1234 (not 5). Training continues from sample 12" in capsys.readouterr().out
    assert imported(tmp_path, "--weights-only").state == {} and not list((tmp_path / "ours").rglob("optimizer*"))
