"""Where a model differs from the one that its config builds. A checkpoint records that, since it holds no code."""

from collections.abc import Iterable, Iterator
from typing import Any

from megac import _C, mpu
from megac.core.random import seeded
from megac.errors import InputError
from megac.model.gpt import GPTModel
from megac.model.language_model import LanguageModel
from megac.model.mamba import MambaModel
from megac.nn import Module, ModuleList, Parameter
from megac.nn.module import overridden

# Attributes that leave the logits alone.
_IDLE = frozenset(
    (
        *("training", "dropout", "site", "number", "legacy_mask", "grad_scale", "recomputes", "sequence_parallel"),
        *(
            "is_sequence_parallel_region",
            "parallel_output",
            "tokenizer",
            "cache",
            "conv_states",
            "scan_states",
            "slots",
        ),
    )
)


def label(path: str, module: object) -> str:
    """For messages."""
    return f"{path or 'the model'} ({getattr(module, '__name__', type(module).__name__)})"


def _is_same(found: Any, expected: Any, path: str, model: LanguageModel) -> bool:
    if isinstance(expected, Parameter):
        if not isinstance(found, Parameter):
            return False
        return expected.name == (path if found.name.startswith("#") else found.name)
    if isinstance(expected, _C.Rotary):
        return found is model._rotary
    if expected is None:
        return found is None
    return not isinstance(expected, int | float) or (isinstance(found, int | float) and found == expected)


def _differences(path: str, module: Any, expected: Module, model: LanguageModel) -> Iterator[str]:
    kind = LanguageModel if module is model else type(expected)
    if not isinstance(module, kind) or overridden(module, kind):
        yield label(path, module)
        return
    found, parts = dict(module._parts()), dict(expected._parts())
    if isinstance(module, ModuleList) and found.keys() != parts.keys():
        yield f"{path} ({len(found)} layers, not {len(parts)})"
        return
    for name, part in parts.items():
        inner = f"{path}.{name}".lstrip(".")
        if isinstance(part, Module):
            yield from _differences(inner, found.get(name), part, model)
        elif name not in _IDLE and not name.startswith("_") and not _is_same(found.get(name), part, inner, model):
            yield inner


def _changes_in(model: Module) -> Iterator[str]:
    if not isinstance(model, LanguageModel):
        yield label("", model)
        return
    kind = MambaModel if model.config.hybrid_layer_pattern else GPTModel
    try:
        with seeded(0), mpu.virtual_stage(model._virtual_stage):
            expected = kind(config=model.config, pre_process=model.pre_process, post_process=model.post_process)
    except InputError:  # only the user's layers fit this layout
        yield label("", model)
        return
    yield from _differences("", model, expected, model)


def changed_layers(chunks: Iterable[Module]) -> list[str]:
    """The outermost parts that the built-in model would compute otherwise. The whole pipeline group must call."""
    own = [change for chunk in chunks for change in _changes_in(chunk)]
    stages = mpu.get_pipeline_model_parallel_group().all_gather_object(own)
    return list(dict.fromkeys(change for changes in stages for change in changes))
