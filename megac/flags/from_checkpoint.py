"""Finds the checkpoint that a job starts from, and takes model settings from it.

A checkpoint never overrides a flag that was given: the flag applies, or the job is refused.
"""

import hashlib
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from megac import checkpoint
from megac.checkpoint import Checkpoint, directories, mtp_depths
from megac.checkpoint.metadata import POSITION_SETTINGS, config_differences
from megac.errors import InputError
from megac.flags.types import flag_name
from megac.model import ModelConfig, layer_spec
from megac.tokenizer import Tokenizer


class StartCheckpoint(NamedTuple):
    checkpoint: Checkpoint
    resumes: bool  # If False, the job fine-tunes: it loads only the weights, and starts at iteration 0.
    found_in_save: bool = False  # A requeued fine-tune finds its own checkpoint in --save, without --load.


def is_same_folder(first: str | Path | None, second: str | Path | None) -> bool:
    return first is not None and second is not None and Path(first).resolve() == Path(second).resolve()


def finetune_id(args: Namespace, weights: Path) -> str:
    """Identifies a fine-tune by its base checkpoint and flags, so that a requeued job recognizes its checkpoints."""
    return hashlib.sha256(repr((weights.resolve(), args.recipe)).encode()).hexdigest()[:32]


def _named_by_flags(args: Namespace) -> StartCheckpoint | None:
    if args.load and (checkpoint.exists(args.load) or args.ckpt_step is not None):
        found = checkpoint.find(args.load, args.ckpt_step)
        is_requeued = args.pretrained_checkpoint and is_same_folder(args.load, args.save)
        can_resume = "consumed_train_samples" in found.state and (found.has_adapters or not args.lora_rank)
        return StartCheckpoint(found, can_resume and bool(is_requeued or not args.finetune))
    if args.pretrained_checkpoint:
        return StartCheckpoint(checkpoint.find(args.pretrained_checkpoint), False)
    needs_weights = args.finetune or args.skip_train or args.exit_on_missing_checkpoint
    if not args.load or (is_same_folder(args.load, args.save) and not needs_weights):
        return None
    return StartCheckpoint(checkpoint.find(args.load), False)  # raises, with the cause


def find_start_checkpoint(args: Namespace) -> StartCheckpoint | None:
    """Returns None for a start from random weights. A --load without a checkpoint allows that only if it is --save."""
    start = _named_by_flags(args)
    if start and not start.resumes and args.save and not (args.overwrite or args.skip_train):
        with suppress(InputError):
            latest, weights = checkpoint.find(args.save), start.checkpoint.folder
            if is_same_folder(latest.folder, weights):  # a fine-tune that saves beside an imported model
                weights = directories.iteration_folder(Path(args.save), None)
            if latest.state.get("origin") == finetune_id(args, weights):
                return StartCheckpoint(latest, True, found_in_save=True)
    return start


# The flags that set a ModelConfig field with a different name.
_FLAGS_BY_FIELD = {
    "activation": ("swiglu", "squared_relu", "glu_activation", "openai_gelu"),
    "gate": ("swiglu", "squared_relu", "glu_activation", "openai_gelu"),
    "position_embedding_type": ("use_rotary_position_embeddings",),
    "position_axes": ("rotary_embedding_2d",),
    "rope_scaling_factor": ("use_rope_scaling",),
    "deepnorm_alpha": ("deepnorm",),
    "hybrid_layer_pattern": ("hybrid_override_pattern", "hybrid_attention_ratio", "hybrid_mlp_ratio"),
}
# The weights load whatever these settings are, so a flag's default must not silently replace the checkpoint's value.
INHERITED = ("hidden_dropout", "attention_dropout", *POSITION_SETTINGS)


def _is_given(args: Namespace, field: str) -> bool:
    return not args.given.isdisjoint((field, *_FLAGS_BY_FIELD.get(field, ())))


def inherited_settings(args: Namespace, saved: ModelConfig, resumes: bool) -> dict[str, Any]:
    """Returns the settings that the job keeps from the checkpoint even without --use-checkpoint-args."""
    inherited = {name: getattr(saved, name) for name in INHERITED if not _is_given(args, name)}
    if saved.rope_scaling_factor and _is_given(args, "rope_scaling_factor"):
        is_given = "rope_scaling_factor" in args.given
        inherited["rope_scaling_factor"] = args.rope_scaling_factor if is_given else saved.rope_scaling_factor
    # A script may have given its model more rows than the tokenizer has ids.
    may_differ = args.replace_tokenizer or resumes
    has_spare_rows = may_differ and args.tokenizer and args.tokenizer.vocab_size < saved.vocab_size
    if (has_spare_rows or saved.padded_vocab_in_softmax) and "padded_vocab_size" not in args.given:
        inherited |= {"padded_vocab_size": saved.softmax_vocab_size, "padded_vocab_in_softmax": True}
    return inherited


def _requested_settings(
    args: Namespace, saved: ModelConfig, from_flags: dict[str, Any], resumes: bool
) -> dict[str, Any]:
    requested = {name: value for name, value in from_flags.items() if _is_given(args, name)}
    requested |= {name: getattr(args, name) for name in layer_spec.unused_settings(layer_spec.GPT_LAYER) & args.given}
    if not args.bias_gelu_fusion and saved.activation == "gelu_tanh" and not (saved.gate or args.openai_gelu):
        requested["activation"] = "gelu"
    is_ungrouped = args.group_query_attention and saved.query_groups == saved.num_attention_heads
    if "num_query_groups" in args.given or is_ungrouped:
        requested["num_query_groups"] = args.num_query_groups
    if "num_layers" in from_flags and requested.get("hybrid_layer_pattern"):
        requested["num_layers"] = len(layer_spec.layer_kinds(requested["hybrid_layer_pattern"]))
    return requested | inherited_settings(args, saved, resumes)


def _hybrid_mtp_settings(saved: ModelConfig, requested: dict[str, Any]) -> dict[str, Any]:
    """A hybrid's MTP depths are in its pattern, which --mtp-num-layers shortens and another pattern replaces."""
    if not saved.hybrid_layer_pattern:
        return {}
    shorter = mtp_depths.with_first_depths(saved, requested.get("mtp_num_layers", layer_spec.MAX_LAYERS))
    pattern = requested.get("hybrid_layer_pattern") or shorter.hybrid_layer_pattern or ""
    experts = saved.num_experts if layer_spec.EXPERTS in pattern else None
    return {"hybrid_layer_pattern": pattern, "mtp_num_layers": None, "num_experts": experts}


def config_from_checkpoint(
    args: Namespace, start: StartCheckpoint, from_flags: dict[str, Any], run_settings: Collection[str]
) -> ModelConfig:
    """Implements --use-checkpoint-args. `from_flags` has the settings as they would be without that flag."""
    saved, folder = start.checkpoint.model_config(), start.checkpoint.folder
    requested = _requested_settings(args, saved, from_flags, start.resumes)
    if (
        "padded_vocab_size" in args.given
        and saved.padded_vocab_in_softmax
        and args.padded_vocab_size != saved.softmax_vocab_size
    ):
        raise InputError(
            f"--padded-vocab-size {args.padded_vocab_size} contradicts {folder}'s {saved.softmax_vocab_size} rows"
        )
    if args.padded_vocab_in_softmax and not saved.padded_vocab_in_softmax:
        raise InputError(f"--padded-vocab-in-softmax contradicts {folder}, which has no padding rows")
    requested["vocab_size"] = args.tokenizer.vocab_size if args.tokenizer else saved.vocab_size
    if saved.hybrid_layer_pattern and requested.get("num_layers", saved.num_layers) != saved.num_layers:
        raise InputError(f"--num-layers {requested['num_layers']} contradicts {folder}, which has {saved.num_layers}")
    run = {name: from_flags[name] for name in run_settings if name in from_flags}
    config = replace(saved, **run | _hybrid_mtp_settings(saved, requested) | requested)
    depths, wanted = map(layer_spec.mtp_symbols, (saved, config))
    if start.resumes and len(depths) != len(wanted):
        raise InputError(
            f"the flags ask for other depths of multi-token prediction than the {len(depths)} of {folder}; "
            "--finetune lets them change"
        )
    compared = (saved, config) if start.resumes else mtp_depths.common_parts(saved, config)
    for name, (old, new) in config_differences(*compared).items():
        if name in requested and (start.resumes or name not in POSITION_SETTINGS):
            cause = next((flag_name(dest) for dest in _FLAGS_BY_FIELD.get(name, ()) if dest in args.given), "a flag")
            hint = "--finetune lets it change" if name in POSITION_SETTINGS else "leave the flag out"
            raise InputError(f"{cause} asks for {name} {new}, but {folder} has {old}; {hint}")
    return config


def _is_compatible(tokenizer: Tokenizer, saved: Tokenizer, resumes: bool) -> bool:
    """Whether the saved token ids keep their meaning. A fine-tune may use the special tokens differently."""
    bases = [getattr(each, "base", each) for each in (tokenizer, saved)]
    if all(type(base).__name__ == "IceTokenizer" for base in bases) and not all(base.files for base in bases):
        return getattr(tokenizer, "ids", None) == getattr(saved, "ids", None)  # its model file is optional
    if tokenizer is saved or not resumes:
        return tokenizer is saved or tokenizer.extends(saved)
    is_same_type = type(bases[0]) is type(bases[1])
    return (
        tokenizer.extends(saved)
        and tokenizer.eod == saved.eod
        and (is_same_type or tokenizer.tokenize("") == saved.tokenize(""))
    )


def check_tokenizer(args: Namespace, start: StartCheckpoint, saved: Tokenizer | None) -> None:
    """Checks that the job's tokenizer agrees with the checkpoint's, and that the embedding has a row for each id."""
    tokenizer, found = args.tokenizer, start.checkpoint
    if saved and not args.replace_tokenizer and not _is_compatible(tokenizer, saved, start.resumes):
        raise InputError(
            f"the tokenizer {tokenizer} is not the one that {found.folder} was trained with, {saved}; leave out the "
            "tokenizer's flags to use that one, or pass --replace-tokenizer"
        )
    if found.config and tokenizer.vocab_size > found.config.softmax_vocab_size:
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size} ids, but the embedding of {found.folder} has only "
            f"{found.config.softmax_vocab_size} rows"
        )
