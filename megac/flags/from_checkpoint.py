"""Which checkpoint a job starts from, and whether it resumes that run or starts one of its own.

What a job takes from the checkpoint that it starts from. A flag that was typed applies or is refused.
"""

import hashlib
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from megac import checkpoint
from megac.checkpoint import Checkpoint, directories
from megac.checkpoint.metadata import POSITION_SETTINGS, config_differences
from megac.errors import InputError
from megac.flags.types import flag_name
from megac.model import ModelConfig, layer_spec
from megac.tokenizer import Tokenizer


class Source(NamedTuple):
    checkpoint: Checkpoint
    resumes: bool  # else the job takes the weights alone, and starts at step 0
    is_named: bool = True  # else it is a requeued fine-tune's own, found in --save


def is_same_folder(first: str | Path | None, second: str | Path | None) -> bool:
    return first is not None and second is not None and Path(first).resolve() == Path(second).resolve()


def origin(args: Namespace, weights: Path) -> str:
    """What a fine-tune stores, so that the same command knows its own checkpoints when it is requeued."""
    return hashlib.sha256(repr((weights.resolve(), args.recipe)).encode()).hexdigest()[:32]


def _named(args: Namespace) -> Source | None:
    if args.load and (checkpoint.exists(args.load) or args.ckpt_step is not None):
        found = checkpoint.find(args.load, args.ckpt_step)
        is_requeued = args.pretrained_checkpoint and is_same_folder(args.load, args.save)
        return Source(found, "consumed_train_samples" in found.state and bool(is_requeued or not args.finetune))
    if args.pretrained_checkpoint:
        return Source(checkpoint.find(args.pretrained_checkpoint), False)
    needs_weights = args.finetune or args.skip_train or args.exit_on_missing_checkpoint
    if not args.load or (is_same_folder(args.load, args.save) and not needs_weights):
        return None
    return Source(checkpoint.find(args.load), False)  # raises, with the cause


def find_source(args: Namespace) -> Source | None:
    """None means a fresh start, which an empty --load allows only to a job that will save there."""
    source = _named(args)
    if source and not source.resumes and args.save and not (args.overwrite or args.skip_train):
        with suppress(InputError):
            latest, weights = checkpoint.find(args.save), source.checkpoint.folder
            if is_same_folder(latest.folder, weights):  # a fine-tune that saves beside an imported model
                weights = directories.iteration_folder(Path(args.save), None)
            if latest.state.get("origin") == origin(args, weights):
                return Source(latest, True, is_named=False)
    return source


# The flags that set a field of another name.
_FLAGS_OF = {
    "activation": ("swiglu", "squared_relu", "glu_activation", "openai_gelu"),
    "gate": ("swiglu", "squared_relu", "glu_activation", "openai_gelu"),
    "position_embedding_type": ("use_rotary_position_embeddings",),
    "position_axes": ("rotary_embedding_2d",),
    "rope_scaling_factor": ("use_rope_scaling",),
    "deepnorm_alpha": ("deepnorm",),
    "hybrid_layer_pattern": ("hybrid_override_pattern", "hybrid_attention_ratio", "hybrid_mlp_ratio"),
}
KEPT_UNLESS_GIVEN = ("hidden_dropout", "attention_dropout", *POSITION_SETTINGS)


def _typed(args: Namespace, field: str) -> bool:
    return not args.given.isdisjoint((field, *_FLAGS_OF.get(field, ())))


def kept_settings(args: Namespace, saved: ModelConfig) -> dict[str, Any]:
    """The settings that a flag's default must not change, since the weights load whatever they are."""
    kept = {name: getattr(saved, name) for name in KEPT_UNLESS_GIVEN if not _typed(args, name)}
    if saved.rope_scaling_factor and _typed(args, "rope_scaling_factor"):
        is_given = "rope_scaling_factor" in args.given
        kept["rope_scaling_factor"] = args.rope_scaling_factor if is_given else saved.rope_scaling_factor
    has_spare_rows = args.replace_tokenizer and args.tokenizer and args.tokenizer.vocab_size < saved.vocab_size
    if (has_spare_rows or saved.padded_vocab_in_softmax) and "padded_vocab_size" not in args.given:
        kept |= {"padded_vocab_size": saved.softmax_vocab_size, "padded_vocab_in_softmax": True}
    return kept


def _asked(args: Namespace, saved: ModelConfig, from_flags: dict[str, Any]) -> dict[str, Any]:
    asked = {name: value for name, value in from_flags.items() if _typed(args, name)}
    asked |= {name: getattr(args, name) for name in layer_spec.unused_settings(layer_spec.GPT_LAYER) & args.given}
    if not args.bias_gelu_fusion and saved.activation == "gelu_tanh" and not (saved.gate or args.openai_gelu):
        asked["activation"] = "gelu"
    is_ungrouped = args.group_query_attention and saved.query_groups == saved.num_attention_heads
    if "num_query_groups" in args.given or is_ungrouped:
        asked["num_query_groups"] = args.num_query_groups
    if "num_layers" in from_flags and asked.get("hybrid_layer_pattern"):
        asked["num_layers"] = len(layer_spec.layer_kinds(asked["hybrid_layer_pattern"]))
    return asked | kept_settings(args, saved)


def with_typed_flags(
    args: Namespace, source: Source, from_flags: dict[str, Any], of_the_run: Collection[str]
) -> ModelConfig:
    """For --use-checkpoint-args. `from_flags` has the settings as they would be without it."""
    saved, folder = source.checkpoint.model_config(), source.checkpoint.folder
    asked = _asked(args, saved, from_flags)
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
    asked["vocab_size"] = args.tokenizer.vocab_size if args.tokenizer else saved.vocab_size
    if saved.hybrid_layer_pattern and asked.get("num_layers", saved.num_layers) != saved.num_layers:
        raise InputError(f"--num-layers {asked['num_layers']} contradicts {folder}, which has {saved.num_layers}")
    config = replace(saved, **{name: from_flags[name] for name in of_the_run if name in from_flags} | asked)
    for name, (old, new) in config_differences(saved, config).items():
        if name in asked and (source.resumes or name not in POSITION_SETTINGS):
            cause = next((flag_name(dest) for dest in _FLAGS_OF.get(name, ()) if dest in args.given), "a flag")
            cure = "--finetune lets it change" if name in POSITION_SETTINGS else "leave the flag out"
            raise InputError(f"{cause} asks for {name} {new}, but {folder} has {old}; {cure}")
    return config


def _keeps_meaning(own: Tokenizer, saved: Tokenizer, resumes: bool) -> bool:
    """A fine-tune may also use the special tokens in another way."""
    bases = [getattr(tokenizer, "base", tokenizer) for tokenizer in (own, saved)]
    if all(type(base).__name__ == "IceTokenizer" for base in bases) and not all(base.files for base in bases):
        return getattr(own, "ids", None) == getattr(saved, "ids", None)  # its model file is optional
    if own is saved or not resumes:
        return own is saved or own.extends(saved)
    is_alike = type(bases[0]) is type(bases[1])
    return own.extends(saved) and own.eod == saved.eod and (is_alike or own.tokenize("") == saved.tokenize(""))


def check_tokenizer(args: Namespace, source: Source, saved: Tokenizer | None) -> None:
    """The job's own must give the checkpoint's ids their old meaning, and have a row of the embedding for each id."""
    own, found = args.tokenizer, source.checkpoint
    if saved and not args.replace_tokenizer and not _keeps_meaning(own, saved, source.resumes):
        raise InputError(
            f"the tokenizer {own} is not the one that {found.folder} was trained with, {saved}; leave out the "
            "tokenizer's flags to use that one, or pass --replace-tokenizer"
        )
    if found.config and own.vocab_size > found.config.softmax_vocab_size:
        raise InputError(
            f"the tokenizer has {own.vocab_size} ids, but the embedding of {found.folder} has only "
            f"{found.config.softmax_vocab_size} rows"
        )
