"""From a command line to checked settings, before any work is done."""

import difflib
import shlex
import sys
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from megac import launch_env
from megac.errors import InputError
from megac.flags import data, dependencies, from_checkpoint, glm, mamba, model, optimization, parallel, run, unsupported
from megac.flags.from_checkpoint import Source, find_source

_FAMILIES = glm, mamba
# The flags of these sections may change when a job is requeued.
_OUTSIDE_THE_RECIPE = ("Evaluation and stopping", "Checkpoints", "Safety checks", "Logs", "Profiling", "Devices")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def build_parser() -> ArgumentParser:
    """A flag that is added again replaces the earlier one, so a script may define any name for itself."""
    parser = _Parser(usage="%(prog)s FLAGS", allow_abbrev=False, conflict_handler="resolve")
    for module in (unsupported, model, optimization, parallel, data, run, *_FAMILIES):
        module.add_flags(parser)
    return parser


def _read(parser: ArgumentParser, words: list[str]) -> tuple[Namespace, dict[str, Action]]:
    """Also the actions of the flags that were typed."""
    args, rest = parser.parse_known_args(words)
    actions = parser._option_string_actions
    names = list(dict.fromkeys(word.partition("=")[0] for word in words if word.startswith("--")))
    if unknown := unsupported.unexplained(rest):
        close = difflib.get_close_matches(unknown, actions, n=1, cutoff=0.85)
        kind = "a flag that megac implements" if unknown.startswith("-") else "a flag, nor the value of one"
        raise InputError(f"{unknown} is not {kind}" + (f"; did you mean {close[0]}?" if close else ""))
    typed = {name: actions[name] for name in names if name in actions}
    args.given = frozenset(action.dest for action in typed.values())
    args.ignored_flags = unsupported.sift(args, {name: actions.get(name) for name in names})
    sections = (group for group in parser._action_groups if (group.title or "").startswith(_OUTSIDE_THE_RECIPE))
    outside = {action.dest for group in sections for action in group._group_actions}
    recipe = {action.dest for action in typed.values() if action.help != SUPPRESS} - outside
    args.recipe = repr([(name, getattr(args, name, None)) for name in sorted(recipe)])
    return args, typed


def _source(args: Namespace) -> Source | None:
    """A missing checkpoint is for the job to report, so that flags can be checked on any machine."""
    if not args.use_checkpoint_args:
        with suppress(InputError, OSError):
            return find_source(args)
        return None
    if not (source := find_source(args)):
        raise InputError("--use-checkpoint-args needs a checkpoint in --load or --pretrained-checkpoint")
    if args.num_layers is None and not (args.hybrid_layer_pattern or args.hybrid_override_pattern):
        args.num_layers = source.checkpoint.model_config().num_layers
    return source


def parse_args(
    argv: Sequence[Any] | str | None = None,
    extra_args_provider: Callable[[ArgumentParser], ArgumentParser | None] | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    world_size: int | None = None,
) -> Namespace:
    """Megatron's namespace, with `model_config`, and with `tokenizer` (None if the flags name no more than its size).

    `args_defaults` fills the attributes that are still None. What only training needs may be left out.
    """
    parser = build_parser()
    ours = set(parser._actions)
    defaults = {name: parser.get_default(name) for name in (*from_checkpoint.KEPT_UNLESS_GIVEN, "use_rope_scaling")}
    if extra_args_provider:
        parser = extra_args_provider(parser) or parser
    words = sys.argv[1:] if argv is None else shlex.split(argv) if isinstance(argv, str) else argv
    args, typed = _read(parser, [str(word) for word in words])
    for name, value in (args_defaults or {}).items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)
    # A script's own default counts as given, so that a checkpoint does not overrule it.
    args.given |= {name for name, default in defaults.items() if getattr(args, name, default) != default}
    args.world_size, args.rank, args.local_rank = (
        world_size or launch_env.size(),
        launch_env.rank(),
        launch_env.local_rank(),
    )

    parallel.count_data_ranks(args)
    model.translate_old_spellings(args)
    run.resolve(args)
    source = _source(args)
    for module in (*_FAMILIES, data, optimization):
        module.resolve(args)
    model.resolve(args, source, {key: value for f in _FAMILIES for key, value in f.model_settings(args).items()})
    parallel.resolve(args)
    dependencies.check(args, {action.dest: name for name, action in typed.items() if action in ours})
    return args
