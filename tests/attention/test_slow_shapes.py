"""The warning for a model whose attention cannot use the fastest kernels."""

import pytest
from support.simulator import needs_simulator, run_python

from megac import _C, bfloat16, float32
from megac.model import ModelConfig
from megac.model.models import build_model
from megac.training.logging import print_model_summary, slow_kernels


def config(size, dtype=bfloat16, **settings):
    shape = {"num_layers": 1, "hidden_size": 128, "num_attention_heads": 2, "vocab_size": 8, "kv_channels": size}
    return ModelConfig(**shape | settings, position_embedding_type="none", params_dtype=dtype)


@needs_simulator
@pytest.mark.parametrize(
    "size, dtype, words",
    [
        (64, float32, ["float32", "without tensor cores", "--bf16"]),
        (36, bfloat16, ["head size of 36", "without tensor cores", "multiple of 8, up to 256"]),
        (264, float32, ["head size of 264", "--bf16", "up to 256"]),
        (32, bfloat16, ["head size of 32", "mma.sync", "from 40 to 256"]),
    ],
    ids=str,
)
def test_the_message_names_the_cause_and_the_fix(cuda, size, dtype, words):
    (sentence,) = slow_kernels(config(size, dtype))
    assert [word for word in words if word not in sentence] == []


def test_the_message_names_both_sizes_where_they_differ(cuda):
    unequal, too_wide = (_C.why_slow_attention(bfloat16, *sizes) for sizes in [(96, 64), (128, 264)])
    assert "query and key heads of 96 and value heads of 64 runs on the slower mma.sync kernels" in unequal
    assert "query and key heads of 128 and value heads of 264 runs without tensor cores" in too_wide


def test_fast_shapes_and_models_without_attention_get_no_warning(cuda):
    assert [slow_kernels(config(size)) for size in (40, 64, 80, 128, 256)] == [[]] * 5
    assert slow_kernels(config(None, multi_latent_attention=True)) == []
    assert slow_kernels(config(36, hybrid_layer_pattern="-")) == []


def test_the_cpu_has_no_slow_shapes():
    assert slow_kernels(config(36, float32)) == []


@needs_simulator
def test_a_narrow_head_is_not_slow_before_hopper(cuda):
    program = "import megac; megac.set_device('cuda'); print(megac._C.why_slow_attention(megac.bfloat16, 32))"
    assert run_python("-c", program, CUDASIM_MAJOR="8").stdout == "None\n"


def test_a_job_warns_once_before_its_first_step(cuda, capfd):
    print_model_summary([build_model(config(36, num_layers=2))])
    assert capfd.readouterr().out.count("WARNING: attention with a head size of 36 runs without tensor cores") == 1
