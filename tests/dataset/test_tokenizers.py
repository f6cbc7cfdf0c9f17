"""Each tokenizer, built from its flags."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from megac import InputError
from megac.cli import main
from megac.data.indexed_dataset import IndexedDataset
from megac.glm import GLMTokenizer
from megac.tokenizer import add_tokenizer_flags, build_tokenizer, load_tokenizer

RECORDED = Path(__file__).parents[1] / "data" / "megatron"
GPT2 = "GPT2BPETokenizer --vocab-file in/vocab.json --merge-file in/merges.txt"
HUGGING_FACE = "HuggingFaceTokenizer --tokenizer-model in"
PIECES = [
    f"{name}Tokenizer --tokenizer-model in/pieces.model" for name in ("GPTSentencePiece", "Llama2", "SentencePiece")
]
TEXT = "The tall heron \U0001f600 counts"


def build(flags):
    parser = argparse.ArgumentParser()
    add_tokenizer_flags(parser)
    return build_tokenizer(parser.parse_args(f"--tokenizer-type {flags}".split()))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(RECORDED / name, folder)
    settings = {"vocab_size": 330, "model_type": "bpe", "byte_fallback": True, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input=RECORDED / "corpus.jsonl", model_prefix=folder / "pieces", **settings
    )
    fast = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(f"{folder}/vocab.json", f"{folder}/merges.txt"))
    fast.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    fast.decoder = tokenizers.decoders.ByteLevel()
    fast.add_special_tokens(["<|endoftext|>", "<s>", "<pad>"])
    fast.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", fast.token_to_id("<s>"))])
    fast.enable_truncation(3)
    fast.save(f"{folder}/tokenizer.json")
    roles = {"eos_token": {"content": "<|endoftext|>"}, "bos_token": "<s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    return folder


@pytest.fixture(autouse=True)
def _models_in_a_scratch_folder(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(models, "in")


@pytest.mark.parametrize("flags", ["ByteTokenizer", "NullTokenizer --vocab-size 9", GPT2, HUGGING_FACE, *PIECES])
def test_a_tokenizer_round_trips_and_saves_without_its_original_files(flags):
    tokenizer, text = build(flags), "8 0 3" if "Null" in flags else TEXT
    ids = tokenizer.tokenize(text)
    assert tokenizer.detokenize(ids).removeprefix("<s>") == text
    assert sorted(tokenizer.vocab.values()) == list(range(tokenizer.vocab_size))
    shutil.rmtree("in")
    loaded = load_tokenizer("saved", json.loads(json.dumps(tokenizer.save("saved"))))
    assert (loaded.tokenize(text), loaded.eod, loaded.pad, loaded.vocab) == (
        ids,
        tokenizer.eod,
        tokenizer.pad,
        tokenizer.vocab,
    )


@pytest.mark.parametrize("flags", ["ByteTokenizer", GPT2])
def test_bytes_decode_to_valid_text_and_endoftext_in_a_text_is_not_special(flags):
    tokenizer = build(flags)
    assert tokenizer.detokenize(tokenizer.tokenize("a\U0001f600")[:-1]) == "a\ufffd"
    assert tokenizer.eod not in tokenizer.tokenize("<|endoftext|>")
    assert tokenizer.detokenize([tokenizer.eod]) == "<|endoftext|>"


def test_sentencepiece_variants_add_their_own_tokens():
    plain, llama, extended = map(build, PIECES)
    ids = sentencepiece.SentencePieceProcessor("in/pieces.model").encode(TEXT)
    assert (plain.tokenize(TEXT), plain.eod, plain.vocab_size) == (ids, 2, 330)
    assert llama.tokenize(TEXT) == [1, *ids]
    assert (extended.eod, extended.pad, extended.vocab_size) == (332, 334, 335)
    assert extended.tokenize(f"{TEXT}<MASK></s>") == [*ids, 333, 2]
    assert extended.detokenize([*ids, 333, 2]) == f"{TEXT} <MASK> </s>"


def test_hugging_face_adds_its_tokens_and_never_truncates():
    gpt2, tokenizer = build(GPT2), build(HUGGING_FACE)
    assert tokenizer.tokenize(TEXT) == [tokenizer.vocab["<s>"], *gpt2.tokenize(TEXT)]
    assert build(f"{HUGGING_FACE} --tokenizer-hf-no-include-special-tokens").tokenize(TEXT) == gpt2.tokenize(TEXT)
    assert (tokenizer.eod, tokenizer.pad) == (gpt2.eod, tokenizer.vocab["<pad>"])
    Path("in/tokenizer_config.json").write_text("{}")
    Path("in/config.json").write_text('{"eos_token_id": [7, 8]}')
    assert load_tokenizer("saved", build(HUGGING_FACE).save("saved")).eod == 7


def edit(path, change):
    record = json.loads(Path(path).read_bytes())
    change(record)
    Path(path).write_text(json.dumps(record, indent=3, sort_keys=True), encoding="utf-8-sig", newline="\r\n")


def test_a_fingerprint_follows_the_ids_and_not_the_files():
    bare = f"{HUGGING_FACE} --tokenizer-hf-no-include-special-tokens"
    kinds = ["ByteTokenizer", "NullTokenizer --vocab-size 257", "IceTokenizer", GPT2, HUGGING_FACE, bare, *PIECES]
    fingerprints = [build(flags).fingerprint for flags in kinds]
    assert len({*fingerprints, GLMTokenizer(build(GPT2)).fingerprint}) == len(kinds) + 1
    edit("in/vocab.json", len)
    edit("in/tokenizer.json", lambda record: record.update(truncation=None, decoder=None))
    edit("in/tokenizer.json", lambda record: record["pre_tokenizer"].update(trim_offsets=False))
    Path("in/chat_template.jinja").write_text("{{ messages }}")
    assert [load_tokenizer("saved", build(flags).save("saved")).fingerprint for flags in kinds] == fingerprints


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record["model"]["merges"].reverse(),
        lambda record: record["model"]["vocab"].update(
            a=record["model"]["vocab"]["b"], b=record["model"]["vocab"]["a"]
        ),
        lambda record: record.update(normalizer={"type": "Lowercase"}),
    ],
)
def test_a_changed_tokenizer_has_another_fingerprint(change):
    original = build(HUGGING_FACE)
    edit("in/tokenizer.json", change)
    assert build(HUGGING_FACE).fingerprint != original.fingerprint
    assert not build(HUGGING_FACE).extends(original)


def test_a_stored_fingerprint_stays_valid():
    assert [build(flags).fingerprint for flags in ("ByteTokenizer", GPT2)] == [
        "bytes-257-a53169491af2-74234e98afe7-f820e3338049",
        "hf-330-6bfac64912a1-17cfc63aefd4-d54c645fdbc2",
    ]


def test_a_tokenizer_extends_one_to_which_it_only_adds_tokens():
    gpt2, plain, nine = build(GPT2), build(PIECES[0]), build("NullTokenizer --vocab-size 9")
    larger = [build(HUGGING_FACE), GLMTokenizer(gpt2), build(PIECES[2]), build("NullTokenizer --vocab-size 999")]
    for big, small in zip(larger, [gpt2, gpt2, plain, nine], strict=True):
        assert [other for other in (gpt2, plain, nine) if big.extends(other.fingerprint)] == [small]
        assert big.extends(big)
        assert not small.extends(big)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"paths": []}, "got `array` - at `\\$.paths`"),
        ({"glm_ids": [1, 2]}, "length 6"),
        ({"settings": {"size": 9}}, "unexpected keyword argument 'size'"),
    ],
)
def test_a_damaged_description_is_named(change, message):
    description = build("NullTokenizer --vocab-size 9").save("saved")
    with pytest.raises(InputError, match=f"saved: the tokenizer's description is damaged: .*{message}"):
        load_tokenizer("saved", description | change)


def test_the_stored_width_covers_the_largest_id():
    """Id 65536 on a small base vocabulary."""
    Path("in/vocab.json").write_text(json.dumps(build(GPT2).vocab | {"<|endoftext|>": 65536}))
    Path("in.txt").write_text("a")
    main(f"preprocess --input in.txt --output-prefix out --append-eod --tokenizer-type {GPT2}".split())
    assert IndexedDataset("out_text_document")[0][-1] == 65536


def test_a_byte_that_the_vocabulary_lacks_is_not_dropped():
    Path("in/vocab.json").write_text(
        json.dumps({piece: token for piece, token in build(GPT2).vocab.items() if piece != "~"})
    )
    with pytest.raises(InputError, match="no entry"):
        build(GPT2).tokenize("a~b")


@pytest.mark.parametrize(
    "flags, name, content, message",
    [
        (GPT2, "vocab.json", '{"a": 1,\n}', r"vocab\.json, line 2"),
        (GPT2, "vocab.json", '{"a": 1}', r"no entry for <\|endoftext"),
        (GPT2, "vocab.json", '{"a": "b"}', "not a vocabulary: 'a' has 'b'"),
        (GPT2, "merges.txt", "", r"merges\.txt has no merge for \d+ pieces .* it is truncated"),
        (GPT2, "merges.txt", "#version: 0.2\nh e\nh\n", r"merges\.txt, line 3"),
        (HUGGING_FACE, "tokenizer.json", "{}", "not a tokenizer"),
        (HUGGING_FACE, "tokenizer_config.json", "{}", "set eos_token"),
        (f"{HUGGING_FACE}/gpt2", "other", "", "takes a folder with a tokenizer"),
        (PIECES[0], "pieces.model", "text", "not a SentencePiece model"),
        (PIECES[0], "pieces.model", "", "not a SentencePiece model"),
        ("GPT2BPETokenizer", "other", "", "needs --vocab-file"),
    ],
)
def test_bad_tokenizer_files_are_named(flags, name, content, message):
    Path("in", name).write_text(content)
    with pytest.raises(InputError, match=message):
        build(flags)
