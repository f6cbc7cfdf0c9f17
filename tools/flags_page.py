"""Writes docs/flags.md from the parser. Run it after changing a flag; a test checks that the page is current."""

import re
from argparse import Action
from pathlib import Path

from megac.flags import build_parser, refused, unsupported

PAGE = Path(__file__).parents[1] / "docs" / "flags.md"
INTRODUCTION = """# Flags

`megac pretrain` and the example scripts take these flags. `python tools/flags_page.py` writes this page.

A repeated flag keeps its last value, `--x=1` is `--x 1`, and abbreviations are not accepted. A flag that is not on this
page is refused by name. [Training](training.md) explains how the flags work together.

Some flags need another. If the job would train something other than the flag says, it is refused: `--rotary-base`
without RoPE, for instance. If the result is the same, as with `--sequence-parallel` on one rank, the log
names the flag as having no effect."""


def _quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _row(action: Action) -> str:
    names = action.metavar if isinstance(action.metavar, tuple) else [action.metavar or "N"]
    value = "" if action.nargs == 0 else " " + " ".join(names) + " ..." * (action.nargs in ("*", "+"))
    choices = f" ({_quoted(list(map(str, action.choices)))})" if action.choices and not action.metavar else ""
    default = "" if action.nargs == 0 or action.default is None else f"`{action.default}`"
    first, *others = action.option_strings
    cells = _quoted([first + (" X" if choices else value), *others]), default, f"{action.help}{choices}"
    return "| " + " | ".join(cell.replace("|", r"\|").replace("%%", "%") for cell in cells) + " |"


def _table(heading: str, rows: list[str]) -> str:
    return "\n".join([heading, "|---" * (heading.count("|") - 1) + "|", *rows])


def _listed(groups: dict[str, str]) -> list[str]:
    return [f"| {kind} | {_quoted(list(map(refused.flag_of, text.split())))} |" for kind, text in groups.items()]


def page() -> str:
    parts = [INTRODUCTION]
    groups: dict[str, list[str]] = {}
    for name, flag in build_parser().flags.items():
        if flag.group and not flag.is_hidden and name == flag.action.option_strings[0]:
            groups.setdefault(flag.group, []).append(_row(flag.action))
    for title, rows in groups.items():
        parts += [f"## {title[:1].upper()}{title[1:]}", _table("| Flag | Default | Meaning |", rows)]
    refusals = {re.sub(r"--[a-z0-9-]+", r"`\g<0>`", each.reason): each.entries for each in refused.REFUSALS}
    prefixed = [
        f"| Settings of refused features: `{prefix}` | {_quoted(names.split())} |"
        for prefix, names in unsupported.IGNORED_BY_PREFIX.items()
    ]
    parts += [
        "## Accepted, with no effect",
        "None changes a result beyond rounding, or drops a check. A job names them in one line of its log.",
        _table("| Kind | Flags |", _listed(unsupported.IGNORED) + prefixed),
        "## Refused",
        "Without them the job would train something else, or lack a check or a saving that it asks for. One error "
        "lists all that a job has. A value that turns the feature off is accepted, as `--vocab-extra-ids 0` is.",
        _table("| Reason | Flags |", _listed(refusals)),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
