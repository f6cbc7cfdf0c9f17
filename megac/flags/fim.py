"""The flags of fill-in-the-middle (FIM) training."""

from argparse import ArgumentParser, Namespace

from megac.errors import InputError
from megac.flags.types import FlagGroup, flag_name, probability, require

_REFUSED = {
    "glm": "GLM's objective fills in spans already",
    "sft": "it rearranges documents, not conversations",
    "mock_data": "it rearranges the documents of --data-path",
}


def add_flags(parser: ArgumentParser) -> None:
    add, token = FlagGroup(parser, "Fill-in-the-middle"), {"metavar": "TOKEN"}
    add.switch("--fim-data", "cut documents in three at random, and move the middle to the end")
    add.value("--fim-rate", probability, 0.5, "the share of the documents that are rearranged")
    add.value("--fim-spm-rate", probability, 0.5, "the share of those with the suffix before the prefix")
    add.value("--fim-split-sample", str, None, "a token between the files of a document; each is cut apart", **token)
    add.value("--fim-fragment-rate", probability, None, "the share of a chosen document's files that are rearranged")
    add.value("--fim-no-prefix", str, None, "a text that starts with this stays as it is", metavar="TEXT")
    for part in "prefix", "middle", "suffix":
        add.value(f"--fim-{part}-token", str, f"<fim_{part}>", f"the token that announces the {part}", **token)
    add.value("--fim-pad-token", str, "<fim_pad>", "fills a sample that has become shorter", **token)
    add.value("--fim-eod-token", str, "<|endoftext|>", "ends a document, as the tokenizer's own end does", **token)


def resolve(args: Namespace) -> None:
    for name, reason in _REFUSED.items():
        if args.fim_data and getattr(args, name):
            raise InputError(f"--fim-data does not work with {flag_name(name)}: {reason}")
    if args.fim_data and args.fim_split_sample:
        require(args, "fim_fragment_rate", by="--fim-split-sample")
