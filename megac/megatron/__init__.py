"""Megatron-LM's module paths, so that porting a training script changes only its imports.

`from megatron.core.enums import ModelType` becomes `from megac.megatron.core.enums import ModelType`. The table lists
each module with its names, all of which are defined elsewhere in megac.
"""

import sys
from types import ModuleType
from typing import Any

import megac
from megac import mpu, tensor_parallel, training, utils
from megac.core.packed_seq_params import PackedSeqParams
from megac.data import blending, gpt_dataset, indexed_dataset, sft_dataset
from megac.megatron import batches, datasets, runtime, specs
from megac.model import GPTModel, MambaModel, builders, transformer_config


def _names(module: ModuleType, names: str = "") -> dict[str, Any]:
    """Returns the listed names of a module, or else all its public ones."""
    public = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
    return {name: getattr(module, name) for name in names.split() or public}


def _aliases(value: object, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


_PARALLEL_STATE = _names(mpu) | _names(batches, "get_hybrid_data_context_parallel_groups")
_GET_BATCH = _names(batches, "get_batch_on_this_tp_rank get_batch_on_this_cp_rank")
_PRINT = _names(runtime, "print_rank_0 print_rank_last")
_HYBRID_MODEL = _aliases(MambaModel, "HybridModel MambaModel")
_HYBRID_SPECS = _aliases(specs.hybrid_stack_spec, "hybrid_stack_spec hybrid_inference_stack_spec mamba_stack_spec")
_GPT_BUILDER = _names(builders, "GPTModelConfig GPTModelBuilder")
_HYBRID_BUILDER = _names(builders, "HybridModelConfig HybridModelBuilder")

MODULES: dict[str, dict[str, Any]] = {
    "core.datasets.blended_megatron_dataset_builder": _names(datasets, "BlendedMegatronDatasetBuilder"),
    "core.datasets.gpt_dataset": _names(gpt_dataset, "GPTDataset MockGPTDataset")
    | _names(datasets, "GPTDatasetConfig"),
    "core.datasets.indexed_dataset": _names(indexed_dataset),
    "core.datasets.utils": _names(blending, "get_blend_from_list"),
    "core.enums": _names(training, "ModelType"),
    "core.models.gpt": {"GPTModel": GPTModel},
    "core.models.gpt.gpt_model": {"GPTModel": GPTModel},
    "core.models.gpt.gpt_layer_specs": {
        **_aliases(specs.get_gpt_layer_spec, "get_gpt_layer_local_spec get_gpt_layer_with_transformer_engine_spec"),
        **_aliases(specs.get_spec_of_config, "get_gpt_decoder_block_spec get_gpt_mtp_block_spec"),
        **_names(specs, "get_gpt_decoder_layer_specs"),
        "get_gpt_layer_with_inference_spec": specs.refusal("layers for inference only; `megac serve` runs any model"),
    },
    "core.models.gpt.experimental_attention_variant_module_specs": _aliases(
        specs.refusal("experimental attention variants"),
        """get_transformer_block_with_experimental_attention_variant_spec
        get_transformer_layer_with_experimental_attention_variant_spec""",
    ),
    "core.models.gpt.heterogeneous.heterogeneous_layer_specs": {
        "get_gpt_heterogeneous_layer_spec": specs.refusal("heterogeneous layer configs; override make_layer instead")
    },
    "core.models.hybrid.hybrid_layer_specs": _HYBRID_SPECS,
    "core.models.hybrid.hybrid_model": _HYBRID_MODEL,
    "core.models.mamba": _HYBRID_MODEL,
    "core.models.mamba.mamba_layer_specs": _HYBRID_SPECS,
    "core.mpu": _PARALLEL_STATE,
    "core.package_info": {"__version__": f"megac {megac.__version__}"},
    "core.packed_seq_params": {"PackedSeqParams": PackedSeqParams},
    "core.parallel_state": _PARALLEL_STATE,
    "core.rerun_state_machine": _names(runtime, "get_rerun_state_machine"),
    "core.tensor_parallel": _names(tensor_parallel),
    "core.tokenizers.utils.build_tokenizer": _names(datasets, "build_tokenizer"),
    "core.transformer": _names(transformer_config, "TransformerConfig"),
    "core.transformer.multi_token_prediction": _names(batches, "get_mtp_ranks mtp_on_this_rank"),
    "core.transformer.spec_utils": _names(specs, "import_module"),
    "core.transformer.transformer_config": _names(transformer_config, "TransformerConfig"),
    "core.utils": {
        **_GET_BATCH,
        **_names(batches, "flatten_batch_for_packed_sequences"),
        **_names(runtime, "StragglerDetector get_attr_wrapped_model"),
        **_aliases(runtime.get_unused_library_version, "get_te_version get_torch_version"),
    },
    "training": _names(training) | _PRINT,
    "training.argument_utils": {
        **_names(builders, "gpt_config_from_args hybrid_config_from_args"),
        **_names(training, "pretrain_cfg_container_from_args"),
    },
    "training.arguments": {
        **_names(transformer_config, "core_transformer_config_from_args"),
        **_names(training, "parse_and_validate_args"),
    },
    "training.config": _names(training, "PretrainConfigContainer"),
    "training.datasets.fim_dataset": {"GPTFIMDataset": gpt_dataset.GPTDataset}
    | _names(datasets, "GPTFIMDatasetConfig"),
    "training.datasets.sft_dataset": _names(sft_dataset, "SFTDataset"),
    "training.inprocess_restart": _names(runtime, "maybe_wrap_for_inprocess_restart"),
    "training.models": _GPT_BUILDER | _HYBRID_BUILDER | _names(builders, "ModelBuilder"),
    "training.models.gpt": _GPT_BUILDER,
    "training.models.hybrid": _HYBRID_BUILDER,
    "training.training": _names(training) | _PRINT | _names(batches, "update_seqlen_stats_from_cu_seqlens"),
    "training.utils": {
        **_names(utils),
        **_GET_BATCH,
        **_PRINT,
        **_names(batches, "is_first_or_last_pipeline_stage"),
        **_names(datasets, "get_blend_and_blend_per_split"),
    },
    "training.yaml_arguments": {"core_transformer_config_from_yaml": specs.refusal("YAML configs; pass flags instead")},
}


def _package(path: str) -> ModuleType:
    """Returns the module at a full path, after making it and its parents if they do not exist."""
    if path not in sys.modules:
        parent, _, name = path.rpartition(".")
        sys.modules[path] = ModuleType(path)
        sys.modules[path].__path__ = []
        setattr(_package(parent), name, sys.modules[path])
    return sys.modules[path]


for _path, _contents in MODULES.items():
    vars(_package(f"{__name__}.{_path}")).update(_contents)
