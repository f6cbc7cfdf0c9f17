"""Maps the names of a Megatron checkpoint's tensors to a model and its parameters, in either format.

Until they are stacked, a layer's experts are named one by one, as `experts.local_experts.N`.
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import partial

import numpy as np

from megac.checkpoint.metadata import EMBEDDING
from megac.checkpoint.tensor_files import TensorSpec
from megac.convert.architecture import ConfigReader, Shape
from megac.convert.weights import Lazy, LazyStack, LazyTensor, check_names, is_stack
from megac.model.layer_spec import ATTENTION, DEPTH_SEPARATOR, EXPERTS, MAMBA, MAX_LAYERS, MLP
from megac.nn import Parameter

# These turn the names of the legacy model and of Transformer Engine's fused layers into megac's, in this order.
_RENAMES = (
    (r"^language_model\.(encoder|transformer)\.", "decoder."),
    (r"^language_model\.", ""),
    (r"^word_embeddings_for_head\.", "output_layer."),
    (r"\.attention\.", ".self_attention."),
    (r"\.query_key_value\.", ".linear_qkv."),
    (r"\.dense\.", ".linear_proj."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
    (r"\.input_norm\.|\.self_attention\.linear_qkv\.layer_norm_", ".input_layernorm."),
    (r"\.post_attention_(layer)?norm\.|\.mlp\.linear_fc1\.layer_norm_", ".pre_mlp_layernorm."),
    (r"\.mixer\.in_proj\.layer_norm_", ".norm."),
    (r"\.mixer\.conv1d_", ".mixer.conv1d."),
    (r"\.final_norm\.", ".final_layernorm."),
    (r"\.linear_(q|kv)_up_proj\.layer_norm_", r".\1_layernorm."),
    (r"\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]+)$", r".experts.local_experts.\2.\1"),
    (r"\.transformer_layer\.", ".mtp_model_layer."),
)


def renamed(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def is_ignored(name: str) -> bool:
    return name.endswith(("_extra_state", "rotary_pos_emb.inv_freq"))


def _kinds_of_layers(names: Iterable[str], prefix: str) -> str | None:
    """Returns None unless each layer under the prefix is of one kind."""
    symbols = {"mixer.": MAMBA, "self_attention.": ATTENTION, "mlp.linear_": MLP, "mlp.router.": EXPERTS}
    layers: dict[int, set[str]] = {}
    for match in filter(None, map(re.compile(re.escape(prefix) + r"\.layers\.([0-9]{1,6})\.(.*)").fullmatch, names)):
        kinds = {symbol for start, symbol in symbols.items() if match[2].startswith(start)}
        layers.setdefault(int(match[1]), set()).update(kinds)
    is_hybrid = all(len(kinds) == 1 for kinds in layers.values())
    return "".join(min(kinds) for _, kinds in sorted(layers.items())) or None if is_hybrid else None


def hybrid_pattern(names: list[str], args: ConfigReader) -> str | None:
    """Derives a hybrid's layer pattern from its tensor names, since the args may give only ratios."""
    decoder, depth = _kinds_of_layers(names, "decoder"), _kinds_of_layers(names, "mtp.layers.0.mtp_model_layer")
    if not (decoder and depth):
        return decoder
    return decoder + (DEPTH_SEPARATOR + depth) * min(args.get("mtp_num_layers", int, 1), MAX_LAYERS + 1)


def saved_names(name: str, parameter: Parameter) -> list[str]:
    if not is_stack(name):
        return [name]
    return [name.replace(".experts.", f".experts.local_experts.{n}.") for n in range(parameter.whole_shape[0])]


def fused_parts(parameter: Parameter) -> list[int]:
    """The sizes of what a tensor-parallel parameter fuses, such as gate and up. A replicated one has none."""
    return [end - first for first, end in parameter.split.ranges[0]] if parameter.split else []


def model_tensors(
    parameters: dict[str, Parameter],
    found: Collection[str],
    tensor: Callable[[str, Parameter, Shape], LazyTensor],
    where: object,
) -> dict[str, Lazy]:
    """Checks that the `found` names are the model's. `tensor` gives one of them, which must have the given shape."""
    biases = [name for name in parameters if name.endswith(".router.bias")]
    absent = biases if set(biases).isdisjoint(found) else []  # routers had no bias before Megatron Core 0.15
    saved = {name: parameter for name, parameter in parameters.items() if name not in absent}
    check_names(found, (each for item in saved.items() for each in saved_names(*item)), where)
    tensors: dict[str, Lazy] = {}
    for name, parameter in saved.items():
        shape = parameter.whole_shape[is_stack(name) :]
        entries = [tensor(each, parameter, shape) for each in saved_names(name, parameter)]
        tensors[name] = LazyStack(entries) if is_stack(name) else entries[0]
    for name in absent:
        spec = TensorSpec(parameters[name].whole_shape, tensors[EMBEDDING].spec.dtype)
        tensors[name] = LazyTensor(spec, partial(np.zeros, *spec))
    return tensors
