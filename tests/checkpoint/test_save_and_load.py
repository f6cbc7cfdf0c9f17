"""What a checkpoint holds, and which models it loads into."""

import threading
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import TOKENS, everything, resumed, tensors_in, trained
from support.models import tiny_gpt, train_step

import megac
from megac import InputError, checkpoint, nn
from megac.checkpoint import tensor_files
from megac.tokenizer import ByteTokenizer

ROPE = {"position_embedding_type": "rope"}
PADDED = {"padded_vocab_size": 64, "padded_vocab_in_softmax": True}


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16, megac.float16])
@pytest.mark.parametrize("kind", [megac.optim.AdamW, megac.optim.SGD])
def test_a_resumed_run_is_identical(tmp_path, dtype, kind):
    """Weights, master weights, moments and the step count, with dropout on."""
    checkpoint.save(tmp_path, 2, *trained(2, kind, params_dtype=dtype))
    model, optimizer = resumed(tmp_path, kind, params_dtype=dtype)
    for step in (2, 3):
        train_step(model, optimizer, TOKENS[step], step)
    assert everything(model, optimizer) == everything(*trained(4, kind, params_dtype=dtype))


def test_a_checkpoint_moves_between_devices(tmp_path, cuda):
    run = trained(1, num_layers=1, params_dtype=megac.bfloat16)
    checkpoint.save(tmp_path, 1, *run)
    for device in (cuda, "cpu"):
        megac.set_device(device)
        model, optimizer = resumed(tmp_path, num_layers=1, params_dtype=megac.bfloat16)
        assert next(model.parameters()).device == device
        assert everything(model, optimizer) == everything(*run)


def test_the_files_hold_unsharded_tensors_without_padding_or_copies(tmp_path):
    model, optimizer = trained(1)
    checkpoint.save(tmp_path, 1, model, optimizer)
    found, weights = tensors_in(tmp_path), model.state_dict()
    assert set(found) == {prefix + name for name in weights for prefix in ("", "exp_avg/", "exp_avg_sq/")}
    assert found["embedding.word_embeddings.weight"].shape == (50, 32) and "output_layer.weight" not in found
    assert all(np.array_equal(found[name], value) for name, value in weights.items())


def test_load_needs_nothing_but_the_folder(tmp_path):
    model, _ = trained(1, **ROPE, vocab_size=257, gate="first", shrink_embedding_gradient_steps=(1, 2))
    checkpoint.save(tmp_path, 7, model, None, {"samples": 2**60, "scale": 0.1}, ByteTokenizer())
    saved, loaded = checkpoint.find(tmp_path), megac.load(tmp_path)
    assert (saved.iteration, saved.state, saved.has_optimizer) == (7, {"samples": 2**60, "scale": 0.1}, False)
    assert loaded.config == model.config and saved.tokenizer().tokenize("é") == [195, 169]
    assert np.array_equal(loaded(TOKENS[0]).numpy(), model.eval()(TOKENS[0]).numpy())
    assert megac.load(tmp_path, dtype=megac.bfloat16).output_layer.weight.dtype == megac.bfloat16


def test_a_loaded_model_is_saved_with_its_tokenizer(tmp_path):
    checkpoint.save(tmp_path / "first", 1, tiny_gpt(vocab_size=257), tokenizer=ByteTokenizer())
    checkpoint.save(tmp_path / "second", 1, megac.load(tmp_path / "first"))
    assert megac.load(tmp_path / "second").tokenizer.tokenize("é") == [195, 169]


def test_master_weights_come_from_loaded_weights(tmp_path):
    """A bf16 load without the optimizer, and a tiny learning rate."""
    model, _ = trained(2, params_dtype=megac.bfloat16)
    checkpoint.save(tmp_path, 2, model)
    other = tiny_gpt(params_dtype=megac.bfloat16)
    checkpoint.find(tmp_path).load_weights(other)
    train_step(other, megac.optim.AdamW(other, 1e-30), TOKENS[0])
    assert everything(other) == everything(model)


def test_an_fp32_run_resumes_in_bf16_with_its_weights_as_masters(tmp_path):
    model, optimizer = trained(2)
    checkpoint.save(tmp_path, 2, model, optimizer)
    _, other = resumed(tmp_path, params_dtype=megac.bfloat16)
    for old, new in zip(optimizer.parameters, other.parameters, strict=True):
        assert np.array_equal(new.gather(other.read(new, "master")), old.gather())


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"num_layers": 3}, r"num_layers 2 \(not 3\)"),
        ({"num_attention_heads": 2}, r"num_attention_heads 4 \(not 2\)"),
        ({"activation": "gelu"}, r"activation gelu_tanh \(not gelu\)"),
        ({"norm_epsilon": 1e-6}, "norm_epsilon"),
        ({"rotary_base": 500}, r"rotary_base 10000 \(not 500\)"),
        ({"untie_embeddings_and_output_weights": True}, "untie_embeddings"),
        ({"vocab_size": 51}, r"vocabulary of 50 \(not 51\)"),
        ({"vocab_size": 49}, "pass --padded-vocab-size 50 --padded-vocab-in-softmax"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, settings, message):
    checkpoint.save(tmp_path, 0, tiny_gpt(**ROPE))
    with pytest.raises(InputError, match=message):
        checkpoint.find(tmp_path).load_weights(tiny_gpt(**ROPE | settings))


def test_settings_that_do_not_change_the_logits_may_differ(tmp_path):
    checkpoint.save(tmp_path, 1, model := trained(1, **ROPE)[0])
    spelled_out = {"ffn_hidden_size": 128, "kv_channels": 8, "num_query_groups": 4, "add_qkv_bias": True}
    other = tiny_gpt(**ROPE, **spelled_out, hidden_dropout=0, max_position_embeddings=9, padded_vocab_size=56)
    checkpoint.find(tmp_path).load_weights(other)
    assert everything(other) == everything(model)


def test_fine_tuning_may_change_the_rope_settings_and_says_so(tmp_path, capsys):
    checkpoint.save(tmp_path, 0, tiny_gpt(**ROPE))
    checkpoint.find(tmp_path).load_weights(tiny_gpt(**ROPE, rotary_base=500), finetune=True)
    assert "rotary_base 500" in capsys.readouterr().out


def test_padding_in_the_softmax_is_kept_and_can_be_dropped(tmp_path, capsys):
    checkpoint.save(tmp_path, 1, *trained(1, **PADDED))
    table = tensors_in(tmp_path)["embedding.word_embeddings.weight"]
    assert table.shape == (64, 32) and megac.load(tmp_path)(TOKENS[0]).shape == (2, 9, 64)
    assert np.array_equal(resumed(tmp_path)[0].output_layer.weight.gather(), table[:50])
    assert "padding rows" in capsys.readouterr().out


def test_an_optimizer_that_is_absent_or_of_another_kind_is_refused(tmp_path):
    model, optimizer = trained(1)
    for saved, message in ((None, "no optimizer"), (optimizer, "another kind")):
        checkpoint.save(tmp_path, 1, model, saved)
        with pytest.raises(InputError, match=f"{message}.*--no-load-optim"):
            resumed(tmp_path, megac.optim.SGD)


class CustomModel(nn.Module):
    def __init__(self, width=4, extra=False):
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, width)
        self.gain = nn.Parameter(megac.randn(1).view(()))
        self.counts = nn.Parameter((megac.rand(3) * 99).long(), requires_grad=False)
        self.extra = nn.Linear(1, 1) if extra else None


def test_a_custom_model_is_saved_by_its_paths_and_loads_completely_or_not_at_all(tmp_path):
    model, other, wider = CustomModel(), CustomModel(), CustomModel(5)
    checkpoint.save(tmp_path, 1, model, megac.optim.AdamW(model))
    saved, before = checkpoint.find(tmp_path), everything(wider)
    saved.load_weights(other)
    saved.load_optimizer(megac.optim.AdamW(other))
    assert everything(other) == everything(model)
    with pytest.raises(InputError, match=r"second.weight is float32 \[4, 4\], but the model's is float32 \[5, 4\]"):
        saved.load_weights(wider)
    assert everything(wider) == before
    with pytest.raises(InputError, match=r"lacks extra\.weight"):
        saved.load_weights(CustomModel(extra=True))
    del other.gain
    with pytest.raises(InputError, match="holds gain, which the model lacks"):
        saved.load_weights(other)
    with pytest.raises(InputError, match="custom model"):
        megac.load(tmp_path)


def test_a_background_save_holds_the_step_at_which_it_began(tmp_path, monkeypatch):
    model, optimizer = trained(1)
    expected, go, write = everything(model, optimizer), threading.Event(), tensor_files.write_tensors
    monkeypatch.setattr(tensor_files, "write_tensors", lambda *args: go.wait(10) and write(*args))
    checkpoint.save(tmp_path, 1, model, optimizer, in_background=True)
    train_step(model, optimizer, TOKENS[1], 1)
    checkpoint.finish_saving(wait=False)
    assert not checkpoint.exists(tmp_path)
    go.set()
    checkpoint.finish_saving()
    assert everything(*resumed(tmp_path)) == expected


def test_the_first_format_still_opens():
    """Users keep checkpoints forever, so this one must never be regenerated."""
    folder = Path(__file__).parents[1] / "data" / "checkpoint_format_1"
    saved, model = checkpoint.find(folder), megac.load(folder, dtype=megac.float32)
    expected = np.load(folder / "logits.npy")
    assert (saved.iteration, saved.state) == (3, {"consumed_train_samples": 6})
    np.testing.assert_allclose(model([saved.tokenizer().tokenize("megac")]).numpy(), expected, atol=1e-5)
    saved.load_optimizer(optimizer := megac.optim.AdamW(model))
    assert optimizer.steps == 3 and all(optimizer.read(each, "exp_avg_sq").max() > 0 for each in optimizer.parameters)
