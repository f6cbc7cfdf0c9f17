"""Importing by name, from a stand-in for the hub. tests/parity/test_published.py uses the real one."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from support.checkpoints import run

LLAMA = Path(__file__).parents[1] / "data" / "huggingface" / "llama"


def test_only_the_needed_files_are_fetched_and_they_serve_without_a_network(tmp_path, monkeypatch):
    (cache := tmp_path / "commit").mkdir()
    listed = [SimpleNamespace(rfilename=name) for name in ("model.safetensors", "onnx/model.onnx", "logits.npy")]

    def unreachable(name, revision):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: shutil.copy(LLAMA / file, cache))
    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    with pytest.raises(SystemExit, match="could not be downloaded as a model: no network"):
        run("import", "owner/llama", tmp_path / "refused")
    with monkeypatch.context() as online:
        online.setattr(huggingface_hub, "model_info", lambda _, revision: SimpleNamespace(siblings=listed))
        run("import", "owner/llama", tmp_path / "online")
    assert sorted(path.name for path in cache.iterdir()) == ["config.json", "model.safetensors"]
    run("import", "owner/llama", tmp_path / "offline")
