"""Tokenizer and generation settings survive conversion and take effect. tests/parity compares with transformers."""

import json

import pytest
from support.checkpoints import edit_json, run
from support.families import OLMO2
from support.models import tiny_gpt
from support.tokenizers import EXPORTED, TOKENIZERS, folder_with, text_of

import megac
from megac.tokenizer import ByteTokenizer, NullTokenizer, load_tokenizer
from megac.tokenizer.huggingface import HuggingFaceTokenizer

pytest.importorskip("waitress", reason="serving needs the [serve] extra")

from support.serving import in_process, reciting

LLAMA = {"normalization": "RMSNorm", "gate": "first", "position_embedding_type": "rope", "add_bias_linear": False}
TEXT = text_of(0, 200)


def export(tmp_path, tokenizer, *flags, state=None, **settings):
    model = tiny_gpt(**{"vocab_size": tokenizer.vocab_size if tokenizer else 384} | LLAMA | settings)
    megac.checkpoint.save(tmp_path / "first", 1, model, state=state, tokenizer=tokenizer)
    run("export", tmp_path / "first", tmp_path / "theirs", *flags)
    return tmp_path / "theirs"


def imported(folder, *flags):
    run("import", folder, folder.with_name("ours"), *flags)
    return megac.checkpoint.find(folder.with_name("ours"))


def record(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", EXPORTED)
def test_an_exported_tokenizer_comes_back_with_the_same_ids(tmp_path, name):
    ours = EXPORTED[name](tmp_path)
    again = imported(export(tmp_path, ours, add_qkv_bias=True)).tokenizer()
    assert (again.tokenize(TEXT), again.eod, again.vocab_size) == (ours.tokenize(TEXT), ours.eod, ours.vocab_size)
    assert again.extends(ours.fingerprint)
    assert record(tmp_path / "theirs" / "config.json")["model_type"] == ("qwen2" if name == "hf qwen" else "llama")


def test_the_null_tokenizer_is_exported_as_a_word_level_one(tmp_path):
    again = imported(export(tmp_path, NullTokenizer(256))).tokenizer()
    assert (again.tokenize("7 255\n25"), again.eod, again.extends(again.fingerprint)) == ([7, 255, 25], 255, True)
    with pytest.raises(megac.InputError, match="cannot take this text"):
        again.tokenize("256")


def test_the_settings_beside_a_sentencepiece_model_take_effect(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|end|>", "add_bos_token": False}
    files = {"added_tokens.json": {"<|end|>": 360, "<note>": 361}, "additional_chat_templates/tools.jinja": "{{ a }}"}
    saved = imported(folder_with(export(tmp_path, None), "bpe", files, chat_template="{{ b }}", **settings))
    tokenizer = saved.tokenizer()
    assert (tokenizer.tokenize("<note><|end|>"), tokenizer.eod, saved.config.vocab_size) == ([361, 360], 360, 362)
    run("export", saved.folder, tmp_path / "back")
    assert record(tmp_path / "back" / "tokenizer_config.json")["chat_template"] == "{{ b }}"
    assert (tmp_path / "back" / "additional_chat_templates" / "tools.jinja").read_text() == "{{ a }}"


def test_a_checkpoints_tokenizer_json_is_taken_as_it_is(tmp_path):
    """Earlier releases stored the files unchanged, and read no settings that change the ids."""
    settings = {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True, "additional_special_tokens": ["<note>"]}
    folder, plain = folder_with(tmp_path / "files", "json", **settings), EXPORTED["gpt2"](tmp_path)
    description = {"type": "HuggingFaceTokenizer", "paths": {"folder": "."}}
    old = load_tokenizer(folder, description | {"settings": {"add_special_tokens": True, "eod": plain.eod}})
    assert old.tokenize(TEXT) == plain.tokenize(TEXT) != HuggingFaceTokenizer(folder).tokenize(TEXT)
    assert HuggingFaceTokenizer(folder).extends(old)
    assert imported(export(tmp_path, old)).tokenizer().tokenize(TEXT) == plain.tokenize(TEXT)


@pytest.mark.parametrize(
    "files, message",
    [
        ({"adapter_config.json": {}}, "adapter_config.json is not supported"),
        ({"tokenizer_config.json": {"tokenizer_class": "BertTokenizer"}}, "'BertTokenizer' is not supported; to take"),
        ({"tokenizer_config.json": {"fix_mistral_regex": True}}, "fix_mistral_regex is not supported"),
        ({"tokenizer_config.json": {"added_tokens_decoder": []}}, "added_tokens_decoder is"),
        ({"tokenizer_config.json": {"additional_special_tokens": [3]}}, "3 is not an added token"),
        ({"added_tokens.json": {"<note>": 380}}, "gives '<note>' the id 380"),
        ({"generation_config.json": {"eos_token_id": [0, 380]}}, "eos_token_id names 380"),
        ({"generation_config.json": {"eos_token_id": "end"}}, "eos_token_id is 'end'"),
    ],
)
def test_a_file_that_cannot_be_honored_is_refused(tmp_path, files, message):
    with pytest.raises(SystemExit, match=message):
        imported(folder_with(export(tmp_path, None), "json", files, eos_token="<|endoftext|>"))
    assert not (tmp_path / "ours").exists()


def test_a_qwen2_whose_tokenizer_transformers_would_override_is_refused(tmp_path):
    folder = export(tmp_path, None, add_qkv_bias=True)
    with pytest.raises(SystemExit, match="overrides its tokenizer_class with Qwen2Tokenizer"):
        imported(folder_with(folder, "json", tokenizer_class="PreTrainedTokenizerFast", eos_token="<|endoftext|>"))


@pytest.mark.parametrize(
    "name, settings, message",
    [
        ("Llama2Tokenizer unigram", OLMO2, "always takes PreTrainedTokenizerFast"),
        ("gpt2", {"vocab_size": 9}, "but the embedding only 9 rows"),
        ("glm", {}, "nothing like GLMTokenizer"),
    ],
)
def test_a_tokenizer_that_would_give_different_ids_is_not_exported(tmp_path, name, settings, message):
    with pytest.raises(SystemExit, match=f"{message}.*--no-tokenizer"):
        export(tmp_path, TOKENIZERS[name](tmp_path), **settings)
    run("export", tmp_path / "first", tmp_path / "theirs", "--no-tokenizer")
    assert not list((tmp_path / "theirs").glob("tokenizer*"))


def test_a_model_without_a_limit_exports_its_training_length(tmp_path):
    folder = export(tmp_path, None, state={"seq_length": 8192}, max_position_embeddings=None)
    assert imported(folder).config.max_position_embeddings == 8192


@pytest.fixture
def reciter(tmp_path):
    """Saves a model that follows `a` with `bcdéfg` forever, with the given generation_config.json."""

    def make(**settings):
        model = reciting(list("abcdéfga".encode()))
        model.tokenizer.imported = {"generation_config.json": settings}
        megac.checkpoint.save(tmp_path / "ours", 1, model, tokenizer=model.tokenizer)
        return tmp_path / "ours"

    return make


ENDINGS = [
    ({"eos_token_id": [256, ord("d")]}, "bc"),
    ({"eos_token_id": ord("d"), "min_new_tokens": 3, "suppress_tokens": [0, 1]}, "bc\2\2\2\2\2\2"),
    ({"stop_strings": ["éf"]}, "bcd"),
    ({"temperature": 99, "do_sample": True}, "bcdéfga"),
]


@pytest.mark.parametrize("settings, text", [*ENDINGS, ({"max_new_tokens": 2}, "bc"), ({"max_length": 4}, "bcd")])
def test_generate_stops_as_the_generation_config_says(reciter, capsys, settings, text):
    folder = reciter(**{"max_length": 9} | settings)
    capsys.readouterr()
    run("generate", "--load", folder, "--device=cpu", "--prompt=a")
    assert capsys.readouterr().out == f"a{text}\n"


@pytest.mark.parametrize("settings, text", ENDINGS)
def test_serve_stops_as_the_generation_config_says(reciter, settings, text):
    with in_process(megac.load(reciter(**settings))) as client:
        _, reply = client.ask("POST", "/v1/completions", {"prompt": "a", "max_tokens": 8, "temperature": 0})
        assert reply["choices"][0]["text"] == text
        if "stop_strings" not in settings:
            (returned,) = client.api(prompts=["a"], tokens_to_generate=8, top_k=1)["text"]
            assert returned.removesuffix("d") == f"a{text}"


def test_a_setting_that_is_not_implemented_is_named(reciter, capsys):
    flags = "generate", "--load", reciter(no_repeat_ngram_size=2, eos_token_id=ord("d")), "--device=cpu", "--prompt=a"
    with pytest.raises(SystemExit, match=r"sets no_repeat_ngram_size.*--no-generation-config"):
        run(*flags)
    run(*flags, "--no-generation-config")
    assert capsys.readouterr().out.endswith("\nabc\n")


def test_generation_settings_survive_a_fine_tune_with_another_tokenizer(tmp_path):
    settings = {"eos_token_id": [7, 8], "temperature": 0.6}
    folder = export(tmp_path, ByteTokenizer())
    (folder / "generation_config.json").write_text(json.dumps(settings))
    edit_json(folder / "config.json", trained_on="birds")
    job = "--mock-data --seq-length 8 --micro-batch-size 1 --train-iters 1 --lr 1e-3 --eval-iters 0 --device cpu"
    job += f" --use-checkpoint-args --tokenizer-type ByteTokenizer --save {tmp_path / 'tuned'}"
    run("pretrain", "gpt", "--pretrained-checkpoint", imported(folder).folder, *job.split())
    tokenizer = megac.load(tmp_path / "tuned").tokenizer
    assert (tokenizer.eod, tokenizer.end_tokens) == (256, [256, 7, 8])
    run("export", tmp_path / "tuned", tmp_path / "back")
    assert record(tmp_path / "back" / "generation_config.json") == settings | {"eos_token_id": [7, 8, 256]}
    assert record(tmp_path / "back" / "config.json")["trained_on"] == "birds"
