"""Imports a Hugging Face model or a Megatron checkpoint as a megac checkpoint."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from megac.checkpoint import directories
from megac.checkpoint.metadata import config_to_json
from megac.checkpoint.saving import save_tokenizer
from megac.convert import huggingface, megatron, tokenizer_files
from megac.convert.weights import Run, Weights, check_destination, checkpoint_key, output_folder, write_shards
from megac.errors import InputError
from megac.model.layer_spec import MAMBA
from megac.tokenizer import Tokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE
from megac.tokenizer.folder import FILES

_WANTED = huggingface.ADAPTER, GENERATION_CONFIG_FILE, *FILES, huggingface.INDEX, "model*.safetensors"


def _download_files(name: str, folder: Path) -> None:
    """Fills the hub's cache folder of one commit, the weights last. `snapshot_download` would need the hub's tree API,
    which not every mirror has."""
    import huggingface_hub

    try:
        files = [each.rfilename for each in huggingface_hub.model_info(name, revision=folder.name).siblings or ()]
    except Exception:
        if not any(folder.glob(_WANTED[-1])):  # Without a network, an earlier download will do.
            raise
        return
    for file in (file for pattern in _WANTED for file in files if fnmatchcase(file, pattern)):
        huggingface_hub.hf_hub_download(name, file, revision=folder.name)


def _download(name: str) -> Path:
    """Fetches and checks config.json first, so that the weights of an unsupported model are not downloaded."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name}: no such folder")
    import huggingface_hub

    try:
        config = Path(huggingface_hub.hf_hub_download(name, huggingface.CONFIG))
        huggingface.read_config(huggingface.open_config(config))
        _download_files(name, config.parent)
        return config.parent
    except InputError:
        raise
    except Exception as error:  # the errors of the hub and of its HTTP client have no common base class
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder, and could not be downloaded as a model: {reason}") from None


def _with_tokenizer(weights: Weights, tokenizer: Tokenizer | None) -> Weights:
    """Embedding rows beyond the tokenizer's ids are vocabulary padding, and stay in the softmax as in the source."""
    config, rows = weights.config, weights.config.softmax_vocab_size
    if tokenizer and tokenizer.vocab_size > rows:
        raise InputError(f"the tokenizer has {tokenizer.vocab_size} ids, but the embedding only {rows} rows")
    if tokenizer and tokenizer.vocab_size < rows:
        config = replace(config, vocab_size=tokenizer.vocab_size, padded_vocab_size=rows, padded_vocab_in_softmax=True)
    return replace(weights, config=config, tokenizer=tokenizer)


def _with_norm_groups(weights: Weights, groups: int) -> Weights:
    if MAMBA not in (weights.config.hybrid_layer_pattern or ""):
        raise InputError("--mamba-norm-groups was given, but the model has no Mamba layer")
    return replace(weights, config=replace(weights.config, mamba_norm_groups=groups))


def _write(weights: Weights, destination: Path, extras: dict[str, Any]) -> None:
    """Weights without a run are saved as Megatron's `release`."""
    run = weights.run or Run(0, {}, None, {})
    with output_folder(destination, directories.TRACKER) as staging:
        data = directories.make_data_folder(staging, run.iteration or None)
        tensors = {checkpoint_key(name): tensor for name, tensor in weights.tensors.items()}
        manifest = {
            "config": config_to_json(weights.config),
            "state": run.state,
            "optimizer": run.optimizer,
            "legacy_attention_dropout": False,
            "tokenizer": save_tokenizer(weights.tokenizer, data),
            "tensors": write_shards(data, tensors, lambda number, _: f"weights-{number:05d}.safetensors")
            | write_shards(data, run.tensors, lambda number, _: f"optimizer-{number:05d}.safetensors"),
        }
        directories.commit(data, run.iteration or None, manifest | extras)


def import_model(
    source: str,
    destination: Path,
    tokenizer: Tokenizer | None = None,
    mamba_norm_groups: int | None = None,
    rope_scaling_factor: float | None = None,
    weights_only: bool = False,
    long_context: bool = False,
) -> Weights:
    """`source` is a folder, or a model's name on the Hugging Face hub. `tokenizer` replaces the source's own."""
    check_destination(destination)
    folder = Path(source) if Path(source).exists() else _download(source)
    if not folder.is_dir():
        raise InputError(f"{folder} is a file: name the model's folder")
    if (folder / huggingface.CONFIG).exists() and not (folder / directories.TRACKER).exists():
        if rope_scaling_factor:
            raise InputError("--rope-scaling-factor is for Megatron's checkpoints; edit config.json instead")
        weights, json_files = huggingface.read(folder, long_context)
        if tokenizer is None and (tokenizer := tokenizer_files.read(folder)):
            huggingface.check_eos_ids(json_files, tokenizer.vocab_size, weights.config.softmax_vocab_size, folder)
    elif long_context:
        raise InputError("--long-context is for Hugging Face models with LongRoPE")
    else:
        weights, json_files = megatron.read(folder, rope_scaling_factor, weights_only), {}
    weights = _with_tokenizer(weights, tokenizer)
    if tokenizer:
        tokenizer.imported = {**tokenizer.imported, **json_files}
    if mamba_norm_groups:
        weights = _with_norm_groups(weights, mamba_norm_groups)
    _write(weights, destination, {"imported": json_files} if json_files and not tokenizer else {})
    return weights
