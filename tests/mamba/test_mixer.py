"""The mixer's kernels against the float64 recurrence. On CUDA, the 16-bit shapes run on the tensor cores."""

import numpy as np
import pytest
from support import recurrence
from support.mixers import (
    CHUNK,
    assert_small,
    config_of,
    error,
    errors,
    mixer_of,
    packed,
    scan_errors,
    starts_of,
    stored,
)

import megac

SHAPES = {
    "small": {},
    "bf16-64": {"heads": 4, "size": 64, "groups": 2, "state": 128, "dtype": "bfloat16"},
    "fp16-80": {"heads": 2, "size": 80, "groups": 1, "state": 128, "dtype": "float16"},
}
LENGTHS = {
    "one token": [1],
    "chunk - 1": [CHUNK - 1],
    "chunk": [CHUNK],
    "chunk + 1": [CHUNK + 1],
    "four chunks": [3 * CHUNK + 20],
    "documents at the edges": [CHUNK - 1, 1, 1, 2, CHUNK - 3, CHUNK + 1, 3],
}
SLOW, FAST = {"dt": (0.001, 0.002), "rate": (1, 1)}, {"dt": (0.5, 0.5), "rate": (16, 16)}


def test_the_recurrence_gives_values_worked_by_hand():
    x, B, C = (np.array(v, float).reshape(3, 1, 1) for v in ((1, 2, -1), (1, 0.5, 2), (2, 1, 0.5)))
    y, backward = recurrence.scan(
        x, B, C, np.array([[0.5], [1], [0.25]]), np.array([-2.0]), np.array([0.5]), np.zeros(3)
    )
    d = backward(np.ones_like(y))
    found = np.concatenate([part.ravel() for part in (y, d.x, d.B, d.C, d.dt, -2 * d.A)])
    expected = [1.5, 2.067668, -0.426213, 1.588189, 1.151633, 0.75, 1.088189, 2.606531, -0.125]
    expected += [0.5, 1.067668, 0.147573, 2.176378, 1.126888, -1.647573, -0.338271]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_definitions_gradients_match_finite_differences(rng):
    config, starts = config_of(mamba_step_max=0.3), starts_of([4, 1, 6])
    values = mixer_of(config, rng)[1] | {"input": rng.normal(size=(11, 16))}
    d_out = rng.normal(size=(11, 16))
    for name, gradient in recurrence.mixer(config, values, values["input"], starts)[1](d_out).items():
        direction = rng.normal(size=gradient.shape)
        moved = [values | {name: values[name] + h * direction} for h in (1e-6, -1e-6)]
        up, down = (recurrence.mixer(config, v, v["input"], starts)[0] for v in moved)
        assert ((up - down) * d_out).sum() / 2e-6 == pytest.approx((gradient * direction).sum(), rel=1e-6), name


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_scan_matches_the_recurrence(device, rng, shape, lengths):
    """Partial chunks, several groups, and the gradients of A, D and dt."""
    config = config_of(**SHAPES[shape])
    assert_small(scan_errors(config, LENGTHS[lengths], rng), config)


@pytest.mark.parametrize("decay", [SLOW, {"dt": (0.1, 0.1), "rate": (16, 16)}, FAST], ids=["slow", "fast", "fastest"])
@pytest.mark.parametrize("shape", ["small", "bf16-64"])
def test_decay_gradients_stay_accurate(device, rng, shape, decay):
    """A formula that subtracts the undecayed terms is 10% off in bf16 at the middle rate, and 130% at the last."""
    config = config_of(**SHAPES[shape])
    assert_small(scan_errors(config, [2 * CHUNK + 30], rng, spread=0.1, **decay), config)


@pytest.mark.parametrize(
    "settings",
    [
        {"heads": 1, "groups": 1, "size": 1, "state": 1},
        {"heads": 3, "groups": 3, "size": 5, "state": 3, "mamba_conv_width": 2},
        {"heads": 10, "groups": 2, "size": 3, "state": 7, "mamba_conv_width": 3},
        {"heads": 8, "groups": 1, "size": 8, "state": 16, "mamba_step_min": 0.05, "mamba_step_max": 0.2},
        {"heads": 2, "groups": 1, "size": 130, "state": 140},
        {"dtype": "bfloat16"},
        {"heads": 8, "size": 8, "state": 8, "dtype": "float16"},
    ],
    ids=str,
)
def test_any_size_works(device, rng, settings):
    config = config_of(**settings)
    assert_small(scan_errors(config, [CHUNK + 5, 3], rng), config)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mamba_norm_groups": 1, "mamba_norm_epsilon": 0.1},
        {"heads": 8, "size": 16, "state": 8},
        {"heads": 8, "size": 40, "state": 8, "groups": 1, "dtype": "float16"},
        {"heads": 8, "size": 64, "groups": 2, "state": 128, "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_the_whole_mixer_matches_its_definition(device, rng, settings):
    config, lengths = config_of(**settings), [CHUNK + 9, 2, 60]
    mixer, weights = mixer_of(config, rng)
    u = stored(rng.normal(size=(sum(lengths), 16)), config)

    def definition(x):
        return recurrence.mixer(config, weights, x, starts_of(lengths))

    # This definition rounds nowhere, and the mixer in three more places each way than the scan.
    assert_small(errors(mixer, lambda x: mixer(x, packed(lengths)), definition, u, config, rng), config, 2)


@pytest.mark.parametrize("shape", ["small", "bf16-64"])
def test_a_document_gives_the_same_bits_packed_or_alone(device, rng, shape):
    config, lengths = config_of(**SHAPES[shape]), [5, CHUNK + 2, 1, 30]
    mixer, weights = mixer_of(config, rng)
    projected = rng.normal(size=(sum(lengths), len(weights["in_proj.weight"])))

    def run(rows, lengths):
        given = megac.Tensor(rows, config.params_dtype, requires_grad=True)
        y = mixer._scan(given, packed(lengths))
        y.backward(y.detach())
        return np.hstack([y.float().numpy(), given.grad.numpy()])

    alone = [run(rows, [len(rows)]) for rows in np.split(projected, np.cumsum(lengths[:-1]))]
    np.testing.assert_array_equal(run(projected, lengths), np.vstack(alone))


def allocate_states(mixer, sequences):
    for name, spec in mixer.cache_specs(mixer.in_proj.weight.dtype).items():
        setattr(mixer, name, megac.zeros(sequences, *spec.row_shape, dtype=spec.dtype))


@pytest.mark.parametrize("split_sizes", [[1, 1, 1, 1, 1], [2, 1, 3, 1], [CHUNK + 1, 1, 1, CHUNK + 3, 1]], ids=str)
@pytest.mark.parametrize("shape", [*SHAPES, "conv width 2"])
def test_cached_states_continue_a_sequence(device, rng, shape, split_sizes):
    """Two sequences, split differently, each in a slot of its own."""
    config = config_of(**SHAPES.get(shape, {"mamba_conv_width": 2}))
    mixer, weights = mixer_of(config, rng)
    cuts = split_sizes, split_sizes[::-1]
    inputs = stored(rng.normal(size=(2, sum(split_sizes), 16)), config)
    allocate_states(mixer, 4)
    mixer.slots, outputs = [3, 1], [[], []]
    with megac.no_grad():
        for parts in zip(*(np.split(u, np.cumsum(cut[:-1])) for u, cut in zip(inputs, cuts, strict=True)), strict=True):
            out = mixer(megac.Tensor(np.vstack(parts), config.params_dtype), packed([len(part) for part in parts]))
            for found, rows in zip(outputs, np.split(out.numpy(), [len(parts[0])]), strict=True):
                found.append(rows)
    for found, u in zip(outputs, inputs, strict=True):
        expected = recurrence.mixer(config, weights, u, starts_of([len(u)]))[0]
        assert_small({"output": error(np.vstack(found), expected)}, config, 2)
    for states in (mixer.conv_states, mixer.scan_states):
        assert states.float().numpy().reshape(4, -1).any(1).tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([0], "1 slots were given for the batch's 2"),
        ([1, 1], "two sequences have slot 1"),
        ([0, 2], r"outside \[0, 2\)"),
    ],
)
def test_wrong_slots_are_refused_and_change_no_state(rng, slots, message):
    mixer = mixer_of(config_of(), rng)[0]
    allocate_states(mixer, 2)
    mixer.slots = slots
    with megac.no_grad(), pytest.raises((ValueError, IndexError), match=message):
        mixer(megac.ones(4, 16), packed([1, 3]))
    assert not mixer.conv_states.numpy().any()
    assert not mixer.scan_states.numpy().any()


def test_training_through_cached_states_is_refused(rng):
    mixer = mixer_of(config_of(), rng)[0]
    allocate_states(mixer, 1)
    mixer.slots = [0]
    with pytest.raises(RuntimeError, match="decode under no_grad"):
        mixer(megac.ones(4, 16), packed([4]))
