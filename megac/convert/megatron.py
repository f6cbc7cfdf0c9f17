"""Reads a Megatron checkpoint in the `torch` format, which has one file for each tensor and pipeline parallel rank.

The model's config comes from the saved args, and each tensor is merged from the ranks' shards.
"""

import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megac.checkpoint import directories
from megac.checkpoint.metadata import EMBEDDING, OUTPUT_LAYER, config_from_json
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.convert import torch_file
from megac.convert.architecture import ConfigReader
from megac.convert.torch_file import TorchTensor
from megac.convert.weights import LazyTensor, Weights, check_names, describe_parameters
from megac.errors import InputError
from megac.model import ModelConfig
from megac.model.layer_spec import ATTENTION, MAMBA, MLP, STAGE_SEPARATOR
from megac.nn import Parameter

FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"decoder\.layers\.([0-9]{1,6})\.(.*)")
# These turn the names of the legacy model and of Transformer Engine's fused layers into megac's, in this order.
_RENAMES = (
    (r"^language_model\.(encoder|transformer)\.", "decoder."),
    (r"^language_model\.", ""),
    (r"^word_embeddings_for_head\.", "output_layer."),
    (r"\.attention\.", ".self_attention."),
    (r"\.query_key_value\.", ".linear_qkv."),
    (r"\.dense\.", ".linear_proj."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
    (r"\.input_norm\.|\.self_attention\.linear_qkv\.layer_norm_", ".input_layernorm."),
    (r"\.post_attention_(layer)?norm\.|\.mlp\.linear_fc1\.layer_norm_", ".pre_mlp_layernorm."),
    (r"\.mixer\.in_proj\.layer_norm_", ".norm."),
    (r"\.mixer\.conv1d_", ".mixer.conv1d."),
    (r"\.final_norm\.", ".final_layernorm."),
)
# The args that ModelConfig has under the same name.
_SAME_NAMES = (
    *("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "kv_channels", "qk_layernorm"),
    *("normalization", "norm_epsilon", "apply_layernorm_1p", "add_bias_linear", "add_qkv_bias"),
    *("untie_embeddings_and_output_weights", "max_position_embeddings", "rotary_percent", "rotary_base"),
    *("rotary_interleaved", "rotary_seq_len_interpolation_factor", "make_vocab_size_divisible_by"),
    *("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads"),
    *("hidden_dropout", "attention_dropout", "init_method_std", "embedding_init_method_std"),
)
# Unsupported args that change what the weights compute. Other such features add tensors, which are refused as unknown.
_MUST_BE_OFF = (
    *("num_experts", "multi_latent_attention", "mtp_num_layers", "experimental_attention_variant"),
    *("attention_output_gate", "no_rope_freq", "window_attn_skip_freq", "quick_geglu", "use_mup", "qk_l2_norm"),
    *("retro_add_retriever", "yaml_cfg", "heterogeneous_layers_config_path", "activation_func_clamp_value"),
    *("glu_linear_offset", "softmax_scale", "enable_mhc_connections", "mrope_section"),
    *("heterogeneous_layers_config_encoded_json", "mtp_hybrid_override_pattern"),
)
# Megatron's own layer specs for GPT and hybrid models. Any other --spec names custom code.
_SPECS = (
    *("local", "mamba_stack_spec", "hybrid_stack_spec"),
    *("get_gpt_layer_local_spec", "get_gpt_layer_with_transformer_engine_spec"),
)
_ROPE_SCALING_FACTOR = 8.0


def _activation(args: ConfigReader, is_legacy: bool) -> str:
    if args.get("swiglu", bool, False):
        return "silu"
    if args.get("squared_relu", bool, False):
        return "squared_relu"
    is_fused = args.get("bias_gelu_fusion", bool, True) and args.get("add_bias_linear", bool, True)
    is_asked_for = args.get("openai_gelu" if is_legacy else "use_te_activation_func", bool, False)
    return "gelu_tanh" if is_fused or is_asked_for else "gelu"


def _window(args: ConfigReader) -> Any:
    window = args.get("window_size", list, (None, 0))
    if len(window) != 2 or window[1] != 0:
        args.refuse(f"window_size is {window!r:.80}, and only windows that look back are supported")
    return None if window[0] == -1 else window[0]


def _resolve_aliases(args: ConfigReader) -> ConfigReader:
    """Megatron has renamed two args between releases, and a resumed run may have both names."""
    epsilons = [value for key in ("layernorm_epsilon", "norm_epsilon") if (value := args.get(key, float, None))]
    if len(set(epsilons)) > 1:
        args.refuse(f"layernorm_epsilon and norm_epsilon are {epsilons}, and either may have taken effect")
    is_1p = args.get("layernorm_zero_centered_gamma", bool, args.get("apply_layernorm_1p", bool, False))
    return ConfigReader(
        {**args.record, "norm_epsilon": next(iter(epsilons), None), "apply_layernorm_1p": is_1p}, args.where
    )


def _check_layer_spec(args: ConfigReader) -> None:
    spec = args.get("spec", list, ["local"])
    if not spec or spec[-1] not in _SPECS or (len(spec) > 1 and not str(spec[0]).startswith("megatron.core.")):
        args.refuse(f"spec is {spec!r:.120}, and only Megatron's own GPT and hybrid layers are supported")
    for key in ("hybrid_layer_pattern", "hybrid_override_pattern"):
        if unsupported := set(args.get(key, str, "")) - {MAMBA, ATTENTION, MLP, STAGE_SEPARATOR}:
            args.refuse(f"{key} has {min(unsupported)!r}, and only M, * and - are supported")


def _rope_scaling(args: ConfigReader, is_hybrid: bool, given: float | None) -> float | None:
    """Megatron's training scripts save --rope-scaling-factor but do not pass it to the model; other scripts do."""
    if is_hybrid or not args.get("use_rope_scaling", bool, False):
        if given:
            args.refuse("--rope-scaling-factor was given, but the model does not use RoPE scaling")
        return None
    if not given and (saved := args.get("rope_scaling_factor", float, _ROPE_SCALING_FACTOR)) != _ROPE_SCALING_FACTOR:
        args.refuse(
            f"rope_scaling_factor is {saved}, but Megatron's pretrain_gpt.py trains with 8 whatever that says: "
            f"pass --rope-scaling-factor 8, or {saved} if the training script gave it to the model"
        )
    return given or _ROPE_SCALING_FACTOR


def config_from_args(
    args: ConfigReader, is_legacy: bool, pattern: str | None, rope_scaling_factor: float | None
) -> ModelConfig:
    """The vocabulary padding stays in the softmax, as it was in training."""
    args = _resolve_aliases(args)
    _check_layer_spec(args)
    for name in _MUST_BE_OFF:
        args.expect(name, False, None)
    args.expect("softmax_type", "vanilla")
    is_rotary = args.get("use_rotary_position_embeddings", bool, False)
    positions = args.expect("position_embedding_type", "learned_absolute", "rope", "none")
    is_grouped = args.get("group_query_attention", bool, False)
    if pattern and args.get("rotary_interleaved", bool, False) and (is_rotary or positions == "rope"):
        args.refuse("rotary_interleaved is not supported in a hybrid, where Megatron applies only half of it")
    post_norm = "apply_residual_connection_post_layernorm"
    record = {
        **{name: args.record[name] for name in _SAME_NAMES if args.record.get(name) is not None},
        "vocab_size": args.get("padded_vocab_size", int),
        "padded_vocab_size": args.get("padded_vocab_size", int),
        "padded_vocab_in_softmax": True,
        "num_query_groups": args.get("num_query_groups", int) if is_grouped else None,
        "activation": _activation(args, is_legacy),
        "gate": "first" if args.get("swiglu", bool, False) else None,
        "position_embedding_type": "rope" if is_rotary else positions,
        "rope_scaling_factor": _rope_scaling(args, pattern is not None, rope_scaling_factor),
        "window_size": _window(args),
        "hybrid_layer_pattern": pattern,
        post_norm: is_legacy and args.get(post_norm, bool, False),
    }
    return config_from_json(record, args.where)


def _named_tensors(state: object, path: Path, prefix: str = "") -> Iterator[tuple[str, TorchTensor]]:
    """Flattens a nested state dict, and renames its tensors."""
    if not isinstance(state, dict) or prefix.count(".") > 8:
        raise InputError(f"{path}: {prefix.rstrip('.') or 'the model'} is not a tensor of fp32, bf16 or fp16")
    for key, value in state.items():
        name = f"{prefix}{key}"
        if value is None or name.endswith(("_extra_state", "rotary_pos_emb.inv_freq")):
            continue
        if isinstance(value, TorchTensor):
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            yield name, value
        else:
            yield from _named_tensors(value, path, f"{name}.")


def _load_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    content = torch_file.load(path)
    if not isinstance(content, dict) or not isinstance(content.get("args"), Namespace):
        raise InputError(f"{path} is not a Megatron checkpoint: it holds no args")
    ConfigReader({"checkpoint_version": 0} | content, path).expect("checkpoint_version", 3.0, 2.0)
    return content


def _load_chunks(path: Path) -> list[dict[str, TorchTensor]]:
    """Returns the tensors of each of one rank's virtual pipeline stages."""
    content = _load_file(path)
    count = sum(f"model{number}" in content for number in range(len(content)))
    return [dict(_named_tensors(content.get(key), path)) for key in [f"model{n}" for n in range(count)] or ["model"]]


def _list_shards(folder: Path, tensor_size: int, stages: int) -> dict[str, list[TorchTensor]]:
    """Returns each tensor's shards under its global name. In the files, every stage numbers its layers from 0."""

    def path(rank: int, stage: int) -> Path:
        return folder / (f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (stages > 1)) / FILE

    grid = [[_load_chunks(path(rank, stage)) for rank in range(tensor_size)] for stage in range(stages)]
    if len({len(chunks) for ranks in grid for chunks in ranks}) > 1:
        raise InputError(f"the ranks of {folder} hold different numbers of virtual stages")
    found: dict[str, list[TorchTensor]] = {}
    first = 0
    for chunk, stage in np.ndindex(len(grid[0][0]), stages):
        states, count = [chunks[chunk] for chunks in grid[stage]], 0
        for rank, state in enumerate(states):
            check_names(state, states[0], path(rank, stage))
        for name in states[0]:
            shards = [state[name] for state in states]
            if match := _LAYER.fullmatch(name):
                name, count = f"decoder.layers.{first + int(match[1])}.{match[2]}", max(count, int(match[1]) + 1)
            found[name] = shards
        first += count
    return found


def _hybrid_pattern(names: list[str]) -> str | None:
    """Derives a hybrid's layer pattern from its tensor names, since the args may give only ratios."""
    symbols = {"mixer": MAMBA, "self_attention": ATTENTION, "mlp": MLP}
    layers: dict[int, set[str]] = {}
    for match in filter(None, map(_LAYER.fullmatch, names)):
        layers.setdefault(int(match[1]), set()).update(symbols.get(match[2].partition(".")[0], ""))
    is_hybrid = all(len(kinds) == 1 for kinds in layers.values())
    return "".join(min(kinds) for _, kinds in sorted(layers.items())) or None if is_hybrid else None


def _merge_shards(shards: list[TorchTensor], axis: int, parts: list[int]) -> Array:
    """`parts` are the sizes of what the tensor fuses, such as gate and up. Each shard holds a slice of every part."""
    boundaries = np.cumsum(parts)[:-1] // len(shards)
    slices = [np.split(shard.read(), boundaries, axis) for shard in shards]
    return np.concatenate([each for part in zip(*slices, strict=True) for each in part], axis)


def _unsharded(parameter: Parameter, shards: list[TorchTensor]) -> LazyTensor:
    split, shape, ranks = parameter.split, list(parameter.whole_shape), len(shards)
    parts = [end - first for first, end in split.ranges[0]] if split else []
    if any(size % ranks for size in parts):
        raise InputError(f"{parameter.name}, of shape {shape}, does not divide among {ranks} tensor-parallel ranks")
    if split:
        shape[split.axis] //= ranks
    for shard in shards:
        if (list(shard.shape), shard.dtype) != (shape, shards[0].dtype):
            actual, expected = f"{shard.dtype} {list(shard.shape)}", f"{shards[0].dtype} {shape}"
            raise InputError(f"{shard.storage.path}: {parameter.name} is {actual}, but the args imply {expected}")
    read = partial(_merge_shards, shards, split.axis, parts) if split else shards[0].read
    return LazyTensor(TensorSpec(parameter.whole_shape, shards[0].dtype), read)


def _first_file(folder: Path) -> Path:
    other_formats = {
        "*.distcp": "Megatron's torch_dist format",
        "metadata.json": "one of Megatron's distributed formats (torch_dist, zarr)",
        "mp_rank_*_model_states.pt": "DeepSpeed's format",
        directories.MANIFEST: "megac's format already, and needs no import",
    }
    if path := min(folder.glob("mp_rank_00*/"), default=None):
        return path / FILE
    for pattern, name in other_formats.items():
        if any(folder.glob(pattern)):
            raise InputError(f"{folder} is in {name}; of Megatron's formats, only --ckpt-format torch is read")
    raise InputError(f"{folder} has neither a Hugging Face config.json nor Megatron's mp_rank_00 folders")


def read(directory: Path, rope_scaling_factor: float | None = None) -> Weights:
    """Opens the iteration that the tracker file names, or whose folder this is. Tensors are read later, on demand."""
    is_tracked = (directory / directories.TRACKER).exists()
    folder = directories.iteration_folder(directory, directories.read_tracker(directory)) if is_tracked else directory
    content = _load_file(path := _first_file(folder))
    args = ConfigReader(vars(content["args"]), path)
    sizes = [args.get(f"{axis}_model_parallel_size", int) for axis in ("tensor", "pipeline")]
    if min(sizes) < 1:
        args.refuse(f"the tensor and pipeline parallel sizes are {sizes}, expected positive numbers")
    found, model = _list_shards(folder, *sizes), content.get("model0", content.get("model", {}))
    config = config_from_args(args, "language_model" in model, _hybrid_pattern(list(found)), rope_scaling_factor)
    parameters = describe_parameters(config, len(found), folder)
    if OUTPUT_LAYER not in parameters:
        found.pop(OUTPUT_LAYER, None)  # the last stage's copy of a tied embedding
    check_names(found, parameters, folder)
    tensors = {name: _unsharded(parameter, found[name]) for name, parameter in parameters.items()}
    return Weights(replace(config, params_dtype=tensors[EMBEDDING].spec.dtype), tensors)
