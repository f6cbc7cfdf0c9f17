"""Exports a model's LoRA adapters: merged into its weights, or as the folder that PEFT loads."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megac._C import Tensor
from megac.checkpoint import tensor_files
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.convert import huggingface
from megac.convert.architecture import Architecture
from megac.convert.folding import fold_settings
from megac.convert.weights import Lazy, LazyTensor, Weights
from megac.core.dtypes import DType, float32
from megac.errors import InputError
from megac.model.lora import adapted_linears, is_adapter, without_lora
from megac.model.models import build_model
from megac.nn.lora import LoRA

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def _adapters(weights: Weights) -> dict[str, LoRA]:
    return {path: linear.lora for path, linear in adapted_linears(build_model(weights.config)).items()}


def _read(tensor: Lazy) -> Tensor:
    return Tensor(tensor.read(), device="cpu")


def _read_merged(lora: LoRA, tensors: list[Lazy], dtype: DType) -> Array:
    return lora.merge(*map(_read, tensors)).numpy().astype(dtype, copy=False)


def merge_adapters(weights: Weights, dtype: DType | None = None) -> Weights:
    """If the weights will be cast to `dtype`, the sums stay in fp32, so that they are rounded only once."""
    if not weights.config.lora_rank:
        return weights
    tensors = {name: tensor for name, tensor in weights.tensors.items() if not is_adapter(name)}
    for path, lora in _adapters(weights).items():
        terms = [weights.tensors[f"{path}.{leaf}"] for leaf in ("weight", "lora_A", "lora_B")]
        spec = terms[0].spec if dtype is None else terms[0].spec._replace(dtype=float32)
        tensors[f"{path}.weight"] = LazyTensor(spec, partial(_read_merged, lora, terms, spec.dtype))
    return Weights(without_lora(weights.config), tensors, weights.tokenizer)


class _PeftModule(NamedTuple):
    name: str
    a: Array
    b: Array
    is_transposed: bool


def _peft_modules(weights: Weights, architecture: Architecture) -> Iterator[_PeftModule]:
    """The expanded B has the weight's rows, so it is reordered and cut as the weight is.

    Where Hugging Face has one module for several adapted parts, their adapters form one of a higher rank.
    """
    base, rank = without_lora(weights.config), weights.config.lora_rank or 0
    mappings = {mapping.name: mapping for mapping in architecture.mappings(fold_settings(Weights(base, {})).config)}

    def cut(name: str, rows: Tensor) -> list[Array]:
        tensor = LazyTensor(TensorSpec(rows.shape, float32), rows.numpy)
        parts = mappings[name].to_hf(np.asarray(fold_settings(Weights(base, {name: tensor})).tensors[name].read()))
        return [part.T if mappings[name].transposed else part for part in parts]

    for path, lora in _adapters(weights).items():
        if path.startswith("mtp."):  # transformers does not run these layers
            continue
        a, b = (_read(weights.tensors[f"{path}.{leaf}"]).float() for leaf in ("lora_A", "lora_B"))
        name = f"{path}.weight"
        outputs, mapping = weights.tensors[name].spec.shape[0], mappings[name]
        values, masks = (cut(name, lora.expand(each, outputs)) for each in (b, Tensor(np.ones(b.shape), device="cpu")))
        for hf_name, value, mask in zip(mapping.hf_names, values, masks, strict=True):
            if (used := mask.any(0)).sum() >= rank:
                module = architecture.rename_if_stacked(hf_name).removesuffix(".weight")
                yield _PeftModule(module, a.numpy()[used], value[:, used], mapping.transposed)


def _target_modules(modules: list[_PeftModule], weights: Weights) -> list[str]:
    """The last words of the names, unless they would match more: GPT-2 has two c_proj, and experts have a down_proj."""
    words = sorted({module.name.rpartition(".")[2] for module in modules})
    is_ambiguous = weights.config.num_experts or "c_proj" in words
    return [module.name for module in modules] if is_ambiguous else words


def write_adapter(weights: Weights, architecture: Architecture, folder: Path, base_model: str | None) -> None:
    config, modules = weights.config, list(_peft_modules(weights, architecture))
    if any(module.name.endswith(".out_proj") for module in modules):
        raise InputError("PEFT refuses an adapter on Mamba's out_proj: export the merged model, without --adapter")
    tensors = {}
    for module in modules:
        tensors[f"base_model.model.{module.name}.lora_A.weight"] = np.ascontiguousarray(module.a)
        tensors[f"base_model.model.{module.name}.lora_B.weight"] = np.ascontiguousarray(module.b)
    specs = {name: TensorSpec(array.shape, array.dtype) for name, array in tensors.items()}
    tensor_files.write_tensors(folder / ADAPTER_WEIGHTS, specs, tensors.values())
    rank = config.lora_rank or 0
    alpha = config.lora_alpha or rank
    ranks = {module.name: len(module.a) for module in modules if len(module.a) != rank}
    record: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": config.lora_dropout,
        "bias": "none",
        "fan_in_fan_out": any(module.is_transposed for module in modules),
        "target_modules": _target_modules(modules, weights),
        "rank_pattern": ranks,
        "alpha_pattern": {name: alpha * (higher // rank) for name, higher in ranks.items()},
    }
    huggingface.write_json(folder / huggingface.ADAPTER, record)
