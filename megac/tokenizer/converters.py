"""Converts other formats to a fast tokenizer, which is Hugging Face's name for a `tokenizers.Tokenizer`."""

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from megac.core.textfiles import FilePath, numbered_lines, read_json_object
from megac.errors import InputError
from megac.tokenizer.base import BYTES_TO_UNICODE
from megac.tokenizer.sentencepiece import BPE, NORMAL, UNIGRAM, UNKNOWN, USER_DEFINED, ModelProto

SPACE = "\u2581"  # SentencePiece's symbol for a space


def _read_merges(path: FilePath, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for number, line in numbered_lines(path):
        if line.startswith("#version"):
            continue
        pair = line.split()
        if len(pair) != 2 or not all(piece in vocab for piece in (*pair, "".join(pair))):
            raise InputError(f"{path}, line {number}: {line[:80]!r} is not two pieces that the vocabulary can merge")
        merges.append((pair[0], pair[1]))
    # A truncated file would still tokenize, to other ids. Added tokens have no merge either, but they are seldom the
    # concatenation of two pieces.
    reachable = {piece for piece in vocab if len(piece) == 1} | set(map("".join, merges))
    unreachable = [piece for piece in vocab if piece not in reachable and len(piece) <= 256]
    lost = [
        piece
        for piece in unreachable
        if any(piece[:i] in reachable and piece[i:] in reachable for i in range(len(piece)))
    ]
    if len(lost) > len(vocab) // 100:
        raise InputError(
            f"{path} has no merge for {len(lost)} pieces of the vocabulary, such as {lost[0]!r}: "
            "it is truncated, or the two are not a pair"
        )
    return merges


def byte_level(vocab: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    fast = Tokenizer(models.BPE(vocab, merges))
    fast.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    fast.decoder = decoders.ByteLevel()
    return fast


def from_ranks(ranks: dict[bytes, int], pattern: str, special_tokens: list[str]) -> Tokenizer:
    """tiktoken merges the two neighbors that make the token of the lowest rank. The special tokens come first."""
    vocab = {"".join(BYTES_TO_UNICODE[byte] for byte in token): rank for token, rank in ranks.items()}
    splits = ((text[:at], text[at:]) for text in vocab for at in range(1, len(text)))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    if shared := [token for token in special_tokens if token in vocab]:
        raise InputError(f"the special token {shared[0]!r} is also an ordinary one, which tokenizer.json cannot hold")
    fast = byte_level({token: number for number, token in enumerate(special_tokens)} | vocab, merges)
    fast.model.ignore_merges = True  # a word that is a token is not split
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    fast.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    fast.add_special_tokens(special_tokens)
    return fast


def from_vocab_and_merges(vocab_file: FilePath, merge_file: FilePath, required_token: str | None = None) -> Tokenizer:
    vocab = read_json_object(vocab_file)
    for piece, token in vocab.items():
        if type(token) is not int or not 0 <= token < 2**31:
            raise InputError(f"{vocab_file} is not a vocabulary: {piece!r:.40} has {token!r:.40}, expected an id")
    if required_token and required_token not in vocab:
        raise InputError(f"{vocab_file} has no entry for {required_token}")
    return byte_level(vocab, _read_merges(merge_file, vocab))


def space_decoder(has_dummy_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_dummy_prefix)


def _merges(proto: ModelProto) -> list[tuple[str, str]]:
    """SentencePiece merges into the piece with the best score first. Among equal scores it extends the leftmost."""
    scores = {piece.text: piece.score for piece in proto.pieces if piece.kind == NORMAL}
    ranked = sorted(scores, key=lambda text: (-scores[text], -len(text)))
    splits = ((text[:at], text[at:]) for text in ranked for at in range(len(text) - 1, 0, -1))
    return [(left, right) for left, right in splits if left in scores and right in scores]


def from_sentencepiece(proto: ModelProto, legacy: bool = True) -> Tokenizer:
    """Adds no special tokens. `legacy`, as in transformers, puts the dummy prefix after a special token too."""
    if proto.model_type not in (BPE, UNIGRAM) or proto.treat_whitespace_as_suffix or not proto.escape_whitespaces:
        raise InputError("only a BPE or Unigram model that marks the start of a word has a tokenizer.json")
    unknown = next(number for number, piece in enumerate(proto.pieces) if piece.kind == UNKNOWN)
    user_defined = sorted((piece.text for piece in proto.pieces if piece.kind == USER_DEFINED), key=len, reverse=True)
    if proto.model_type == UNIGRAM:
        fast = Tokenizer(models.Unigram([piece[:2] for piece in proto.pieces], unknown, proto.byte_fallback))
    else:
        vocab = {piece.text: number for number, piece in enumerate(proto.pieces)}
        options = {"fuse_unk": True, "byte_fallback": proto.byte_fallback, "ignore_merges": bool(user_defined)}
        fast = Tokenizer(models.BPE(vocab, _merges(proto), unk_token=proto.pieces[unknown].text, **options))
    steps: list[normalizers.Normalizer] = []
    splits: list[pre_tokenizers.PreTokenizer] = []
    if proto.precompiled_charsmap:
        steps += [normalizers.Precompiled(proto.precompiled_charsmap)]
    if proto.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(rf"\A +|[ {SPACE}]+\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    steps.append(normalizers.Replace(" ", SPACE))
    if proto.add_dummy_prefix and legacy:
        steps.append(normalizers.Prepend(SPACE))
    elif proto.add_dummy_prefix:
        splits.append(pre_tokenizers.Metaspace(SPACE, "first", split=False))
    if user_defined:
        pattern = "|".join("".join(f"\\x{{{ord(character):x}}}" for character in text) for text in user_defined)
        splits.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    fast.normalizer, fast.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Sequence(splits)
    fast.decoder = space_decoder(proto.add_dummy_prefix)
    return fast
