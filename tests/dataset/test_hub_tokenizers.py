"""--tokenizer-model with a name, from a stand-in for the Hub, and the flags that go with it."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
from support.jobs import MEGATRON, MODEL, words

from megac import InputError
from megac.flags import parse_args
from megac.tokenizer import load_tokenizer


def tokenizer_of(*flags):
    base = "--micro-batch-size 1 --tokenizer-type HuggingFaceTokenizer --tokenizer-model"
    return parse_args(words(MODEL, base, *flags)).tokenizer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of owner/model. Emptying them cuts the network."""
    files = {name: (MEGATRON / name).read_text() for name in ("vocab.json", "merges.txt")}
    files |= {"tokenizer_config.json": "{}", "model.safetensors": "", "code.py": ""}
    (cache := tmp_path / "cache").mkdir()

    def model_info(name):
        if name != "owner/model" or not files:
            raise ConnectionError("no answer")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])

    def cached(name, file):
        return str(cache / file) if name == "owner/model" and (cache / file).exists() else None

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda n, f: (cache / f).write_text(files[f]) and cache / f)
    return files


def test_only_the_tokenizers_files_are_fetched_and_they_serve_without_a_network(hub, tmp_path):
    online = tokenizer_of("owner/model")
    assert {path.name for path in (tmp_path / "cache").iterdir()} == hub.keys() - {"model.safetensors", "code.py"}
    hub.clear()
    assert tokenizer_of("owner/model").fingerprint == online.fingerprint
    with pytest.raises(InputError, match="owner/other is not a folder, and could not be downloaded as a tokenizer"):
        tokenizer_of("owner/other")


def test_a_mistyped_path_in_a_local_folder_is_not_downloaded(hub, tmp_path):
    (tmp_path / "owner").mkdir()
    with pytest.raises(InputError, match=r"owner/model/tokenizer\.json does not exist"):
        tokenizer_of("owner/model")


def test_remote_code_is_never_run(hub):
    assert tokenizer_of("owner/model --trust-remote-code").vocab_size == 330
    hub["tokenizer_config.json"] = json.dumps({"auto_map": {"AutoTokenizer": ["code.Own", None]}})
    with pytest.raises(InputError, match="--trust-remote-code is refused"):
        tokenizer_of("owner/model --trust-remote-code")


def test_special_tokens_get_new_ids_that_a_checkpoint_keeps(hub, tmp_path):
    tokenizer = tokenizer_of("owner/model --tokenizer-special-tokens <fim_prefix> <fim_middle>")
    loaded = load_tokenizer(tmp_path, tokenizer.save(tmp_path))
    assert loaded.tokenize("<fim_middle><fim_prefix>") == [331, 330] and loaded.extends(tokenizer_of("owner/model"))
