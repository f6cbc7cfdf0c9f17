"""The settings of a Mamba mixer on which transformers' releases, and its own two paths, disagree."""

import numpy as np
import pytest
import torch
from support.checkpoints import run
from support.peers import TOKENS, open_peer, random_peer

import megac


def logits_of(peer):
    with torch.no_grad():
        return peer(torch.tensor(TOKENS), use_cache=False).logits.numpy()


def mixers_of(peer):
    return [module for module in peer.modules() if hasattr(module, "dt_bias")]


@pytest.mark.parametrize("case", ["mamba2", "nemotron_h"])
def test_a_time_step_limit_is_imported_and_exported(tmp_path, case):
    """Compares only prefill, because transformers ignores the limit when it decodes."""
    peer = random_peer(case)
    peer.config.time_step_limit = (0.01, 0.05)
    peer.save_pretrained(tmp_path / "theirs")
    expected = logits_of(open_peer(tmp_path / "theirs"))
    assert np.abs(expected - logits_of(random_peer(case))).max() > 0.01
    run("import", tmp_path / "theirs", tmp_path / "ours")
    run("export", tmp_path / "ours", tmp_path / "back")
    for found in (megac.load(tmp_path / "ours")(TOKENS).numpy(), logits_of(open_peer(tmp_path / "back"))):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_weights_trained_with_one_norm_over_all_channels_import(tmp_path):
    peer = random_peer("mamba2")
    peer.save_pretrained(tmp_path / "theirs")
    for mixer in mixers_of(peer):
        norm = mixer.norm
        norm.forward = lambda y, z, norm=norm: torch.rms_norm(y * z * z.sigmoid(), y.shape[-1:], norm.weight, 1e-5)
    run("import", tmp_path / "theirs", tmp_path / "ours", "--mamba-norm-groups", "1")
    np.testing.assert_allclose(megac.load(tmp_path / "ours")(TOKENS).numpy(), logits_of(peer), rtol=0, atol=1e-4)
