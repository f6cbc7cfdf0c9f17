"""Two checks on a model that holds the user's own code.

`changed_layers` finds where a model differs from the built-in one. A checkpoint records that, since it holds no code.

`check_decodable` finds whether decoding with a KV cache gives what full forward passes would. Only a CachedLayer keeps
anything of earlier tokens. So once their token mixing is replaced by a stand-in, a token's output must depend neither
on the other tokens nor on its row. The user's modules are run on a few random tokens to see whether that holds.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megac import _C, mpu
from megac._C import Tensor
from megac.autograd import no_grad
from megac.core.dtypes import float32
from megac.core.random import seeded
from megac.distributed.comm import TensorMapping
from megac.errors import InputError
from megac.model.block import TransformerBlock
from megac.model.forward_context import ForwardContext, set_forward_context
from megac.model.language_model import LanguageModel
from megac.model.layers import CachedLayer
from megac.model.mamba import CausalConv, MambaMixer
from megac.model.models import build_model
from megac.nn import Module, ModuleList, Parameter
from megac.nn.batch import Batch
from megac.nn.hooks import HookKind
from megac.nn.module import BUILT_IN, is_built_in, overridden, uses_forward_of

# Attributes that do not affect the logits.
_IGNORED_ATTRIBUTES = {
    *("training", "dropout", "site", "number", "legacy_mask", "grad_scale", "recomputes", "sequence_parallel"),
    *("is_sequence_parallel_region", "parallel_output", "tokenizer", "fp8", "finds_amax"),
}
_FEW_TOKENS = _C.SKINNY_GEMM_ROWS  # up to this many rows, GEMMs are batch-invariant
_MANY_TOKENS = 128


def changed_layers(chunks: Iterable[Module]) -> list[str]:
    """Names the outermost modules and attributes that differ. Every rank of the pipeline group must call."""
    local = [change for chunk in chunks for change in _changes_in(chunk)]
    stages = mpu.get_pipeline_model_parallel_group().all_gather_object(local)
    return list(dict.fromkeys(change for changes in stages for change in changes))


def _label(path: str, module: object) -> str:
    return f"{path or 'the model'} ({getattr(module, '__name__', type(module).__name__)})"


def _changes_in(model: Module) -> Iterator[str]:
    if not isinstance(model, LanguageModel):
        yield _label("", model)
        return
    try:
        with seeded(0), mpu.virtual_stage(model.vp_stage or 0):
            expected = build_model(model.config, model.pre_process, model.post_process)
    except InputError:  # the user's layers fit this parallel layout, and the built-in ones do not
        yield _label("", model)
        return
    yield from _differences("", model, expected, model)


def _differences(path: str, module: Any, expected: Module, model: LanguageModel) -> Iterator[str]:
    if not _has_code_of(module, LanguageModel if module is model else type(expected)):
        yield _label(path, module)
        return
    found, wanted = dict(module._attributes()), dict(expected._attributes())
    if isinstance(module, ModuleList) and found.keys() != wanted.keys():
        yield f"{path} ({len(found)} layers, not {len(wanted)})"
        return
    for name, value in wanted.items():
        inner = f"{path}.{name}".lstrip(".")
        is_compared = name not in _IGNORED_ATTRIBUTES and not name.startswith("_")
        if isinstance(value, Module):
            yield from _differences(inner, found.get(name), value, model)
        elif is_compared and not _is_same_value(found.get(name), value, inner, model):
            yield inner


def _has_code_of(module: Any, kind: type[Module]) -> bool:
    if kind not in BUILT_IN:  # a module of a layer spec that the user has registered
        return type(module) is kind and "forward" not in vars(module)
    return isinstance(module, kind) and not overridden(module, kind)


def _is_same_value(found: Any, expected: Any, path: str, model: LanguageModel) -> bool:
    if isinstance(expected, Parameter):
        if not isinstance(found, Parameter):
            return False
        return expected.name == (path if found.name.startswith("#") else found.name)
    if isinstance(expected, _C.Rotary):
        return found is model._rotary
    if expected is None:
        return found is None
    return not isinstance(expected, int | float) or (isinstance(found, int | float) and found == expected)


def check_decodable(model: LanguageModel) -> None:
    """Raises InputError, naming the layer, unless decoding can reproduce the model. All its ranks must call."""
    problem = None
    if not isinstance(model, LanguageModel):
        problem = f"{_label('', model)} is neither a GPTModel nor a MambaModel"
    elif any(hook.kind in (HookKind.FORWARD_PRE, HookKind.FORWARD) for hook in model._hooks):
        problem = "decoding calls the model's parts, and would skip the hook on the model itself (hook `output_layer`)"
    else:
        problem = _first_problem(model)
    if problem := next(filter(None, mpu.get_model_parallel_group().all_gather_object(problem)), None):
        raise InputError(
            f"generation cannot reproduce this model: {problem}. Generate by calling the model on the whole sequence"
        )


def _first_problem(model: LanguageModel) -> str | None:
    """Hooks are taken off meanwhile, so that they see only the user's tokens."""
    with ExitStack() as stack:
        for module in [module for module in model.modules() if module._hooks]:
            stack.enter_context(_with_attributes(module, _hooks=()))
        if _is_tree_of_built_ins(model):
            return None
        with (probe := _DecodingProbe(model)).without_token_mixing():
            return next(probe.problems(), None)


def _is_tree_of_built_ins(model: LanguageModel) -> bool:
    """Says whether all modules are megac's own, and none is used in two places."""
    modules = list(model.modules())
    return all(map(is_built_in, modules)) and sum(len(list(each.children())) for each in modules) == len(modules) - 1


class _Tokens(NamedTuple):
    ids: NDArray[Any]
    hidden: NDArray[Any]
    positions: NDArray[Any]  # [tokens, axes]

    def last(self) -> "_Tokens":
        return _Tokens(self.ids[-1:], self.hidden[-1:], self.positions[-1:])

    def batch(self, as_sequence: bool) -> Batch:
        """Makes the tokens one sequence, as in prefill, or each a sequence of its own, as in decode."""
        positions = self.positions.T[None] if as_sequence else self.positions[..., None]
        return Batch(len(positions), positions.shape[-1], positions if positions.shape[1] == 2 else positions[:, 0])


class _Inputs(NamedTuple):
    ids: Tensor
    hidden: Tensor
    batch: Batch


_ModelPart = Callable[[_Inputs], Tensor]


@contextmanager
def _with_attributes(module: Module, **attributes: Any) -> Iterator[None]:
    before = vars(module)
    module.__dict__ = before | attributes
    try:
        yield
    finally:
        module.__dict__ = before


def _custom_modules(path: str, module: Any) -> list[str]:
    """Labels the modules at or below `path` that hold the user's code."""
    if not isinstance(module, Module):
        return [_label(path, module)]
    return [_label(name, each) for name, each in module.named_modules(path) if not is_built_in(each)]


class _DecodingProbe:
    def __init__(self, model: LanguageModel) -> None:
        self.model, self.config, self.tp = model, model.config, mpu.get_tensor_model_parallel_group()
        self.rng, self.cached_layer_calls = np.random.default_rng(0), Counter[str]()

    @contextmanager
    def without_token_mixing(self) -> Iterator[None]:
        """Puts the model in evaluation mode, with a stand-in for the token mixing of each cached layer."""
        with no_grad(), set_forward_context(ForwardContext(is_generating=True)), ExitStack() as stack:
            for path, module in self.model.named_modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if path.startswith("decoder.") and isinstance(module, CachedLayer):
                    attributes = module._replace_token_mixing(partial(self._stand_in, path))
                    stack.enter_context(_with_attributes(module, **attributes))
            yield

    def _stand_in(self, path: str, width: int | None, x: Tensor, batch: Batch | None = None) -> Tensor:
        """Each row of the result depends on all of the same row of x, and on no other row."""
        self.cached_layer_calls[path] += 1
        if width is None:
            return x
        padded = _C.cat([x, x[:, : -x.size(1) % width]], 1)
        return padded.view(len(x), -1, width).mean(1).to(x.dtype)

    def problems(self) -> Iterator[str]:
        model, changed = self.model, overridden(self.model, LanguageModel)
        for path, module in model.named_modules():
            if isinstance(module, MambaMixer) and not uses_forward_of(module.conv1d, CausalConv):
                yield f"{_label(f'{path}.conv1d', module.conv1d)} has no cache of earlier tokens"
        self._run(lambda x: model.hidden_states(x.ids, x.batch), self._random_tokens(2), True)
        calls = self.cached_layer_calls.items()
        yield from [f"{path} runs {count} times in a pass, but has one cache" for path, count in calls if count > 1]
        for names, part in self._model_parts():
            if names and self._on_any_rank(self._mixes_tokens(part)):
                yield f"in {' or '.join(names[:4])} a token depends on its row or on other tokens, which no cache holds"
        if "make_batch" in changed:
            yield f"{_label('', model)} overrides `make_batch`, which decoding does not call"
        if {"forward", "__call__"} & changed and self._on_any_rank(self._forward_changes_logits()):
            yield f"{_label('', model)} changes the output in its `forward`, which decoding does not call"

    def _model_parts(self) -> Iterator[tuple[list[str], _ModelPart]]:
        """Yields what decoding calls, smallest parts first, each with the labels of the user's modules in it."""
        model, block, gathered = self.model, self.model.decoder, self._gathered
        if model.pre_process:
            yield _custom_modules("embedding", model.embedding), gathered(lambda x: model.embedding(x.ids, x.batch))
        if isinstance(block, TransformerBlock):
            for number, layer in enumerate(block.layers, block.layers.first):
                part = partial(lambda layer, x: layer(x.hidden, x.batch), layer)
                yield _custom_modules(f"decoder.layers.{number}", layer), gathered(part)
            if (norm := block.final_layernorm) is not None:
                yield _custom_modules("decoder.final_layernorm", norm), gathered(lambda x: norm(x.hidden))
        model_itself = [_label("", model)] if {"hidden_states", "logits"} & overridden(model, LanguageModel) else []
        if model.post_process:
            names = _custom_modules("output_layer", model.output_layer) or model_itself
            yield names, lambda x: model.logits(x.hidden, x.batch.tokens)
        is_plain_block = isinstance(block, TransformerBlock) and is_built_in(block)
        names = model_itself if is_plain_block else [_label("decoder", block)]
        yield names, gathered(lambda x: model.hidden_states(x.ids, x.batch))

    def _mixes_tokens(self, part: _ModelPart) -> bool:
        """A token must get the same bits beside any other tokens, and alone the same values up to rounding."""
        tokens, others, many = map(self._random_tokens, (_FEW_TOKENS, _FEW_TOKENS, _MANY_TOKENS))
        shared = [_FEW_TOKENS // 2 - 1, _FEW_TOKENS - 1]
        others.positions[:] = np.roll(tokens.positions, 3, 0)
        for target, source in zip(others, tokens, strict=True):
            target[shared] = source[shared]
        first, second = self._run(part, tokens, True)[shared], self._run(part, others, False)[shared]
        last, alone = self._run(part, many, True)[-1], self._run(part, many.last(), False)[0]
        tolerance, finite = 1e-2 if self.config.params_dtype == float32 else 5e-2, np.isfinite(last)
        differs_alone = np.linalg.norm(last[finite] - alone[finite]) > tolerance * np.linalg.norm(last[finite])
        return bool(differs_alone) or not np.array_equal(first, second, equal_nan=True)

    def _forward_changes_logits(self) -> bool:
        """Compares the model's own `forward`, which decoding does not call, with the built-in one."""

        def logits(forward: Callable[..., Tensor]) -> NDArray[np.float32]:
            if self.config.position_axes == 2:
                return self._run(lambda x: forward(x.ids, x.batch.positions[None]), tokens, True)
            return self._run(lambda x: forward(x.ids), tokens, True)

        tokens = self._random_tokens(_FEW_TOKENS)
        expected = logits(partial(BUILT_IN[LanguageModel]["forward"], self.model))
        try:
            return not np.array_equal(logits(self.model), expected, equal_nan=True)
        except (TypeError, AttributeError):  # it takes or returns something else
            return True

    def _random_tokens(self, count: int) -> _Tokens:
        config = self.config
        positions = np.arange(count * config.position_axes).reshape(-1, count).T
        hidden = self.rng.normal(0, 0.02, (count, config.hidden_size))  # small, so that it hides no layer's branch
        ids = self.rng.integers(config.vocab_size, size=count)
        return _Tokens(ids, hidden, positions % (config.max_position_embeddings or _MANY_TOKENS))

    def _run(self, part: _ModelPart, tokens: _Tokens, as_sequence: bool) -> NDArray[np.float32]:
        self.cached_layer_calls.clear()
        with seeded(0):
            batch = tokens.batch(as_sequence)
            hidden = Tensor(tokens.hidden, self.config.params_dtype)
            if self.config.sequence_parallel:
                batch.split_for_sequence_parallel(self.tp)
                hidden = self.tp.apply_mapping(hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER)
            with _with_attributes(self.model, input_tensor=hidden):
                return part(_Inputs(Tensor(tokens.ids.reshape(batch.samples, -1)), hidden, batch)).float().numpy()

    def _gathered(self, part: _ModelPart) -> _ModelPart:
        """Wraps a part whose output is a shard of the tokens under sequence parallelism."""
        if not self.config.sequence_parallel:
            return part
        return lambda x: self.tp.apply_mapping(part(x), TensorMapping.ALL_GATHER, TensorMapping.SCATTER, x.batch.tokens)

    def _on_any_rank(self, found: bool) -> bool:
        return any(self.tp.all_gather_object(found))
