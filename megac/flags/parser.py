"""Parses a command line into validated `args`, before any work is done."""

import shlex
import sys
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from megac import launch_env
from megac.errors import InputError
from megac.flags import (
    blockers,
    dependencies,
    experts,
    fim,
    fp8,
    from_checkpoint,
    fsdp,
    glm,
    lora,
    mamba,
    mla,
    model,
    mtp,
    parallel,
    sft,
    training,
    unsupported,
)
from megac.flags.from_checkpoint import StartCheckpoint, find_start_checkpoint

_FAMILIES = glm, mamba, experts, mtp
# The flags in groups with these titles may change when a job is requeued. The others make up `args.recipe`.
_NOT_IN_RECIPE = ("Evaluation and stopping", "Checkpoints", "Safety checks", "Logs", "Profiling", "Devices")


class Flag(NamedTuple):
    action: Action
    group: str  # the title of its argument group

    @property
    def is_hidden(self) -> bool:
        return self.action.help == SUPPRESS


class FlagParser(ArgumentParser):
    """Records each flag as it is added, since argparse has no public way to list them. It raises instead of exiting.

    A flag that is added again replaces the earlier one, so a script may define any name for itself.
    """

    def __init__(self) -> None:
        self.flags: dict[str, Flag] = {}  # by name and by alias
        super().__init__(usage="%(prog)s FLAGS", allow_abbrev=False, conflict_handler="resolve")

    def record(self, action: Action, group: str = "") -> Action:
        self.flags |= dict.fromkeys(action.option_strings, Flag(action, group))
        return action

    def add_argument(self, *names: Any, **options: Any) -> Action:
        return self.record(super().add_argument(*names, **options))

    def add_argument_group(self, *title: Any, **options: Any) -> Any:
        group = super().add_argument_group(*title, **options)
        return _RecordingGroup(self, group, group.title or "")

    def add_mutually_exclusive_group(self, **options: Any) -> Any:
        return _RecordingGroup(self, super().add_mutually_exclusive_group(**options), "")

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


class _RecordingGroup:
    """Wraps an argument group, and records its flags in the parser."""

    def __init__(self, parser: FlagParser, group: Any, title: str) -> None:
        self._parser, self._group, self._title = parser, group, title

    def add_argument(self, *names: Any, **options: Any) -> Action:
        return self._parser.record(self._group.add_argument(*names, **options), self._title)

    def add_mutually_exclusive_group(self, **options: Any) -> "_RecordingGroup":
        return _RecordingGroup(self._parser, self._group.add_mutually_exclusive_group(**options), self._title)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def build_parser() -> FlagParser:
    parser = FlagParser()
    for module in (unsupported, model, fp8, mla, parallel, fsdp, training, fim, sft, lora, *_FAMILIES):
        module.add_flags(parser)
    return parser


def parse_args(
    argv: Sequence[Any] | str | None = None,
    extra_args_provider: Callable[[ArgumentParser], ArgumentParser | None] | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    world_size: int | None = None,
) -> Namespace:
    """Returns Megatron's `args`. `args_defaults` fills the attributes that are still None.

    Flags that only training needs, such as --lr, may be left out. Beside Megatron's attributes, `args` has:

        model_config    the ModelConfig
        tokenizer       the tokenizer, or None if the flags give only the vocabulary size
        given           the attributes that the command line set
        ignored_flags   the flags that have no effect on this job
        recipe          the given flags that define the training run, as text
    """
    parser = build_parser()
    builtin = dict(parser.flags)
    defaults = {name: parser.get_default(name) for name in (*from_checkpoint.INHERITED, "use_rope_scaling")}
    extended = (extra_args_provider(parser) if extra_args_provider else None) or parser
    argv = sys.argv[1:] if argv is None else shlex.split(argv) if isinstance(argv, str) else argv
    words = [str(word) for word in argv]
    args, unparsed, errors = blockers.parse(extended, words)

    names = list(dict.fromkeys(word.partition("=")[0] for word in words if word.startswith("--")))
    given = {name: parser.flags[name] for name in names if name in parser.flags}
    given_builtin = {name: flag for name, flag in given.items() if flag is builtin.get(name)}
    hidden = {name: flag.action for name, flag in given_builtin.items() if flag.is_hidden}
    blockers.refuse(args, hidden, unparsed, parser.flags, errors)
    unparsed_names = {word.partition("=")[0] for word in unparsed}
    args.ignored_flags = [name for name in names if name in hidden or name in unparsed_names]
    args.given = frozenset(flag.action.dest for flag in given.values())
    args.recipe = _recipe(args, given, parser)

    for name, value in (args_defaults or {}).items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)
    # A script's own default counts as given, so that a checkpoint does not override it.
    args.given |= {name for name, default in defaults.items() if getattr(args, name, default) != default}
    args.world_size = world_size or launch_env.size()
    args.rank, args.local_rank = launch_env.rank(), launch_env.local_rank()
    _resolve(args)
    dependencies.check(args, {flag.action.dest: name for name, flag in given_builtin.items()})
    return args


def _recipe(args: Namespace, given: Mapping[str, Flag], parser: FlagParser) -> str:
    """Checkpoints of a fine-tune store a hash of this text, so its form must not change."""
    excluded = {flag.action.dest for flag in parser.flags.values() if flag.group.startswith(_NOT_IN_RECIPE)}
    attributes = {flag.action.dest for flag in given.values() if not flag.is_hidden} - excluded
    return repr([(name, getattr(args, name, None)) for name in sorted(attributes)])


def _resolve(args: Namespace) -> None:
    """Validates the flags and derives the other attributes. Each step needs those before it."""
    parallel.set_data_parallel_size(args)
    mla.resolve_aliases(args)
    model.resolve_aliases(args)
    fsdp.resolve_aliases(args)
    fp8.resolve(args)
    training.check_checkpoint_and_profile_flags(args)
    start = _find_start_checkpoint(args)
    for module in (*_FAMILIES, fim, sft, training):
        module.resolve(args)
    settings = {key: value for module in (lora, *_FAMILIES) for key, value in module.model_settings(args).items()}
    model.resolve(args, start, settings)
    sft.set_chat_template(args)
    experts.refuse_unimplemented(args)
    parallel.resolve(args)


def _find_start_checkpoint(args: Namespace) -> StartCheckpoint | None:
    """Leaves a missing checkpoint for `pretrain` to report, so that flags can be checked on any machine."""
    if not args.use_checkpoint_args:
        with suppress(InputError, OSError):
            return find_start_checkpoint(args)
        return None
    if not (start := find_start_checkpoint(args)):
        raise InputError("--use-checkpoint-args needs a checkpoint in --load or --pretrained-checkpoint")
    if args.num_layers is None and not (args.hybrid_layer_pattern or args.hybrid_override_pattern):
        args.num_layers = start.checkpoint.model_config().num_layers
    return start
