"""Parsing layer patterns, and building them from ratios."""

import json
import random
from pathlib import Path

import pytest

from megac import InputError
from megac.model import ModelConfig, layer_spec
from megac.model.placement import place_layers

RECORDED = json.loads((Path(__file__).parents[1] / "data/megatron/hybrid_patterns.json").read_text())


@pytest.mark.parametrize(
    ("layers", "attention", "mlp", "pattern"),
    [
        *(tuple(case.values()) for case in RECORDED),
        (4, 0.25, 0.25, "MM*-"),
        (4, 0.08, 0.5, "M-M-"),
        (10, 0.25, 0, "MMM*MM*MMM"),
        (10, 0, 0.3, "MM-MMM-MM-"),
        (3, 0.5, 0.5, "*-*"),
        (48, 0.08, 0.5, "M-M-M--M-*M-M-M-M--*M-M-M-M-*M--M-M-M-*M-M--M-M-"),
        (56, 0.08, 0.5, "M-M-M--M-M*-M-M-M-M--M*-M-M-M-M-M*--M-M-M-M-M*-M--M-M-M-"),
    ],
)
def test_ratios_give_megatrons_pattern(layers, attention, mlp, pattern):
    assert layer_spec.pattern_from_ratios(layers, attention, mlp) == pattern


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, "M*M", 0, 0), r"'M\*M' has 3 layers, but num_layers is 4"),
        ((2, "MG", 0, 0), "symbol 2 .* 'G', stands for a gated delta net"),
        ((2, "M*/", 0, 0), "each slash of the layer pattern"),
        ((2, "Mm", 0, 0), "'m', is not supported"),
        ((1, "|", 0, 0), "0 layers"),
        ((1, "M" * 10**6, 0, 0), "at most 10000 layers"),
        ((2**31, None, 0, 0), "from 1 to 10000"),
        ((4, None, 0.6, 0.6), "ratio 0.6 and MLP ratio 0.6"),
        ((4, None, float("nan"), 0), "ratio nan"),
        ((4, "MMM*", 0.5, 0), "other counts of each kind"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_pattern_is_refused_with_its_values(arguments, message):
    with pytest.raises(InputError, match=message):
        layer_spec.choose_pattern(*arguments)


def test_any_text_is_a_pattern_or_is_refused():
    rng, read = random.Random(0), 0
    for _ in range(5000):
        alphabet = rng.choice(["M*-|", "M*-|" * 6 + "EGD+/ m\n\0\\{%\ufeff\u2013\ud800"])
        text = "".join(rng.choices(alphabet, k=rng.randrange(12)))
        decoder, *depths = text.split("/")
        has_layers = decoder.strip("|") and all(depth and "|" not in depth for depth in depths)
        if not (has_layers and set(text) <= set("M*-E|/")):
            with pytest.raises(InputError) as refusal:
                layer_spec.layer_kinds(text)
            assert str(refusal.value).isprintable()
            continue
        kinds, segments = layer_spec.layer_kinds(text), decoder.split("|")
        assert kinds == "".join(segments)
        sizes = {"num_layers": len(kinds), "hidden_size": 256, "num_attention_heads": 1, "vocab_size": 8}
        experts = 2 if "E" in text else None
        config = ModelConfig(
            **sizes,
            hybrid_layer_pattern=text,
            num_experts=experts,
            position_embedding_type="none",
            add_bias_linear=False,
        )
        assert list(map(len, place_layers(config, len(segments)).layers)) == list(map(len, segments))
        read += 1
    assert 2000 < read < 4500


def test_any_ratios_give_the_counts_that_they_round_to():
    rng = random.Random(0)
    for _ in range(2000):
        layers, attention = rng.randint(1, 100), rng.random()
        mlp = rng.random() * (1 - attention)
        pattern = layer_spec.choose_pattern(layers, None, attention, mlp)
        assert pattern.count("*") == round(layers * attention)
        assert pattern.count("-") == min(round(layers * mlp), layers - pattern.count("*"))
        assert layer_spec.choose_pattern(layers, pattern[::-1], attention, mlp) == pattern[::-1]
