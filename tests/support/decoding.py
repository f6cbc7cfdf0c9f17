"""Small models of each family, and full forward passes to compare their decode steps with."""

import numpy as np

import megac
from megac.generation import Request, complete
from megac.glm import GLMTokenizer, build_mask_matrix
from megac.glm.objective import next_blank
from megac.model import ModelConfig
from megac.model.models import build_model
from megac.tokenizer import NullTokenizer

VOCAB_SIZE = 50
TOKENIZER = GLMTokenizer(NullTokenizer(VOCAB_SIZE - 5))
SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "ffn_hidden_size": 32, "vocab_size": VOCAB_SIZE}
SIZES |= {"max_position_embeddings": 256, "make_vocab_size_divisible_by": 16, "init_method_std": 0.25}
LLAMA = {"position_embedding_type": "rope", "num_query_groups": 2, "normalization": "RMSNorm", "gate": "first"}
LLAMA |= {"activation": "silu", "add_bias_linear": False, "untie_embeddings_and_output_weights": True}
MAMBA = {"mamba_state_dim": 16, "mamba_head_dim": 16, "mamba_num_groups": 2}
GLM = {"deepnorm_alpha": 2.0, "activation": "gelu", "gate": "second", "untie_embeddings_and_output_weights": True}
FAMILIES = {
    "gpt": {},
    "llama": LLAMA,
    "window": LLAMA | {"window_size": 3, "qk_layernorm": True, "num_query_groups": 1},
    "mamba": MAMBA | {"hybrid_layer_pattern": "MM", "position_embedding_type": "none"},
    "hybrid": LLAMA | MAMBA | {"hybrid_layer_pattern": "M*-M", "num_layers": 4},
    "glm": GLM | {"position_embedding_type": "rope"},
    "glm 2-D rotary": GLM | {"position_embedding_type": "rope", "position_axes": 2},
    "glm 2-D learned": {"position_axes": 2, "untie_embeddings_and_output_weights": True},
}


def small_model(family, **settings):
    """This rank's part of the model, in training mode and with dropout, which decoding must turn off."""
    megac.manual_seed(1234)
    ends = megac.mpu.is_pipeline_first_stage(), megac.mpu.is_pipeline_last_stage()
    model = build_model(ModelConfig(**SIZES | FAMILIES[family] | settings), *ends)
    model.tokenizer = TOKENIZER if "glm" in family else None
    return model


def prompts_of(family, lengths):
    """Random prompts. For GLM, every other one has a blank in its middle."""
    prompts = [np.random.default_rng(length).integers(VOCAB_SIZE - 6, size=length).tolist() for length in lengths]
    for prompt in prompts[1::2] if "glm" in family else ():
        prompt[len(prompt) // 2] = TOKENIZER.ids.mask
    return prompts


def decoded(model, prompts, count, **settings):
    """Each prompt's generated tokens, each with the log-probabilities of the whole vocabulary."""
    requests = [Request(each, count, top_logprobs=VOCAB_SIZE, **{"seed": 1} | settings) for each in prompts]
    return [answer.tokens for answer in complete(model, requests)]


def full_pass(model, prompt, generated):
    """All log-probabilities at each generated token's position and after the last, computed without a KV cache."""
    tokens, positions, mask = [*prompt, *generated], None, None
    if model.tokenizer:
        blank = next_blank(prompt, model.tokenizer)
        tokens = [*blank.tokens, *generated]
        positions = blank.positions(len(tokens), model.config.position_axes)[None]
        mask = build_mask_matrix(np.array([blank.separator]), 1, len(tokens))
    with megac.no_grad():
        logits = model.eval()([tokens], positions, mask).float().numpy()[0, -len(generated) - 1 :].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def assert_steps_match(model, prompts, answers, tolerance=2e-5):
    """Returns how many steps it compared."""
    steps = 0
    for prompt, tokens in zip(prompts, answers, strict=True):
        new = [token for token in tokens if not token.is_prompt]
        for token, expected in zip(new, full_pass(model, prompt, [token.id for token in new]), strict=False):
            np.testing.assert_allclose([value for _, value in sorted(token.top)], expected, rtol=0, atol=tolerance)
            assert token.logprob == dict(token.top)[token.id]
        steps += len(new)
    return steps
