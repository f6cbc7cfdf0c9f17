"""A hybrid's pattern of layers: `M` is Mamba, `*` attention alone, `-` an MLP alone, and `|` ends a pipeline stage."""

from megac.errors import InputError

MAMBA, ATTENTION, MLP, SEPARATOR = "M*-|"
MAX_LAYERS = 10_000

_UNSUPPORTED = {
    "E": "a mixture of experts",
    "G": "a gated delta net",
    "D": "sparse attention",
    "+": "latent attention",
    "/": "multi-token prediction",
}


def layer_kinds(pattern: str, num_layers: int | None = None) -> str:
    """One symbol for each layer. Refuses what is not a pattern, or not one of `num_layers` layers."""
    if len(pattern) > 2 * MAX_LAYERS:
        raise InputError(f"the layer pattern has {len(pattern)} symbols, and a model at most {MAX_LAYERS} layers")
    for place, symbol in enumerate(pattern, 1):
        if symbol not in (MAMBA, ATTENTION, MLP, SEPARATOR):
            reason = f"stands for {_UNSUPPORTED[symbol]}, which is" if symbol in _UNSUPPORTED else "is"
            raise InputError(
                f"symbol {place} of the layer pattern {pattern!r}, {symbol!r}, {reason} not supported; "
                "use M (Mamba), * (attention), - (MLP) and | (the end of a pipeline stage)"
            )
    kinds = pattern.replace(SEPARATOR, "")
    _check_count(len(kinds))
    if num_layers is not None and len(kinds) != num_layers:
        raise InputError(f"the layer pattern {pattern!r} has {len(kinds)} layers, but num_layers is {num_layers}")
    return kinds


def pattern_from_ratios(num_layers: int, attention_ratio: float, mlp_ratio: float) -> str:
    """Megatron's placement: attention spread evenly between Mamba layers, then MLPs evenly among the rest."""
    _check_count(num_layers)
    if not (attention_ratio >= 0 and mlp_ratio >= 0 and attention_ratio + mlp_ratio <= 1):
        raise InputError(
            f"the hybrid attention ratio {attention_ratio} and MLP ratio {mlp_ratio} must each be at least 0, "
            "and add up to at most 1"
        )
    attention, mlps = round(num_layers * attention_ratio), round(num_layers * mlp_ratio)
    kinds = [MAMBA] * num_layers
    _spread(kinds, (num_layers - attention) / (attention + 1), ATTENTION)
    if mlps:
        _spread(kinds, (num_layers - attention - mlps) / mlps, MLP)
    return "".join(kinds)


def choose_pattern(num_layers: int, pattern: str | None, attention_ratio: float, mlp_ratio: float) -> str:
    """The pattern if there is one, which must then agree with any ratio in its counts; else that of the ratios."""
    from_ratios = pattern_from_ratios(num_layers, attention_ratio, mlp_ratio)
    if pattern is None:
        return from_ratios
    kinds = layer_kinds(pattern, num_layers)
    if (attention_ratio or mlp_ratio) and sorted(kinds) != sorted(from_ratios):
        raise InputError(
            f"the layer pattern {pattern!r} has other counts of each kind than {from_ratios!r}, which the attention "
            f"ratio {attention_ratio} and the MLP ratio {mlp_ratio} give"
        )
    return pattern


def _check_count(layers: int) -> None:
    if not 1 <= layers <= MAX_LAYERS:
        raise InputError(f"a layer pattern of {layers} layers must have from 1 to {MAX_LAYERS}")


def _spread(kinds: list[str], gap: float, symbol: str) -> None:
    """Turns a Mamba layer into `symbol` after every `gap` of them."""
    left = gap
    for place in [place for place, kind in enumerate(kinds) if kind == MAMBA]:
        if left < 0.5:
            kinds[place] = symbol
            left += gap
        else:
            left -= 1
