"""Every key that transformers reads is one that megac reads too, or is listed here with the reason why it need not."""

import dataclasses
import inspect
import json
import re

import pytest
import torch
import transformers
from support.checkpoints import edit_json, run
from support.peers import CASES, TOKENS, assert_agree, open_peer, random_peer
from support.tokenizers import folder_with
from transformers import cache_utils, masking_utils, modeling_rope_utils, modeling_utils

import megac
from megac.convert import huggingface
from megac.convert.architecture import ConfigReader
from megac.generation import generation_config
from megac.tokenizer import folder

IGNORED_IN_CONFIG = {
    "read beside the architecture": "dtype torch_dtype bos_token_id eos_token_id pad_token_id",
    "the form of the outputs": """architectures transformers_version output_hidden_states output_attentions return_dict
        use_cache num_logits_to_keep name_or_path""",
    "other heads": """id2label label2id num_labels problem_type classifier_dropout sep_token_id summary_type
        summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout summary_last_dropout""",
    "initial weights": """initializer_range initializer_factor init_std rescale_prenorm_residual time_step_min
        time_step_max time_step_floor mamba_dt_min mamba_dt_max mamba_dt_init_floor""",
    "training": "embd_pdrop hidden_dropout gradient_checkpointing output_router_logits router_aux_loss_coef",
    "counted from the tensors": "num_mtp_layers",
    "rounding and speed": """chunk_size mamba_chunk_size chunk_size_feed_forward reorder_and_upcast_attn fusion_config
        residual_in_fp32 use_mamba_kernels mamba_ssm_cache_dtype attn_implementation experts_implementation
        number_of_conv_states distributed_config""",
    "used by nothing": "pretraining_tp time_step_rank",
}
_NO_POSITIONS = "max_position_embeddings rope_parameters rope_scaling rope_theta partial_rotary_factor "
_NO_POSITIONS += "original_max_position_embeddings "
# The keys that have no effect in one architecture.
IGNORED_IN_ARCHITECTURE = {
    "gpt2": _NO_POSITIONS + "head_dim attention_dropout",
    "llama": "",
    "qwen2": "attention_chunk_size",
    "qwen3": "attention_chunk_size",
    "mamba2": _NO_POSITIONS + "attention_chunk_size sliding_window layer_types num_attention_heads",
    "mistral": "",
    "mixtral": "",
    "qwen3_moe": "",
    "deepseek_v3": "qk_head_dim",
    "glm4": "",
    "glm4_moe": "",
    "gemma2": "attention_chunk_size",
    "phi3": "",
    "olmo2": "",
    "smollm3": "attention_chunk_size",
    "gpt_neox": "is_decoder",
    # A bias would be an unknown tensor.
    "nemotron_h": _NO_POSITIONS
    + """attention_chunk_size attention_bias mamba_proj_bias expand mamba_expand num_hidden_layers tie_word_embeddings
        n_shared_experts moe_shared_expert_overlap""",
}
IGNORED_IN_GENERATION = {
    "the form of the outputs": """output_attentions output_hidden_states output_scores output_logits
        return_dict_in_generate transformers_version""",
    "speed": """use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
        continuous_batching_config prefill_chunk_size use_mtp""",
    "speculative decoding": """is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
        assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit
        assistant_lookbehind target_lookbehind assistant_ensemble_weight""",
    "encoder-decoder models": "decoder_start_token_id",
}
IGNORED_IN_TOKENIZER = {
    "only on request": """model_max_length max_len padding_side truncation_side model_input_names trim_offsets
        tokenizer_padding tokenizer_truncation""",
    "chat, which megac keeps for an export": """chat_template use_default_system_prompt response_template
        response_schema chat_control_tokens sanitize_control_tokens""",
    "megac's text is the tokens' own": """clean_up_tokenization_spaces errors
        clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output""",
    "set by the loader": """vocab merges vocab_file merges_file tokenizer_file tokenizer_object post_processor unk_id
        name_or_path processor_class verbose backend files_loaded model_specific_special_tokens tokenizer""",
}


class Watched(dict):
    """Records the keys that are looked up."""

    def __init__(self, record, seen):
        super().__init__(record)
        self.seen = seen

    def get(self, key, default=None):
        self.seen.add(key)
        return super().get(key, default)

    def __contains__(self, key):
        self.seen.add(key)
        return super().__contains__(key)


def words(*texts):
    return set(" ".join(texts).split())


def found_in(pattern, *parts):
    return {key for part in parts for key in re.findall(pattern, inspect.getsource(part)) if not key.startswith("_")}


def config_keys(peer):
    """Returns the config's fields and aliases, and every key that the model or the shared code reads from it."""
    kind = type(peer.config)
    shared = cache_utils, masking_utils, modeling_rope_utils, modeling_utils, inspect.getmodule(type(peer))
    keys = {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map)
    keys |= found_in(r'(?:get|has)attr\((?:self\.|layer_|text_)?config, "(\w+)"', *shared)
    keys |= found_in(r"\bconfig\.(\w+)\b(?!\()", shared[-1])
    initial = kind.__post_init__, transformers.PreTrainedConfig.__post_init__, kind.convert_rope_params_to_dict
    return keys | found_in(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', *initial) | {"original_max_position_embeddings"}


@pytest.mark.parametrize("model_type", huggingface.ARCHITECTURES)
def test_every_key_of_a_configuration_is_classified(monkeypatch, model_type):
    seen, begin = set(), ConfigReader.__init__
    monkeypatch.setattr(ConfigReader, "__init__", lambda self, record, where: begin(self, Watched(record, seen), where))
    window = {"use_sliding_window": True, "sliding_window": 5, "layer_types": None}
    window = window if "qwen" in model_type or model_type == "smollm3" else {}
    scaling = CASES["phi3 longrope" if model_type == "phi3" else "llama 3"][1]["rope_parameters"]
    peer = random_peer(model_type)
    sparse = {"hybrid_override_pattern": "ME", "num_nextn_predict_layers": 1}
    for more in ({}, window, sparse, {"rope_scaling": scaling}):
        huggingface.read_config(ConfigReader(CASES[model_type][1] | {"model_type": model_type} | more, model_type))
    assert config_keys(peer) - seen - words(*IGNORED_IN_CONFIG.values(), IGNORED_IN_ARCHITECTURE[model_type]) == set()


@pytest.mark.parametrize("kind, case", [("yarn", "glm4"), ("longrope", "phi3 longrope")])
def test_every_key_of_a_rope_scaling_is_read(monkeypatch, kind, case):
    seen, begin = set(), ConfigReader.__init__
    monkeypatch.setattr(ConfigReader, "__init__", lambda self, record, where: begin(self, Watched(record, seen), where))
    huggingface.read_config(ConfigReader(CASES[case][1] | {"model_type": CASES[case][0]}, case))
    theirs = found_in(r'rope_parameters(?:_dict)?(?:\.get\(|\[)"(\w+)"', modeling_rope_utils.ROPE_INIT_FUNCTIONS[kind])
    assert "attention_factor" in theirs and theirs <= seen


def test_every_generation_setting_is_classified():
    theirs = {key for key in vars(transformers.GenerationConfig()) if not key.startswith("_")}
    assert theirs == {*generation_config.KEYS, *words(*IGNORED_IN_GENERATION.values())}


def test_every_setting_and_file_of_a_tokenizer_is_classified(tmp_path):
    classes = [getattr(transformers, name) for name in (*folder.CLASSES, folder.GENERIC_CLASS)]
    base, backend = transformers.PreTrainedTokenizerBase, transformers.TokenizersBackend
    theirs = {key for kind in classes for key in inspect.signature(kind).parameters} - {"args", "kwargs"}
    readers = base.__init__, base._from_pretrained, backend.__init__, backend.convert_to_native_format
    theirs |= found_in(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', *readers, backend._convert_from_sentencepiece)
    seen = {*folder.SPECIAL_TOKEN_KEYS, *folder.UNSUPPORTED, "split_special_tokens"}
    for source in ("bpe", "bpe json", "vocab"):
        ours = folder.TokenizerFolder(folder_with(tmp_path / source, source) / folder.TOKENIZER_FILE)
        ours.settings = Watched(ours.settings, seen)
        for name in (None, *folder.CLASSES):
            if (source, name) != ("bpe", "GemmaTokenizer"):  # which is refused
                ours.build(name)
    assert theirs - seen - words(*IGNORED_IN_TOKENIZER.values()) == set()
    names = {name for kind in classes for name in kind.vocab_files_names.values()}
    names |= {value for key, value in vars(inspect.getmodule(base)).items() if key.endswith("_FILE")}
    assert names - set(folder.FILES) == set()


@pytest.mark.parametrize(
    "case, change",
    [
        ("llama 3", {"original_max_position_embeddings": 8}),
        ("gpt2", {"num_attention_heads": 2}),
        ("glm4_moe", {"rope_parameters": None, "partial_rotary_factor": 0.25, "norm_topk_prob": False}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": None, "original_max_position_embeddings": 16}}),
        ("gpt_neox", {"rope_parameters": None, "rotary_pct": 0.5, "partial_rotary_factor": 1.0, "rope_theta": 5}),
        ("gemma2", {"hidden_act": "relu", "attn_logit_softcapping": None, "layer_types": None}),
        ("smollm3", {"no_rope_layer_interval": 2, "sliding_window": 3}),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1, 2, 3, 4], "long_factor": [5] * 4, "factor": 3}}),
        ("deepseek_v3", {"norm_topk_prob": None, "rope_interleave": None}),
        ("nemotron_h", {"layer_types": ["mamba", "attention", "mlp", "mamba"], "layers_block_type": ["mlp"]}),
    ],
)
def test_a_key_that_overrides_another_does_so_here_too(tmp_path, case, change):
    random_peer(case).save_pretrained(tmp_path / "theirs")
    edit_json(tmp_path / "theirs" / "config.json", **change)
    run("import", tmp_path / "theirs", tmp_path / "ours")
    run("export", tmp_path / "ours", tmp_path / "back")
    for side in ("theirs", "back"):
        assert_agree(megac.load(tmp_path / "ours"), open_peer(tmp_path / side))


@pytest.mark.parametrize("case", CASES)
def test_an_import_and_an_export_lose_no_setting(tmp_path, case):
    peer = random_peer(case)
    peer.generation_config.update(eos_token_id=[3, 4], do_sample=True, temperature=0.6, no_repeat_ngram_size=2)
    peer.save_pretrained(tmp_path / "theirs")
    edit_json(tmp_path / "theirs" / "config.json", dtype="bfloat16", initializer_range=0.5, trained_on="birds")
    run("import", tmp_path / "theirs", tmp_path / "ours")
    assert megac.load(tmp_path / "ours").config.params_dtype == megac.bfloat16
    run("export", tmp_path / "ours", tmp_path / "back")
    first, last = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / side) for side in ("theirs", "back"))
    assert last.config.to_dict() == first.config.to_dict() | {"_name_or_path": str(tmp_path / "back")}
    assert (last.generation_config, last.dtype) == (first.generation_config, torch.bfloat16)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("key", ["eos_token_id", "repetition_penalty", "suppress_tokens", "min_length", "max_length"])
def test_the_command_generates_under_the_models_settings(tmp_path, capsys, key, file):
    prompt = TOKENS[0, :5].tolist()

    def theirs(peer):
        return peer.generate(torch.tensor([prompt]))[0].tolist()

    peer = random_peer("llama")
    peer.save_pretrained(source := tmp_path / "theirs")
    peer.generation_config.max_length = 30
    plain = theirs(peer)
    settings = {"max_length": 30} | {
        "eos_token_id": {key: [0, plain[9]]},
        "repetition_penalty": {key: 3.0},
        "suppress_tokens": {key: plain[5:7]},
        "min_length": {key: 15, "eos_token_id": plain[7]},
        "max_length": {key: 11},
    }[key]
    (source / "generation_config.json").unlink()
    older = json.loads((source / file).read_text()) if file == "config.json" else {}
    (source / file).write_text(json.dumps(older | settings))
    run("import", source, tmp_path / "ours")
    capsys.readouterr()
    run("generate", "--load", tmp_path / "ours", "--device=cpu", "--prompt", " ".join(map(str, prompt)))
    peer = open_peer(source)
    expected, ends = theirs(peer), generation_config.token_ids(settings, "eos_token_id", file)
    assert expected != plain
    assert list(map(int, capsys.readouterr().out.split())) == expected[: len(expected) - (expected[-1] in ends)]
