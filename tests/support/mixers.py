"""Small Mamba mixers and hybrids with random weights, and batches of packed documents."""

import numpy as np
from support import recurrence

import megac
from megac.model import MambaModel, ModelConfig
from megac.model.mamba import MambaMixer

CHUNK = 64  # the scan's chunk size, on every backend
# These allow for a few roundings (each at most 2^-24, 2^-9 and 2^-12), and for sums that partly cancel.
TOLERANCE = {"float32": 1e-5, "bfloat16": 1e-2, "float16": 1.5e-3}


def config_of(pattern="M", heads=4, size=6, groups=2, state=10, dtype="float32", **settings):
    defaults = {"hidden_size": 16, "num_attention_heads": 2, "vocab_size": 50, "hidden_dropout": 0.0}
    defaults |= {"attention_dropout": 0.0, "position_embedding_type": "none", "normalization": "RMSNorm"}
    defaults |= {"num_layers": len(pattern.replace("|", "")), "init_method_std": 0.2}
    return ModelConfig(
        hybrid_layer_pattern=pattern,
        mamba_num_heads=heads,
        mamba_head_dim=size,
        mamba_num_groups=groups,
        mamba_state_dim=state,
        params_dtype=getattr(megac, dtype),
        **defaults | settings,
    )


def hybrid(pattern, **settings):
    return MambaModel(config_of(pattern, **settings))


def mixer_of(config, rng, dt=(0.01, 0.5), rate=(0.1, 4.0)):
    """Returns a mixer whose heads' dt and decay rate -A span these ranges, and its weights in float64."""
    mixer, heads = MambaMixer(config), config.mamba_heads
    mixer.name_parameters()
    mixer.dt_bias.assign(np.log(np.expm1(np.geomspace(*dt, heads))))
    mixer.A_log.assign(np.log(np.geomspace(*rate, heads)))
    mixer.D.assign(rng.normal(size=heads))
    mixer.norm.weight.assign(rng.normal(1, 0.3, mixer.norm.weight.whole_shape))
    return mixer, {name: value.astype(np.float64) for name, value in mixer.state_dict().items()}


def starts_of(lengths):
    return np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)


def packed(lengths):
    """A batch of one sample, packed with documents of these lengths."""
    return megac.Batch(1, sum(lengths), lo=starts_of(lengths)[None])


def stored(values, config):
    return values.astype(config.params_dtype).astype(np.float64)


def error(found, expected):
    """The relative error in the L2 norm, or the absolute error if all zeros are expected."""
    found = found.numpy() if isinstance(found, megac.Tensor) else found
    return np.linalg.norm(found.astype(np.float64) - expected) / (np.linalg.norm(expected) or 1)


def errors(mixer, run, definition, x, config, rng):
    expected, backward = definition(x)
    d_out = stored(rng.normal(size=expected.shape), config)
    given = megac.Tensor(x, config.params_dtype, requires_grad=True)
    out = run(given)
    out.backward(megac.Tensor(d_out, config.params_dtype))
    found = {name: p.grad for name, p in mixer.named_parameters()} | {"input": given.grad, "output": out}
    wanted = backward(d_out) | {"output": expected}
    if len(wanted) < len(found):  # for the scan alone, dt's small gradients are compared separately
        found["dt"], wanted["dt"] = (
            given.grad[:, -config.mamba_heads :],
            wanted["input"][:, -config.mamba_heads :],
        )
    return {name: error(found[name], value) for name, value in wanted.items()}


def scan_errors(config, lengths, rng, spread=1.0, **decay):
    mixer, weights = mixer_of(config, rng, **decay)
    projected = rng.normal(size=(sum(lengths), len(weights["in_proj.weight"])))
    projected[:, -config.mamba_heads :] *= spread

    def definition(x):
        return recurrence.convolve_and_scan(config, weights, x, starts_of(lengths), lambda xbc: stored(xbc, config))

    return errors(mixer, lambda x: mixer._scan(x, packed(lengths)), definition, stored(projected, config), config, rng)


def assert_small(found, config, factor=1):
    assert all(value < factor * TOLERANCE[config.params_dtype.name] for value in found.values()), found


def scan(config, lengths, nan_index=None):
    """Returns the scan's output concatenated with its input's gradient, and then the parameters' gradients."""
    rng = np.random.default_rng(0)
    mixer, weights = mixer_of(config, rng)
    projected = rng.normal(size=(sum(lengths), len(weights["in_proj.weight"])))
    if nan_index:
        projected[nan_index] = np.nan
    given = megac.Tensor(projected, config.params_dtype, requires_grad=True)
    y = mixer._scan(given, packed(lengths))
    y.backward(y.detach())
    sums = [p.grad.numpy() for p in (mixer.dt_bias, mixer.A_log, mixer.D, mixer.conv1d.weight, mixer.conv1d.bias)]
    return np.hstack([y.float().numpy(), given.grad.float().numpy()]), *sums
