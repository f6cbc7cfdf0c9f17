"""What a model's constructor takes from the running job's flags. No other module of the model reads `args`."""

from dataclasses import replace
from typing import Any

from megac import mpu
from megac.global_vars import current_args, get_args
from megac.model.config import ModelConfig
from megac.model.transformer_config import BuiltInSpec, TransformerConfig, check_is_built_in
from megac.tokenizer import Tokenizer

_FIELD_OF_KEYWORD = {
    "max_sequence_length": "max_position_embeddings",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "mamba_ssm_ngroups": "mamba_num_groups",
}


def resolve_config(config: ModelConfig | None, keywords: dict[str, Any]) -> ModelConfig:
    """Returns `config`, or else the running job's, changed by the keywords of Megatron Core's constructors."""
    base: ModelConfig = config or get_args().model_config
    base = base.checked() if isinstance(base, TransformerConfig) else base
    changes = {_FIELD_OF_KEYWORD.get(name, name): value for name, value in keywords.items()}
    specs = [changes.pop(name, None) for name in ("hybrid_stack_spec", "mtp_block_spec")]
    for spec in specs:
        check_is_built_in(spec)
    specs.append(changes.pop("transformer_layer_spec", None))
    _take_runtime_keywords(changes)
    if "share_embeddings_and_output_weights" in changes:
        changes["untie_embeddings_and_output_weights"] = not changes.pop("share_embeddings_and_output_weights")
    if changes.get("position_embedding_type") == "yarn":
        changes |= {"position_embedding_type": "rope", "rope_type": "yarn"}
    if changes.get("vocab_size", 0) in (base.padded_vocab_size, _padded_size_in_job(base)):
        del changes["vocab_size"]
    if not changes.pop("rope_scaling", "rope_scaling_factor" in changes):
        changes.pop("rope_scaling_factor", None)
    elif not changes.get("rope_scaling_factor"):
        changes["rope_scaling_factor"] = base.rope_scaling_factor or 8.0
    resolved = replace(base, **changes) if changes else base
    for spec in specs:
        if isinstance(spec, BuiltInSpec):
            spec.check(resolved)
    return resolved


def _padded_size_in_job(config: ModelConfig) -> int | None:
    """Scripts pass `vocab_size=args.padded_vocab_size`. Its padding depends on the layout, and is no vocabulary."""
    args = current_args()
    return args.padded_vocab_size if args and args.model_config.vocab_size == config.vocab_size else None


def _take_runtime_keywords(keywords: dict[str, Any]) -> None:
    """Removes the keywords that megac decides by itself, and refuses a value that it would not choose."""
    keywords.pop("fp16_lm_cross_entropy", None)  # the loss is always in fp32
    for name in ("logit_dtype", "pg_collection"):
        if keywords.pop(name, None) is not None:
            raise TypeError(f"megac's models do not implement {name}; pass None")
    current = mpu.get_virtual_pipeline_model_parallel_rank() or 0
    if (stage := keywords.pop("vp_stage", None)) not in (None, current):
        raise ValueError(f"vp_stage is {stage}, but virtual stage {current} is being built")


def job_tokenizer() -> Tokenizer | None:
    """Returns the running job's tokenizer, which a model keeps so that it can generate text after training."""
    return getattr(current_args(), "tokenizer", None)
