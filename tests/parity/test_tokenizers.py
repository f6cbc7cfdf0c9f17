"""AutoTokenizer and megac give the same ids: for every export, and for every kind of folder that is imported."""

import json

import pytest
from support.checkpoints import run
from support.models import TINY
from support.peers import assert_agree, open_peer
from support.tokenizers import EXPORTED, folder_with, text_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import megac
from megac.model import ModelConfig
from megac.model.models import build_model
from megac.tokenizer import NullTokenizer

LLAMA = {"normalization": "RMSNorm", "gate": "first", "position_embedding_type": "rope", "add_bias_linear": False}
MAMBA = {"normalization": "RMSNorm", "position_embedding_type": "none", "add_bias_linear": False}
MAMBA |= {"mamba_state_dim": 16, "mamba_head_dim": 8, "mamba_num_groups": 2}
FAMILIES = {
    "gpt2": {},
    "llama": LLAMA,
    "qwen2": LLAMA | {"add_qkv_bias": True},
    "qwen3": LLAMA | {"qk_layernorm": True},
    "mamba2": MAMBA | {"hybrid_layer_pattern": "MM"},
    "nemotron_h": MAMBA | {"hybrid_layer_pattern": "M*"},
}
TEXTS = ["", " ", "the net", " in 2024.", "".join(map(chr, range(300))), *(text_of(n, n) for n in range(60))]


def exported(folder, family, tokenizer):
    model = build_model(ModelConfig(**TINY | {"vocab_size": tokenizer.vocab_size} | FAMILIES[family])).eval()
    megac.checkpoint.save(folder / "ours", 1, model, tokenizer=tokenizer)
    run("export", folder / "ours", folder / "theirs")
    return folder / "theirs"


def assert_same_ids(ours, theirs, texts=TEXTS):
    assert [theirs.encode(text) for text in texts] == [ours.tokenize(text) for text in texts]
    assert (theirs.eos_token_id, len(theirs)) == (ours.eod, ours.vocab_size)


def imported(source, destination):
    run("import", source, destination)
    return megac.checkpoint.find(destination).tokenizer()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", [*EXPORTED, "ids"])
def test_an_export_gives_the_training_ids_and_imports_again(tmp_path, name, family):
    ours, texts = (NullTokenizer(256), ["", "1 255  7\n0"]) if name == "ids" else (EXPORTED[name](tmp_path), TEXTS)
    folder = exported(tmp_path, family, ours)
    theirs, config = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    assert_same_ids(ours, theirs, texts)
    assert config.eos_token_id == ours.eod
    assert config.model_type == ("llama" if family == "qwen2" and name != "hf qwen" else family)
    again = imported(folder, tmp_path / "again")
    assert_same_ids(again, theirs, texts)
    assert name == "ids" or (again.extends(ours.fingerprint) and ours.extends(again.fingerprint))
    if theirs.is_fast:
        assert theirs.decode(ids := ours.tokenize_without_special_tokens(texts[2 % len(texts)])) == ours.detokenize(ids)


def test_a_qwen2_that_is_exported_as_a_llama_computes_the_same(tmp_path, rng):
    tokenizer = EXPORTED["gpt2"](tmp_path)
    model = build_model(ModelConfig(**TINY | {"vocab_size": tokenizer.vocab_size} | FAMILIES["qwen2"])).eval()
    for parameter in model.parameters():
        parameter.assign(parameter.gather() + rng.normal(0, 0.2, parameter.whole_shape))
    megac.checkpoint.save(tmp_path / "ours", 1, model, tokenizer=tokenizer)
    run("export", tmp_path / "ours", tmp_path / "theirs")
    run("import", tmp_path / "theirs", tmp_path / "again")
    for each in (model, megac.load(tmp_path / "again")):
        assert_agree(each, open_peer(tmp_path / "theirs"))


def added_token(content, **flags):
    return {"content": content, "special": True, "normalized": False} | flags


END = {"eos_token": "<|endoftext|>"}
PIECES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
NEW = {
    "added_tokens_decoder": {"360": added_token("<|end|>", rstrip=True), "361": added_token("<MASK>", special=False)}
}
GEMMA_TOKENS = {0: "<unk>", 1: "<s>", 2: "</s>", 360: "<pad>", 361: "<eos>", 362: "<bos>", 363: "<mask>"}
GEMMA = {"added_tokens_decoder": {str(number): added_token(text) for number, text in GEMMA_TOKENS.items()}}
CHAT = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
# The source of the vocabulary, the other files, and tokenizer_config.json.
FOLDERS = {
    **{
        f"{name} {source} {key}": (source, {}, {"tokenizer_class": name, **END, key: True})
        for name in ("GPT2Tokenizer", "Qwen2TokenizerFast")
        for source in ("json", "vocab")
        for key in ("add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens")
    },
    **{
        f"{name} {source} {key}": (source, {}, {"tokenizer_class": name, "eos_token": "</s>", key: value} | NEW)
        for name in ("LlamaTokenizer", "PreTrainedTokenizerFast")
        for source in ("bpe", "bpe json", "bpe nfkc")
        for key, value in {
            "add_bos_token": True,
            "add_eos_token": True,
            "legacy": False,
            "add_prefix_space": False,
        }.items()
    },
    "legacy": ("bpe", {}, {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_bos_token": False}),
    "unigram": ("unigram", {}, {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True}),
    "neox": ("json", {}, {"tokenizer_class": "GPTNeoXTokenizer", "pad_token": None, "add_bos_token": True}),
    "llama over bytes": ("json", {}, {"tokenizer_class": "LlamaTokenizerFast", **END}),
    "new roles": ("json", {}, {"mask_token": "<MASK>", "pad_token": "<note>", "eot_token": "<|end|>", **END}),
    "extra tokens": ("json", {}, {"additional_special_tokens": ["<note>", "<|end|>"], **END}),
    "extra by name": ("json", {}, {"extra_special_tokens": {"note_token": "<note>"}, **END}),
    "older files": (
        "bpe",
        {
            "added_tokens.json": {"<note>": 361, "<|end|>": 360},
            "special_tokens_map.json": {"eos_token": {"content": "<|end|>", "lstrip": True, "normalized": False}},
        },
        {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", "add_bos_token": True, "chat_template": CHAT},
    ),
    "templates": ("json", {"chat_template.jinja": CHAT, "additional_chat_templates/tools.jinja": "tools"}, END),
}


def model_in(folder, family="llama", **settings):
    sizes = {"vocab_size": 384, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {} if family == "gpt2" else {"intermediate_size": 16, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, **sizes, **more, bos_token_id=None, eos_token_id=None, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def assert_round_trip(source, folder):
    theirs = AutoTokenizer.from_pretrained(source)
    assert_same_ids(imported(source, folder / "ours"), theirs)
    run("export", folder / "ours", folder / "back")
    back = AutoTokenizer.from_pretrained(folder / "back")
    assert [back.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    for name in ("chat_template", "special_tokens_map", "added_tokens_encoder", "model_max_length", "padding_side"):
        assert getattr(back, name) == getattr(theirs, name)
    kinds = [json.loads((each / "config.json").read_text())["model_type"] for each in (source, folder / "back")]
    assert kinds[0] == kinds[1]


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folders_tokenizer_is_imported_and_exported_unchanged(tmp_path, case):
    source, files, settings = FOLDERS[case]
    assert_round_trip(folder_with(model_in(tmp_path / "theirs"), source, files, **settings), tmp_path)


@pytest.mark.parametrize("source", ["json", "vocab"])
@pytest.mark.parametrize("family", ["gpt2", "qwen2", "qwen3"])
def test_without_settings_the_model_type_chooses_the_class(tmp_path, family, source):
    assert_round_trip(folder_with(model_in(tmp_path / "theirs", family), source), tmp_path)


@pytest.mark.parametrize(
    "family, source, settings",
    [
        ("gemma2", "bpe json", {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, **PIECES} | GEMMA),
        ("gemma2", "bpe json", {"tokenizer_class": "GemmaTokenizerFast", "add_prefix_space": True} | GEMMA),
        ("gemma2", "bpe json", GEMMA),
        ("phi3", "bpe json", {"tokenizer_class": "LlamaTokenizer", "legacy": False, **PIECES} | NEW),
        ("olmo2", "json", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, **END}),
        ("gpt_neox", "json", {"added_tokens_decoder": {"330": added_token("<|padding|>")}}),
        ("gpt_neox", "json", {"tokenizer_class": "GPT2Tokenizer"}),
        ("smollm3", "json", {"tokenizer_class": "PreTrainedTokenizerFast", **END}),
    ],
)
def test_a_family_gets_the_class_that_transformers_gives_it(tmp_path, family, source, settings):
    assert_round_trip(
        folder_with(model_in(tmp_path / "theirs", family, pad_token_id=None), source, **settings), tmp_path
    )
