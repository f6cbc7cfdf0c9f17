"""The forms that a sparse model's files take: stacked experts, fp32 routers, and multi-token prediction (MTP)."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from support.checkpoints import assert_same_tensors, edit_json, run, tensors_in
from support.peers import TOKENS, assert_agree, open_peer, random_peer
from support.tokenizers import folder_with, text_of
from transformers.modeling_layers import MtpLayer

import megac

SPARSE = ["mixtral", "qwen3_moe", "deepseek_v3", "glm4_moe", "nemotron_h experts"]


def round_trip(folder):
    run("import", folder / "theirs", folder / "ours")
    run("export", folder / "ours", folder / "back")
    assert_same_tensors(tensors_in(folder / "back"), tensors_in(folder / "theirs"))
    return megac.load(folder / "ours", dtype=megac.float32)


@pytest.mark.parametrize("case", SPARSE)
def test_stacked_experts_come_in_and_go_out_in_either_form(tmp_path, case):
    peer = random_peer(case)
    peer.save_pretrained(tmp_path / "theirs", save_original_format=False)
    assert any(name.endswith("experts.down_proj") for name in tensors_in(tmp_path / "theirs"))
    assert_agree(round_trip(tmp_path), open_peer(tmp_path / "back"))
    peer.save_pretrained(tmp_path / "one by one")
    run("export", tmp_path / "ours", tmp_path / "unstacked", "--no-stacked-experts")
    assert_same_tensors(tensors_in(tmp_path / "unstacked"), tensors_in(tmp_path / "one by one"))


@pytest.mark.parametrize("case", SPARSE[2:])
def test_a_bf16_model_keeps_its_fp32_router(tmp_path, case):
    random_peer(case).save_pretrained(tmp_path / "fp32")
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp32", dtype="bfloat16")
    peer.save_pretrained(tmp_path / "theirs")
    in_fp32 = {name.split(".", 4)[-1] for name, x in tensors_in(tmp_path / "theirs").items() if x.dtype == np.float32}
    assert in_fp32 == {"gate.weight", "gate.e_score_correction_bias"}
    assert_agree(round_trip(tmp_path), open_peer(tmp_path / "back"))


@pytest.mark.parametrize("case", ["deepseek_v3", "glm4_moe"])
def test_an_imported_mtp_layer_computes_what_transformers_does(tmp_path, case):
    """transformers saves no MTP layer, so a third decoder layer stands in for its block."""
    peer = random_peer(case, num_hidden_layers=3)
    peer.save_pretrained(source := tmp_path / "theirs")
    layer = MtpLayer(peer.config, lambda *_: peer.model.layers[2], type(peer.model.norm), 0)
    tensors = tensors_in(source)
    for name, parameter in layer.named_parameters():
        if not name.startswith("mtp_block."):
            parameter.data += 0.2 * torch.randn_like(parameter)
            tensors[f"model.layers.2.{name.replace('post_norm', 'shared_head.norm')}"] = parameter.detach().numpy()
    tensors["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"]
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    edit_json(source / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    model = round_trip(tmp_path)
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert back.config.num_mtp_layers == 1
    assert_agree(model, back)

    embedded, hidden = torch.randn(2, 1, 9, 32)
    positions, mask = torch.arange(9)[None], torch.full((1, 1, 9, 9), -torch.inf).triu(1)
    expected = layer(embedded, hidden, peer.model.rotary_emb(hidden, positions), mask, positions, None)
    inputs = (megac.tensor(each[0].numpy()) for each in (embedded, hidden))
    found = model.mtp.layers[0](*inputs, model.make_batch(megac.tensor(TOKENS[:1, :9])))
    np.testing.assert_allclose(found.numpy(), expected[0].detach().numpy(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "deepseek_v3", "glm4"])
@pytest.mark.parametrize("files, name", [("bpe", "LlamaTokenizer"), ("json", "LlamaTokenizerFast"), ("json", None)])
def test_the_tokenizer_has_the_class_that_the_model_type_gives_it(tmp_path, case, files, name):
    random_peer(case, vocab_size=512).save_pretrained(tmp_path / "theirs")
    eos = "</s>" if files == "bpe" else "<|endoftext|>"
    folder_with(tmp_path / "theirs", files, eos_token=eos, add_bos_token=files == "bpe", tokenizer_class=name)
    text = f" {text_of(0, 200)}{eos} 12345"
    ours = round_trip(tmp_path).tokenizer.tokenize(text)
    for side in ("theirs", "back"):
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / side).encode(text) == ours, side
