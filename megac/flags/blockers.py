"""Finds every flag that megac cannot take, so that one error lists them all."""

import difflib
import re
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from megac.errors import InputError
from megac.flags import experts, fp8, refused, unsupported


def name_of(word: str) -> str:
    return word.partition("=")[0]


def _without(words: Sequence[str], names: Collection[str]) -> list[str]:
    """Removes the flags of these names, with their values."""
    starts = [0, *(at for at, word in enumerate(words) if word.startswith("--")), len(words)]
    return [word for a, b in pairwise(starts) if a < b and name_of(words[a]) not in names for word in words[a:b]]


def parse(parser: ArgumentParser, words: Sequence[str]) -> tuple[Namespace, list[str], list[str]]:
    """Returns the attributes, the unknown words, and the errors of the flags that were left out for a bad value."""
    errors: list[str] = []
    while True:
        try:
            return *parser.parse_known_args(words), errors
        except InputError as error:  # argparse stops at the first
            named = re.match(r"argument (\S+):", str(error))
            if not named or (rest := _without(words, named[1].split("/"))) == list(words):
                raise _error([*errors, str(error)]) from None
            errors.append(str(error))
            words = rest


def _unknown(unparsed: Sequence[str], known: Collection[str]) -> Iterator[str]:
    """A word after an unknown flag is taken to be its value."""
    if unparsed and not unparsed[0].startswith("-"):
        yield f"{unparsed[0] or repr('')} is not a flag, nor the value of one"
    for name in dict.fromkeys(name_of(word) for word in unparsed if re.match(r"--|-[a-zA-Z]", word)):
        if name not in unsupported.PREFIXED and not refused.by_pattern(name):
            similar = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
            yield f"{name} is not a flag that megac implements" + (f"; did you mean {similar[0]}?" if similar else "")


def _refused(args: Namespace, hidden: Mapping[str, Action], unparsed: Sequence[str]) -> Iterator[str]:
    """One line for each feature."""
    is_on = {name: getattr(args, action.dest) not in (action.default, "") for name, action in hidden.items()}
    found = {name: refused.by_name(name) for name in hidden if is_on[name]}
    found |= {name: refused.by_pattern(name) for name in map(name_of, unparsed) if name not in unsupported.PREFIXED}
    for refusal in filter(None, dict.fromkeys(found.values())):
        names = [name for name in found if found[name] is refusal]
        yield f"{', '.join(names)} {'are' if len(names) > 1 else 'is'} refused: {refusal.reason}"


def _error(blockers: Sequence[str]) -> InputError:
    if len(blockers) == 1:
        return InputError(blockers[0])
    return InputError("\n  - ".join([f"{len(blockers)} things block this job:", *blockers]))


def refuse(
    args: Namespace, hidden: Mapping[str, Action], unparsed: Sequence[str], known: Collection[str], errors: list[str]
) -> None:
    """`hidden` has the hidden flags that were given, and `known` names all flags."""
    blockers = [*_refused(args, hidden, unparsed), *_unknown(unparsed, known), *errors, *fp8.blockers(args)]
    if blockers := blockers + (experts.blockers(list(map(name_of, unparsed))) if args.num_experts else []):
        raise _error(blockers)
