"""The flags of latent attention and YaRN: their effects, their refusals, and checkpoints."""

import pytest
from support.jobs import TINY, curve, train, words

import megac
from megac import InputError
from megac.flags import parse_args

LATENT = words("--multi-latent-attention --kv-lora-rank 8 --qk-head-dim 4 --qk-pos-emb-head-dim 8 --v-head-dim 4")
YARN = words("--rotary-scaling-factor 8 --yarn-original-max-position-embeddings 512 --rotary-base 100")


def config_of(*flags):
    return parse_args(words(TINY, *flags)).model_config


def test_each_flag_changes_the_loss():
    flags = """--q-lora-rank=5 --kv-lora-rank=6 --qk-head-dim=6 --qk-pos-emb-head-dim=6 --v-head-dim=6 --mla-bias
        --mla-norm-epsilon=1 --no-mla-rotary-interleaved --rope-type=rope --rotary-scaling-factor=2 --mscale=2
        --mscale-all-dim=1 --yarn-original-max-position-embeddings=64 --yarn-beta-fast=4 --yarn-beta-slow=16
        --no-yarn-correction-range-round-to-int --yarn-attention-factor=2 --rotary-percent=0.5 --sandwich-norm"""
    job = words(LATENT, YARN, "--qk-layernorm --num-layers 1 --train-iters 2 --init-method-std 0.3")
    losses = {flag: train(job, flag)[1][-1]["lm loss"] for flag in ["", *flags.split()]}
    assert len(set(losses.values())) == len(losses), losses


def test_other_spellings():
    assert config_of("--position-embedding-type yarn") == config_of("--position-embedding-type rope --rope-type yarn")
    assert config_of("--hybrid-layer-pattern +-") == config_of("--hybrid-layer-pattern *- --multi-latent-attention")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--group-query-attention --num-query-groups 2", "no grouped queries, but --num-query-groups is 2"),
        ("--rotary-interleaved", "takes no --rotary-interleaved"),
        ("--add-qkv-bias --disable-bias-linear", "use --mla-bias in place of --add-qkv-bias"),
        ("--qk-pos-emb-head-dim 1", "does not fit --qk-pos-emb-head-dim 1"),
        ("--kv-lora-rank 1020", "--kv-lora-rank plus --qk-pos-emb-head-dim is 1028, and the limit"),
        ("--yarn-beta-slow 33", "--yarn-beta-fast 32.0 is below --yarn-beta-slow 33.0"),
        ("--rotary-base 1", "--rotary-base is 1.0, but YaRN needs more than 1"),
        ("--rotary-scaling-factor 2 --use-rope-scaling", "exclude each other"),
        ("--position-embedding-type yarn --rope-type rope", "--rope-type rope contradicts"),
        ("--hybrid-layer-pattern +*", r"mixes latent attention \(\+\) and ordinary attention"),
    ],
)
def test_contradictions_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        config_of(LATENT, flags)


def test_settings_without_their_feature_are_logged_and_do_not_stop_a_resumed_job(tmp_path):
    unused = words("--kv-lora-rank 9 --rotary-scaling-factor 4 --position-embedding-type rope --load", tmp_path)
    train("--position-embedding-type rope --exit-interval 2 --save", tmp_path)
    ignored = ["--kv-lora-rank (without --multi-latent-attention)", "--rotary-scaling-factor (without YaRN)"]
    assert parse_args(words(TINY, unused)).ignored_flags == ignored
    assert [record["iteration"] for record in train(unused)[1]] == [3, 4]


def test_a_resumed_job_has_the_same_bits_and_its_checkpoint_generates(tmp_path):
    job = words(LATENT, YARN, "--q-lora-rank 6 --qk-layernorm --bf16")
    model, whole = train(job)
    train(job, "--exit-interval 2 --save", tmp_path)
    with pytest.raises(InputError, match="rotary_scaling_factor"):
        train(job, "--rotary-scaling-factor 2 --load", tmp_path)
    assert curve(train("--bf16 --use-checkpoint-args --load", tmp_path, "--save", tmp_path)[1]) == curve(whole)[2:]
    assert megac.generate(megac.load(tmp_path), [[1, 2]], 5) == megac.generate(model, [[1, 2]], 5)


def test_a_fine_tune_may_lengthen_the_context_with_yarn(tmp_path):
    train("--position-embedding-type rope --train-iters 1 --save", tmp_path)
    model, _ = train("--position-embedding-type yarn --rotary-scaling-factor 4 --finetune --load", tmp_path)
    assert (model.config.has_yarn, model.config.rotary_scaling_factor) == (True, 4)
