"""Checkpoints sharded as Megatron shards them, and written by the real `torch.save`."""

import io
import random
import signal
from argparse import Namespace
from collections import OrderedDict

import numpy as np
import pytest
import torch
from support.checkpoints import assert_same_tensors, run, tensors_in

import megac
from megac.model import ModelConfig
from megac.model.models import build_model

SIZES = {"num_layers": 8, "hidden_size": 32, "num_attention_heads": 8, "max_position_embeddings": 16}
SIZES |= {"ffn_hidden_size": 48, "padded_vocab_size": 64}
LLAMA = {"normalization": "RMSNorm", "position_embedding_type": "rope", "add_bias_linear": False}
LLAMA |= {"num_query_groups": 2, "qk_layernorm": True, "untie_embeddings_and_output_weights": True, "rotary_base": 99}
MAMBA = {"normalization": "RMSNorm", "position_embedding_type": "none", "add_bias_linear": False}
MAMBA |= {"mamba_state_dim": 16, "mamba_head_dim": 8, "mamba_num_groups": 4}
# The settings that have the same name on both sides, then megac's, then Megatron's.
MODELS = {
    "gpt": ({}, {}, {"bias_gelu_fusion": True}),
    "llama": (LLAMA, {"activation": "silu", "gate": "first"}, {"swiglu": True, "group_query_attention": True}),
    "hybrid": (MAMBA, {"hybrid_layer_pattern": "M*M-MM-*", "activation": "gelu"}, {"hybrid_mlp_ratio": 0.25}),
}
FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "norm.": "mixer.in_proj.layer_norm_",
}


def shard(name, full, rank, ranks, is_gated):
    if name.endswith(("linear_proj.weight", "linear_fc2.weight", "out_proj.weight")):
        return full.chunk(ranks, 1)[rank]
    if not any(word in name for word in ("word_embeddings", "output_layer", "linear_qkv", "linear_fc1", "mixer.")):
        return full
    fused = {"in_proj": [64, 64, 64, 64, 8], "conv1d": [64, 64, 64], "linear_fc1": [48] * (1 + is_gated)}
    parts = next((sizes for word, sizes in fused.items() if word in name), [len(full)])
    return torch.cat([part.chunk(ranks)[rank] for part in full.split(parts)])


def stage_of(weights, stage, stages):
    """Maps the names of the stage's tensors in its file to their global names."""
    each, names = SIZES["num_layers"] // stages, {}
    for name in weights:
        if name.startswith("decoder.layers."):
            _, _, number, rest = name.split(".", 3)
            for plain, fused in FUSED_NORMS.items():
                rest = fused + rest.removeprefix(plain) if rest.startswith(plain) else rest
            if int(number) // each == stage:
                names[f"decoder.layers.{int(number) % each}.{rest}"] = name
        elif stage == (0 if name.startswith("embedding.") else stages - 1):
            names[name] = name
    if stage == stages - 1 > 0:
        names.setdefault("output_layer.weight", "embedding.word_embeddings.weight")
    return names


def in_one_buffer(tensors):
    """Makes the tensors views of one buffer, as the distributed optimizer does."""
    views = torch.cat([tensor.flatten() for tensor in tensors.values()]).split([t.numel() for t in tensors.values()])
    return OrderedDict((name, view.view(tensors[name].shape)) for name, view in zip(tensors, views, strict=True))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("ranks, stages, chunks", [(1, 1, 1), (4, 1, 1), (1, 4, 1), (2, 2, 2)])
def test_any_layout_imports(tmp_path, rng, kind, ranks, stages, chunks):
    shared, ours, theirs = MODELS[kind]
    config = ModelConfig(**SIZES, **shared, **ours, vocab_size=64, padded_vocab_in_softmax=True)
    model = build_model(config, params_dtype=megac.bfloat16).eval()
    for parameter in model.parameters():
        parameter.assign(rng.normal(0, 0.3, parameter.whole_shape).astype(megac.bfloat16))
    weights = {name: torch.tensor(value.astype("f")).bfloat16() for name, value in model.state_dict().items()}
    layout = {"tensor_model_parallel_size": ranks, "pipeline_model_parallel_size": stages}
    args = Namespace(**SIZES, **shared, **theirs, **layout, params_dtype=torch.bfloat16, exit_signal=signal.SIGTERM)
    for rank, stage in np.ndindex(ranks, stages):
        content = {"args": args, "checkpoint_version": 3.0, "optimizer": {"m": [torch.nn.Parameter(torch.ones(2))]}}
        content["rng_state"] = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
        for chunk in range(chunks):
            names = stage_of(weights, chunk * stages + stage, chunks * stages)
            state = {key: shard(name, weights[name], rank, ranks, kind == "llama") for key, name in names.items()}
            extras = {"decoder._extra_state": io.BytesIO(b"x"), "embedding._extra_state": torch.empty(0).byte()}
            content[f"model{chunk}" if chunks > 1 else "model"] = (in_one_buffer(state) if stage else state) | extras
        folder = tmp_path / "theirs" / "release" / (f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (stages > 1))
        folder.mkdir(parents=True)
        torch.save(content, folder / "model_optim_rng.pt")
    (tmp_path / "theirs" / "latest_checkpointed_iteration.txt").write_text("release\n")

    run("import", tmp_path / "theirs", tmp_path / "ours")
    as_saved = {name: value.astype(megac.bfloat16) for name, value in model.state_dict().items()}
    assert_same_tensors(tensors_in(tmp_path / "ours"), as_saved)
    tokens = rng.integers(64, size=(1, 9))
    assert np.array_equal(megac.load(tmp_path / "ours")(tokens).numpy(), model(tokens).numpy())
