"""Fill-in-the-middle (FIM), from Bavarian et al. 2022: moves the middle of a document behind its suffix."""

from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np

from megac.errors import InputError
from megac.tokenizer.chat import any_of

_MAX_BROKEN_TOKENS = 3  # a character has up to 4 bytes


def _between(ids: list[int], separators: Collection[int], change: Callable[[list[int]], list[int]]) -> list[int]:
    """Applies `change` to each run of ids between separators."""
    runs = ((is_separator, list(run)) for is_separator, run in groupby(ids, separators.__contains__))
    return [token for is_separator, run in runs for token in (run if is_separator else change(run))]


@dataclass(frozen=True)
class FillInTheMiddle:
    """The fields are the --fim-... flags, with ids in place of the tokens' text."""

    tokenizer: Any
    prefix: int
    middle: int
    suffix: int
    pad: int
    ends: Collection[int]
    rate: float = 0.5
    spm_rate: float = 0.5
    split_sample: int | None = None
    fragment_rate: float = 1.0
    no_prefix: str | None = None

    @classmethod
    def from_args(cls, args: Namespace, tokenizer: Any) -> Self:
        if tokenizer is None:
            raise InputError("--fim-data needs a tokenizer")
        if args.fim_no_prefix and not tokenizer.has_text:
            raise InputError(f"--fim-no-prefix needs a tokenizer of text, not {type(tokenizer).__name__}")
        vocab, parts = tokenizer.vocab, ("prefix", "middle", "suffix", "pad")
        texts = {f"--fim-{part}-token": getattr(args, f"fim_{part}_token") for part in parts}
        texts |= {"--fim-split-sample": args.fim_split_sample} if args.fim_split_sample else {}
        texts |= {"--fim-eod-token": args.fim_eod_token} if "fim_eod_token" in args.given else {}
        if missing := [f"{flag} {text!r}" for flag, text in texts.items() if text not in vocab]:
            raise InputError(
                f"the tokenizer lacks {', '.join(missing)}: name tokens that it has, or add these with "
                "--tokenizer-special-tokens"
            )
        return cls(
            tokenizer,
            **{part: vocab[texts[f"--fim-{part}-token"]] for part in parts},
            ends={tokenizer.eod, vocab.get(args.fim_eod_token, tokenizer.eod)},
            rate=args.fim_rate,
            spm_rate=args.fim_spm_rate,
            split_sample=vocab[args.fim_split_sample] if args.fim_split_sample else None,
            fragment_rate=args.fim_fragment_rate,
            no_prefix=args.fim_no_prefix,
        )

    def __call__(self, ids: list[int], random: np.random.Generator) -> list[int]:
        """Rearranges each document of a sample by chance. The result may be longer or shorter."""

        def fragment(ids: list[int]) -> list[int]:
            return self._rearranged(ids, random) if random.random() < self.fragment_rate else ids

        def document(ids: list[int]) -> list[int]:
            if random.random() >= self.rate:
                return ids
            if self.split_sample is not None and self.split_sample in ids:
                return _between(ids, [self.split_sample], fragment)
            return self._rearranged(ids, random)

        return _between(ids, self.ends, document)

    def _rearranged(self, ids: list[int], random: np.random.Generator) -> list[int]:
        bos = self.tokenizer.prefix_and_suffix[0]
        start = len(bos) if ids[: len(bos)] == bos else 0
        if not (parts := self._cut_in_three(ids[start:], random)):
            return ids
        prefix, middle, suffix = parts
        if random.random() < self.spm_rate:  # the paper's joint format, in which the middle continues the prefix
            return [*ids[:start], self.prefix, self.suffix, *suffix, self.middle, *prefix, *middle]
        return [*ids[:start], self.prefix, *prefix, self.suffix, *suffix, self.middle, *middle]

    def _cut_in_three(self, ids: list[int], random: np.random.Generator) -> list[list[int]] | None:
        """Cuts between characters, so that the model learns to finish a word. Without text, cuts between tokens."""
        tokenizer = self.tokenizer
        if not tokenizer.has_text:
            first, second = sorted(random.integers(len(ids) + 1, size=2))
            return [ids[:first], ids[first:second], ids[second:]]
        # A sample may start or end inside a character. Those tokens would not survive decoding, and stay as they are.
        counts, size, decode = range(min(_MAX_BROKEN_TOKENS + 1, len(ids))), len(ids), tokenizer.detokenize
        start = next((n for n in counts if not decode(ids[n : n + 8]).startswith("\ufffd")), 0)
        end = next((size - n for n in counts if not decode(ids[: size - n][-8:]).endswith("\ufffd")), size)
        text, special = decode(ids[start:end]), any_of(tokenizer.added_tokens)
        if not text or (self.no_prefix and any(t.startswith(self.no_prefix) for t in (text, special.sub("", text)))):
            return None
        spans = [match.span() for match in special.finditer(text)]  # a cut inside one moves to its start
        first, second = sorted(
            next((a for a, b in spans if a < cut < b), cut) for cut in random.integers(len(text) + 1, size=2)
        )
        prefix, middle, suffix = map(
            tokenizer.tokenize_without_special_tokens, (text[:first], text[first:second], text[second:])
        )
        return [ids[:start] + prefix, middle, suffix + ids[end:]]
