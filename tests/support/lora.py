"""Small models with adapters that are not zero."""

import numpy as np
from support.decoding import small_model
from support.latent import DEEPSEEK

EXPERTS = {"num_experts": 4, "moe_ffn_hidden_size": 16, "moe_shared_expert_intermediate_size": 16}
ALL = "linear_qkv linear_proj linear_fc1 linear_fc2"
CASES = {
    "gpt": ("gpt", {"lora_targets": "c_attn c_proj c_fc"}),
    "llama": ("llama", {}),
    "q and v": ("llama", {"lora_targets": "q_proj,v_proj,up_proj"}),
    "glm": ("glm", {"lora_targets": "linear_k linear_fc1_gate dense_4h_to_h"}),
    "hybrid": ("hybrid", {"lora_targets": f"{ALL} in_proj out_proj"}),
    "deepseek": ("llama", DEEPSEEK | EXPERTS | {"num_query_groups": None}),
}


def randomize_adapters(model, std=0.2):
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.assign(rng.normal(0, std, parameter.whole_shape))
    return model


def adapted_model(case, **changes):
    family, settings = CASES[case]
    return randomize_adapters(small_model(family, **{"lora_rank": 3, "lora_alpha": 5.0} | settings | changes))
