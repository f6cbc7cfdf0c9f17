"""What a model's constructor takes from the running job's flags. No other module of the model reads `args`."""

from dataclasses import replace
from typing import Any

from megac.global_vars import current_args, get_args
from megac.model.config import ModelConfig
from megac.tokenizer import Tokenizer

_FIELD_OF_KEYWORD = {
    "max_sequence_length": "max_position_embeddings",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "mamba_ssm_ngroups": "mamba_num_groups",
}


def resolve_config(config: ModelConfig | None, keywords: dict[str, Any]) -> ModelConfig:
    """Returns `config`, or else the running job's, changed by the keywords of Megatron Core's constructors."""
    base: ModelConfig = config or get_args().model_config
    changes = {_FIELD_OF_KEYWORD.get(name, name): value for name, value in keywords.items()}
    for unused in ("transformer_layer_spec", "fp16_lm_cross_entropy", "vp_stage", "pg_collection"):
        changes.pop(unused, None)
    if "share_embeddings_and_output_weights" in changes:
        changes["untie_embeddings_and_output_weights"] = not changes.pop("share_embeddings_and_output_weights")
    if changes.get("position_embedding_type") == "yarn":
        changes |= {"position_embedding_type": "rope", "rope_type": "yarn"}
    if changes.get("vocab_size", 0) == base.padded_vocab_size:
        del changes["vocab_size"]
    if not changes.pop("rope_scaling", "rope_scaling_factor" in changes):
        changes.pop("rope_scaling_factor", None)
    elif not changes.get("rope_scaling_factor"):
        changes["rope_scaling_factor"] = base.rope_scaling_factor or 8.0
    return replace(base, **changes) if changes else base


def job_tokenizer() -> Tokenizer | None:
    """Returns the running job's tokenizer, which a model keeps so that it can generate text after training."""
    return getattr(current_args(), "tokenizer", None)
