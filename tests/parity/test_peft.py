"""LoRA against PEFT: the same run from the same start, and the same logits from either export."""

import peft
import pytest
import torch
from support.checkpoints import run
from support.lora import randomize_adapters
from support.peers import TOKENS, assert_agree, open_peer, random_peer

import megac
from megac.model import add_lora


def adapted(folder, case, targets):
    random_peer(case).save_pretrained(folder / "theirs")
    run("import", folder / "theirs", folder / "base")
    return add_lora(megac.load(folder / "base"), 4, alpha=6, targets=targets)


def as_peft(model, folder, **options):
    megac.checkpoint.save(folder / "ours", 1, model)
    run("export", folder / "ours", folder / "adapter", "--adapter", "--base-model", folder / "theirs")
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", dtype="float32", **options)


@pytest.mark.parametrize(("case", "targets"), [("llama", None), ("qwen3", "q_proj v_proj"), ("gpt2", "c_attn c_proj")])
def test_a_run_has_the_losses_of_peft(tmp_path, case, targets):
    model = adapted(tmp_path, case, targets)
    peer = as_peft(model, tmp_path, is_trainable=True).eval()
    trained = [each for each in peer.parameters() if each.requires_grad]
    assert sum(each.numel() for each in trained) == sum(p.numel() for p in model.parameters() if p.requires_grad)
    ours = megac.optim.AdamW(model, 1e-2, (0.9, 0.95), weight_decay=0.1, clip_grad=0.5)
    theirs, losses = torch.optim.AdamW(trained, 1e-2, (0.9, 0.95), weight_decay=0.1), []
    for _ in range(20):
        ours.zero_grad()
        theirs.zero_grad()
        (loss := model(TOKENS[:, :-1], labels=TOKENS[:, 1:]).mean()).backward()
        (expected := peer(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, 0.5)
        theirs.step()
        ours.step()
        losses.append((loss.item(), expected.item()))
    assert max(abs(found - expected) for found, expected in losses) < 1e-4
    assert losses[-1][0] < losses[0][0] - 0.2


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("llama", None),
        ("qwen2", "k_proj,up_proj"),
        ("gpt2", "linear_q linear_v linear_fc2"),
        ("mamba2", None),
        ("nemotron_h", None),
        ("glm4", None),
        ("deepseek_v3", None),
    ],
)
def test_peft_and_the_merged_model_give_the_same_logits(tmp_path, case, targets):
    model = randomize_adapters(adapted(tmp_path, case, targets), 0.1)
    assert_agree(model, as_peft(model, tmp_path), count=3)
    run("export", tmp_path / "ours", tmp_path / "merged")
    assert_agree(model, open_peer(tmp_path / "merged"), count=3)
