"""Repeats the steps of small sparse models that Megatron computed: tests/data/experts/*_model.npz and *_step*.npz."""

import json
import re
from pathlib import Path

import numpy as np

import megac
from megac import mpu, optim
from megac.model import GPTModel, ModelConfig
from megac.training.forward_backward import run_micro_batches

FIXTURES = Path(__file__).parents[1] / "data" / "experts"
_RENAMED = {"layernorm_epsilon": "norm_epsilon", "num_moe_experts": "num_experts"}
_COMMON = {"vocab_size": 32, "position_embedding_type": "rope", "untie_embeddings_and_output_weights": True}


def load_fixture(name):
    return dict(np.load(FIXTURES / f"{name}.npz"))


def tensors_in(fixture, prefix):
    """The arrays named `prefix.NAME`, in fp32 and under megac's names: Megatron's separate experts are stacked."""
    parts = {}
    for key in (key for key in fixture if key.startswith(f"{prefix}.")):
        expert = re.search(r"local_experts\.(\d+)\.", key)
        name = key.removeprefix(f"{prefix}.").replace(expert[0] if expert else "", "")
        parts.setdefault(name, {})[int(expert[1]) if expert else None] = fixture[key].astype(np.float32)
    return {name: p[None] if None in p else np.stack([p[e] for e in range(len(p))]) for name, p in parts.items()}


def recorded_config(fixture, **settings):
    recorded = {_RENAMED.get(name, name): value for name, value in json.loads(str(fixture["config"])).items()}
    assert recorded.pop("gated_linear_unit")
    return ModelConfig(**_COMMON | {"activation": "silu", "gate": "first"} | recorded | settings)


def recorded_model(fixture, **settings):
    model = GPTModel(recorded_config(fixture, **settings))
    model.load_state_dict(tensors_in(fixture, "weight"))
    return model


def run_recorded_step(model, fixture, per_token_loss=False):
    """Returns the full gradients and the logged losses. Then the routers' biases are updated, and no weight is."""
    replicas = mpu.get_data_parallel_group()

    def forward_step(numbers, model):
        number = next(numbers)
        mask = megac.tensor(fixture["loss_mask"][number])
        losses = model(fixture["tokens"][number], labels=fixture["labels"][number], loss_mask=mask)
        return losses, lambda losses: ((losses * mask).sum(), mask.sum(), {})

    optimizer, numbers = optim.SGD(model, lr=0), range(replicas.rank, 4, replicas.size)
    options = {"count": len(numbers), "size": 2, "seed": 1, "step": 0, "per_token_loss": per_token_loss}
    losses = run_micro_batches(forward_step, [model], [iter(numbers)], optimizer=optimizer, **options)
    scale = float(losses.grad_scale())
    gradients = {name: p.gather(optimizer.read(p, "grad")) * scale for name, p in model.named_parameters()}
    optimizer.step(scale)
    return gradients, losses.report()


def assert_close(found, expected, tolerance=1e-5, name=""):
    """The error is measured against the largest expected entry."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(), err_msg=name)


def assert_all_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name], tolerance, name)


def recorded_weights_and_args(name):
    """Returns the weights that Megatron had, its args, and the fixture."""
    fixture = load_fixture(f"{name}_model")
    args = json.loads(str(fixture["config"])) | {"padded_vocab_size": 32, "position_embedding_type": "rope"}
    args |= {"num_experts": args["num_moe_experts"], "group_query_attention": "num_query_groups" in args}
    return tensors_in(fixture, "weight"), args | {"untie_embeddings_and_output_weights": True}, fixture
