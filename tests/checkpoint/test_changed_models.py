"""A checkpoint holds no code, so the weights of a model with changed layers are not loaded into the built-in one."""

import pytest
from support.decoding import small_model
from support.jobs import train, words
from support.overrides import override, subclass

import megac
from megac import InputError, checkpoint
from megac.cli import main
from megac.model import GPTModel


def test_loading_and_export_name_the_changed_layer(tmp_path):
    model = small_model("llama")
    override(model, "decoder.layers.1.mlp", subclass, lambda y: y.tanh())
    checkpoint.save(tmp_path / "changed", 1, model)
    with pytest.raises(InputError, match=r"decoder\.layers\.1\.mlp \(Subclass\)"):
        megac.load(tmp_path / "changed")
    with pytest.raises(SystemExit, match=r"decoder\.layers\.1\.mlp \(Subclass\)"):
        main(["export", str(tmp_path / "changed"), str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()

    checkpoint.find(tmp_path / "changed").load_weights(plain := GPTModel(model.config))
    checkpoint.save(tmp_path / "plain", 1, plain)
    assert megac.load(tmp_path / "plain").config == model.config


def test_the_built_in_model_does_not_resume_the_run_of_a_changed_model(tmp_path):
    def changed(**ends):
        override(model := GPTModel(**ends), "decoder.layers.1.mlp", subclass, lambda y: y.tanh())
        return model

    train("--exit-interval 2 --save", tmp_path, model_provider=changed)
    for flags in ("", "--skip-train"):
        with pytest.raises(InputError, match=r"changes to decoder\.layers\.1\.mlp .* is the built-in one"):
            train(words(flags, "--load", tmp_path))
    assert len(train("--load", tmp_path, model_provider=changed).history) == 2
    assert len(train("--finetune --load", tmp_path).history) == 4
