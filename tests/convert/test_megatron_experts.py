"""Megatron's checkpoints with experts, latent attention and MTP. The tests shard the weights as Megatron does."""

import re
from argparse import Namespace

import numpy as np
import pytest
from support.checkpoints import run
from support.megatron_steps import assert_close, recorded_weights_and_args
from support.torch_files import saved

import megac
from megac.model import ModelConfig
from megac.model.models import build_model

COLUMN_PARALLEL = r"word_embeddings|output_layer|linear_qkv|_up_proj|eh_proj"
TRANSFORMER_ENGINE = {
    r"local_experts\.(\d+)\.(.*)": r"\2\1",
    r"\.(q|kv)_layernorm\.": r".linear_\1_up_proj.layer_norm_",
}


def shard(name, full, rank, ranks, spelling):
    if re.search(r"(linear_proj|linear_fc2)\.weight", name):
        return np.split(full, ranks, 1)[rank]
    if "linear_fc1" in name:
        return np.concatenate([np.split(half, ranks)[rank] for half in np.split(full, 2)])
    is_sharded = re.search(COLUMN_PARALLEL, name) or ("_down_proj" in name and spelling == "local")
    return np.split(full, ranks)[rank] if is_sharded else full


def state_of(weights, args, rank, spelling):
    """Returns one rank's tensors, with all layers."""
    tp, ep, etp = args.tensor_model_parallel_size, args.expert_model_parallel_size, args.expert_tensor_parallel_size
    state = {}
    for name, full in weights.items():
        if ".experts." not in name:
            state[name] = shard(name, full, rank % tp, tp, spelling)
            continue
        own = [shard(name, each, rank % etp, etp, spelling) for each in np.split(full, ep)[rank // etp % ep]]
        if spelling == "old grouped":
            memory, is_first = np.stack([each.T for each in own]), "fc1" in name
            shape = (args.hidden_size, -1) if is_first else (-1, args.hidden_size)
            state[re.sub(r"linear_fc(.)\.weight", r"weight\1", name)] = np.ascontiguousarray(memory.reshape(shape))
        else:
            state |= {name.replace(".experts.", f".experts.local_experts.{n}."): each for n, each in enumerate(own)}
    for pattern, replacement in TRANSFORMER_ENGINE.items() if spelling == "grouped" else ():
        state = {re.sub(pattern, replacement, name): value for name, value in state.items()}
    older = "transformer_layer" if spelling == "old grouped" else "mtp_model_layer"
    return {name.replace("mtp_model_layer", older): value for name, value in state.items()}


def write(folder, weights, settings, tp=1, ep=1, etp=1, pp=1, spelling="local"):
    """With two stages, each has one of the two layers."""
    sizes = {"tensor_model_parallel_size": tp, "expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    args = Namespace(**settings, **sizes, pipeline_model_parallel_size=pp, swiglu=True)
    for rank, stage in np.ndindex(max(tp, ep * etp), pp):
        state = state_of(weights, args, rank, spelling)
        if pp > 1:
            own = ("decoder.layers.1.", "decoder.final", "output", "mtp") if stage else ("decoder.layers.0.",)
            state = {name: value for name, value in state.items() if name.startswith(("embedding", *own))}
            state = {name.replace("decoder.layers.1.", "decoder.layers.0."): value for name, value in state.items()}
        name = f"mp_rank_{rank % tp:02d}" + f"_{stage:03d}" * (pp > 1) + f"_{rank // etp % ep:03d}" * (ep > 1)
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "model_optim_rng.pt").write_bytes(
            saved({"args": args, "checkpoint_version": 3.0, "model": state})
        )


def assert_imports(folder, weights):
    run("import", folder / "theirs", folder / "ours")
    model = megac.load(folder / "ours")
    np.testing.assert_equal(model.state_dict(), weights)
    return model


@pytest.mark.parametrize(
    "name, tp, ep, etp, pp, spelling",
    [
        ("softmax", 1, 2, 1, 1, "local"),
        ("softmax", 2, 1, 2, 2, "grouped"),
        ("deepseek", 2, 2, 2, 2, "local"),
        ("deepseek", 2, 4, 1, 1, "grouped"),
        ("deepseek", 2, 1, 1, 1, "old grouped"),
        ("deepseek", 2, 2, 2, 1, "old grouped"),
    ],
)
def test_any_layout_gives_megatrons_losses(tmp_path, name, tp, ep, etp, pp, spelling):
    weights, args, fixture = recorded_weights_and_args(name)
    write(tmp_path / "theirs", weights, args, tp, ep, etp, pp, spelling)
    model = assert_imports(tmp_path, weights)
    assert_close(model(fixture["tokens"][0], labels=fixture["labels"][0]).numpy(), fixture["token_losses"][0])
    assert model.config.balance_losses and model.config.mtp_num_layers == args.get("mtp_num_layers")


@pytest.mark.parametrize("router_has_bias", [True, False])
def test_a_hybrid_with_biases_and_a_repeated_mtp_layer_imports(tmp_path, rng, router_has_bias):
    args = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "ffn_hidden_size": 8, "num_experts": 4}
    args |= {"hybrid_layer_pattern": "*E/-E/-E", "mtp_num_layers": 2, "mtp_use_repeated_layer": True}
    args |= {"position_embedding_type": "none", "moe_latent_size": 8}
    shapes = build_model(ModelConfig(**args, vocab_size=32, gate="first")).state_dict()
    weights = {name: rng.normal(size=value.shape).astype("f") for name, value in shapes.items()}
    absent = {name: 0 * value for name, value in weights.items() if "router.bias" in name and not router_has_bias}
    present = {name: value for name, value in weights.items() if name not in absent}
    write(tmp_path / "theirs", present, args | {"padded_vocab_size": 32}, tp=2, ep=2, spelling="grouped")
    assert assert_imports(tmp_path, weights | absent).config.hybrid_layer_pattern == "*E/-E/-E"


def test_lost_shards_are_named(tmp_path):
    weights, args, _ = recorded_weights_and_args("softmax")
    write(tmp_path / "overwritten", weights, args, etp=2)
    with pytest.raises(SystemExit, match="expert_tensor_parallel_size 2 does not divide tensor_model_parallel_size 1"):
        run("import", tmp_path / "overwritten", tmp_path / "ours")
    write(tmp_path / "theirs", weights, args, ep=2)
    (tmp_path / "theirs" / "mp_rank_00_001" / "model_optim_rng.pt").unlink()
    with pytest.raises(SystemExit, match=r"mp_rank_00_001.* is missing"):
        run("import", tmp_path / "theirs", tmp_path / "ours")
