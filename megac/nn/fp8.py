"""The FP8 state of a weight, which a layer holds as an attribute. csrc/ops/fp8.c does the casts and the GEMMs."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from megac import _C
from megac.core.dtypes import bfloat16
from megac.errors import InputError
from megac.nn.module import Module
from megac.nn.parameter import Parameter

FORMATS = ("e4m3", "hybrid")
RECIPES = ("delayed", "tensorwise", "blockwise")
AMAX_ALGORITHMS = ("most_recent", "max")
# ModelConfig's fields. They say how a job trains, so a checkpoint does not store them.
FP8_SETTINGS = (
    *("fp8", "fp8_recipe", "fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo", "fp8_wgrad"),
    *("fp8_param_gather", "first_last_layers_bf16", "num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16"),
)
_LIMITS = {"fp8_margin": (0, 30), "fp8_amax_history_len": (1, 2**16)}


def check_fp8_settings(config: Any) -> None:
    if not config.fp8:
        return
    for name, (least, most) in _LIMITS.items():
        if not least <= (value := getattr(config, name)) <= most:
            raise InputError(f"{name} is {value}, expected {least} to {most}")
    first, last = config.num_layers_at_start_in_bf16, config.num_layers_at_end_in_bf16
    if config.first_last_layers_bf16 and (min(first, last) < 0 or first + last >= config.num_layers):
        raise InputError(
            f"first_last_layers_bf16 keeps the first {first} and the last {last} of {config.num_layers} layers in "
            "bf16, expected counts that leave a layer for FP8"
        )


def is_bf16_layer(config: Any, number: int) -> bool:
    """Whether first_last_layers_bf16 covers a layer. `number` counts through the whole model."""
    in_fp8 = range(config.num_layers_at_start_in_bf16, config.num_layers - config.num_layers_at_end_in_bf16)
    return config.first_last_layers_bf16 and number not in in_fp8


class FP8Recipe(NamedTuple):
    """The settings that apply to each layer."""

    name: str
    format: str
    wgrad: bool
    param_gather: bool
    margin: int
    amax_history_len: int
    amax_compute_algo: str


class FP8State(_C.FP8State):
    """How the input, the weight and the output gradient of one linear layer are cast, and the weight's FP8 copy."""

    amax: _C.Tensor | None = None  # under delayed scaling, where it records its amaxes

    def __init__(self, recipe: FP8Recipe, weight: Parameter) -> None:
        super().__init__(recipe.name == "blockwise", recipe.format == "hybrid", recipe.wgrad)
        self.recipe, self.weight = recipe, weight

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no scales until it has an optimizer of its own."""
        return type(self), (self.recipe, self.weight)


def fp8_state(config: Any, weight: Parameter) -> FP8State | None:
    """Returns the state for a weight [..., outputs, inputs], or None unless `config` asks for FP8."""
    if not getattr(config, "fp8", None):
        return None
    delayed = config.fp8_margin, config.fp8_amax_history_len, config.fp8_amax_compute_algo
    return FP8State(
        FP8Recipe(config.fp8_recipe, config.fp8, config.fp8_wgrad, config.fp8_param_gather, *delayed), weight
    )


def named_fp8_states(models: Iterable[Module]) -> Iterator[tuple[str, FP8State]]:
    """Each state with its path, which is the same under every parallel layout."""
    for model in models:
        for path, module in model.named_modules():
            yield from ((f"{path}.{name}".lstrip("."), state) for name, state in module._attributes_of_type(FP8State))


def disable_fp8(layer: Module) -> None:
    for module in layer.modules():
        for name, _ in list(module._attributes_of_type(FP8State)):
            setattr(module, name, None)


def check_fp8_layers(models: Iterable[Module]) -> None:
    """Raises unless every FP8 layer's GEMMs can run on its device. The ops check too, but only in the first step."""
    for path, state in named_fp8_states(models):
        weight, multiple = state.weight, _C.FP8_WIDTH_MULTIPLE
        *_, outputs, inputs = weight.local_shape
        if weight.stored_dtype != bfloat16:
            raise InputError(f"FP8 needs a model in bfloat16, but {weight.name} is {weight.stored_dtype.name}")
        if outputs % multiple or inputs % multiple:
            where = " on each tensor-parallel rank" if weight.local_shape != weight.whole_shape else ""
            raise InputError(
                f"FP8 needs widths that are multiples of {multiple}, but {weight.name} has {inputs} inputs and "
                f"{outputs} outputs{where}; change the model's sizes, or set {path} to None to keep that layer in bf16"
            )
        if reason := _C.why_no_fp8(weight.device, state.recipe.name == "blockwise"):
            raise InputError(reason)
