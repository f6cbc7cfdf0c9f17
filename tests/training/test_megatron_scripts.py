"""Scripts in Megatron's form of 2026: its import paths, config containers, builders and packed sequences."""

import importlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from megac.megatron.core.models.gpt import gpt_layer_specs
from megac.megatron.core.packed_seq_params import PackedSeqParams
from megac.megatron.core.rerun_state_machine import get_rerun_state_machine
from megac.megatron.core.utils import flatten_batch_for_packed_sequences, get_batch_on_this_tp_rank
from megac.megatron.training import print_rank_0, print_rank_last
from support.jobs import TINY, curve, train, words
from support.ranks import on_ranks

import megac
from megac import InputError, global_vars
from megac.examples import pretrain_with_builder as script
from megac.megatron import MODULES
from megac.model import GPTModel, GPTModelBuilder, GPTModelConfig, ModelConfig, gpt_config_from_args
from megac.training import ModelType, parse_and_validate_args, pretrain, pretrain_cfg_container_from_args

HYBRID = "--hybrid-layer-pattern M* --mamba-head-dim 8 --mamba-num-groups 2 --mamba-state-dim 8"
DOCUMENTS = "--dataloader-inter-document-masking --calculate-per-token-loss --eod-mask-loss"
SMALL = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 50, "max_position_embeddings": 8}


@pytest.fixture(autouse=True)
def _restored_globals():
    with global_vars.temporarily_set():
        yield


def numbers(history):
    return np.array(curve(history, ("lm loss", "grad norm")))


def run(*flags, change=lambda model_config: None, datasets=script.train_valid_test_datasets_provider):
    args = parse_and_validate_args(argv=words(TINY, *flags))
    model_config = gpt_config_from_args(args)
    change(model_config)
    container = pretrain_cfg_container_from_args(args, model_config)
    return pretrain(container, datasets, ModelType.encoder_or_decoder, script.forward_step)


@pytest.mark.parametrize("family, flags", [("gpt", ""), ("gpt", DOCUMENTS), ("mamba", f"{HYBRID} {DOCUMENTS}")])
def test_the_script_with_a_builder_trains_as_the_other_examples_do(family, flags):
    ours, expected = script.main(words(TINY, flags)).history, train(flags, family=family).history
    np.testing.assert_allclose(numbers(ours), numbers(expected), rtol=1e-6)
    assert global_vars.current_args() is None


def with_cu_seqlens(sample_counts):
    """The samples of the script's dataset, with Megatron's description of their documents in place of megac's."""
    dataset = script.train_valid_test_datasets_provider(sample_counts)[0]
    samples = [dataset[number] for number in range(sample_counts[0])] if dataset else None
    for sample in samples or ():
        starts = np.unique(sample.pop("document_starts"))
        sample["cu_seqlens"] = np.pad(starts, (0, 17 - len(starts)), constant_values=16)
    return samples, None, None


PACKED = f"{DOCUMENTS} --num-layers 4 --hidden-dropout 0 --attention-dropout 0"


def packed_curves(layouts):
    return [numbers(run(PACKED, layout, datasets=with_cu_seqlens).history) for layout in layouts]


def test_cu_seqlens_give_the_training_of_document_masks_under_each_layout():
    layouts = [f"--{kind}-parallel-size 2" for kind in ("tensor-model", "context", "pipeline-model")]
    layouts[-1] += " --num-layers-per-virtual-pipeline-stage 1"
    expected = numbers(train(PACKED).history)
    assert np.abs(expected - numbers(train(PACKED.partition(" ")[2]).history)).max() > 1e-3
    for result in packed_curves([""]) + on_ranks(2, packed_curves, layouts)[-1]:
        np.testing.assert_allclose(result, expected, rtol=2e-5)


def test_the_padded_size_that_a_script_passes_does_not_become_the_vocabulary():
    def model_provider(pre_process, post_process):
        args = megac.get_args()
        assert args.padded_vocab_size > args.model_config.vocab_size
        return GPTModel(config=args.model_config, vocab_size=args.padded_vocab_size)

    flags = "--make-vocab-size-divisible-by 1000"
    assert curve(train(flags, model_provider=model_provider).history) == curve(train(flags).history)


@pytest.mark.parametrize("more", ["", "--use-checkpoint-args"])
def test_a_checkpoint_whose_vocabulary_is_the_padded_size_resumes(tmp_path, more):
    """Release 0.1.0 wrote those for a script that passed `vocab_size=args.padded_vocab_size`."""

    def as_released(pre_process, post_process):
        return GPTModel(replace(megac.get_args().model_config, vocab_size=1000))

    def model_provider(pre_process, post_process):
        return GPTModel(config=megac.get_args().model_config, vocab_size=megac.get_args().padded_vocab_size)

    flags = "--make-vocab-size-divisible-by 1000"
    expected = curve(train(flags, model_provider=as_released).history)
    train(flags, "--exit-interval 2 --save", tmp_path, model_provider=as_released)
    assert curve(train(flags, more, "--load", tmp_path, model_provider=model_provider).history) == expected[2:]


@pytest.mark.parametrize("rank, printed", [("0", "first\n"), ("1", "last\n")])
def test_one_rank_prints_before_the_job_starts(rank, printed, monkeypatch, capsys):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    print_rank_0("first")
    print_rank_last("last")
    assert capsys.readouterr().out == printed


def test_a_builder_gets_the_fields_of_its_configuration():
    model = script.main(words(TINY, "--frozen-layers 1")).model
    assert [{p.requires_grad for p in layer.parameters()} for layer in model.decoder.layers] == [{False}, {True}]


def test_a_changed_configuration_trains_and_saves_as_its_flags_would(tmp_path):
    def change(config):
        config.transformer.layernorm_epsilon, config.qk_layernorm = 0.5, True
        config.share_embeddings_and_output_weights = False

    model, history = run("--save", tmp_path, change=change)
    expected = train("--norm-epsilon 0.5 --qk-layernorm --untie-embeddings-and-output-weights")
    np.testing.assert_allclose(numbers(history), numbers(expected.history), rtol=1e-6)
    assert megac.load(tmp_path).config == model.config == expected.model.config


def test_hooks_run_in_order_before_the_optimizer_is_made():
    calls = []

    def change(config):
        config.post_wrap_hooks.append(lambda chunks: calls.append(chunks[0].embedding.word_embeddings.weight.numpy()))
        config.pre_wrap_hooks.append(lambda chunks: calls.append(chunks[0].embedding.requires_grad_(False)))

    model = run(change=change).model
    np.testing.assert_array_equal(model.embedding.word_embeddings.weight.numpy(), calls[1])


def test_a_configuration_does_not_change_the_config_that_it_was_given():
    @dataclass(kw_only=True)
    class Config(GPTModelConfig):
        gain: float = 1.0

    given = ModelConfig(**SMALL)
    config = Config(transformer=given, gain=2.0, position_embedding_type="rope", seq_length=64)
    built = config.get_builder_cls()(config).build_model().config
    assert (built.position_embedding_type, built.max_position_embeddings, config.gain) == ("rope", 64, 2.0)
    assert given == ModelConfig(**SMALL)


def small(**settings):
    return GPTModelConfig(transformer=ModelConfig(**SMALL), **settings)


REFUSED = [
    (lambda: setattr(small(), "hiden_size", 8), "would change nothing"),
    (lambda: setattr(small(), "tensor_model_parallel_size", 2), "pass its flag"),
    (lambda: small(transformer_layer_spec=object()).model_config(), "make_layer"),
    (lambda: small(transformer_layer_spec=gpt_layer_specs.get_gpt_layer_local_spec(4)).model_config(), "num_experts"),
    (lambda: gpt_layer_specs.get_gpt_layer_local_spec().submodules, "make_layer"),
    (lambda: gpt_layer_specs.get_gpt_layer_local_spec(qk_l2_norm=True), "qk_l2_norm"),
    (gpt_layer_specs.get_gpt_layer_with_inference_spec, "does not implement"),
    (lambda: GPTModel(ModelConfig(**SMALL), vp_stage=1), "virtual stage 0"),
    (lambda: GPTModel(ModelConfig(**SMALL), pg_collection=object()), "pg_collection"),
    (lambda: type("Builder", (GPTModelBuilder,), {"build_distributed_models": None}), "would not call"),
    (lambda: pretrain(None, None, None, non_loss_data_func=print), "non_loss_data_func"),
    (lambda: get_batch_on_this_tp_rank({"tokens": np.zeros((1, 4))}, has_cu_seqlens=True), "document_starts"),
    (lambda: PackedSeqParams("thd", [0, 3, 2]).attention_mask(megac.zeros(1, 4)), "running sum"),
    (lambda: get_rerun_state_machine().validate_result(megac.tensor(np.nan), megac.isnan, "a NaN"), "a NaN"),
]


@pytest.mark.parametrize("call, message", REFUSED)
def test_what_megac_would_not_do_is_refused(call, message):
    with pytest.raises((AttributeError, InputError, NotImplementedError, TypeError, ValueError), match=message):
        call()


def test_a_flag_that_is_changed_after_parsing_is_refused():
    with pytest.raises(InputError, match=r"changes args\.use_distributed_optimizer"):
        run(change=lambda _: setattr(megac.get_args(), "use_distributed_optimizer", True))


def test_a_spike_is_measured_against_the_first_values():
    machine = get_rerun_state_machine()
    found = [machine.is_unexpectedly_large(x, 10, "loss", num_samples=2) for x in (1, 3, 29, 30, 29)]
    assert found == [False, False, False, True, False]


def test_packed_rows_are_joined_with_their_padding():
    batch = {"cu_seqlens": np.array([[0, 1, 3], [0, 3, 3]]), "cu_seqlens_padded": np.array([[0, 2, 4], [0, 4, 4]])}
    flat = flatten_batch_for_packed_sequences(batch | {"tokens": megac.zeros(2, 4)})
    packing = PackedSeqParams("thd", flat["cu_seqlens"][0], cu_seqlens_q_padded=flat["cu_seqlens_padded"][0])
    mask = packing.attention_mask(flat["tokens"])
    assert mask.lo.tolist() == [[0, 0, 2, 2, 4, 4, 4, 4]]
    assert mask.keep.tolist() == [[1, 0, 1, 1, 1, 1, 1, 0]]


def test_cat_promotes_a_loss_and_a_token_count():
    joined = megac.cat([megac.tensor([1.5]), megac.tensor([3]).to(megac.int)])
    assert (joined.dtype, joined.tolist()) == (megac.float32, [1.5, 3.0])


def test_the_names_that_the_manual_lists_can_be_imported():
    page = (Path(__file__).parents[2] / "docs/from-megatron.md").read_text()
    table = page.partition("### The names in")[2].partition("Each name is")[0]
    listed = {name for row in table.splitlines() for name in re.findall(r"`(\w+)`", "".join(row.split("|")[2:]))}
    offered = {name for path in MODULES for name in vars(importlib.import_module(f"megac.megatron.{path}"))}
    assert len(listed) > 30
    assert listed - offered == set()
