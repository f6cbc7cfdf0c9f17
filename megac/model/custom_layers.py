"""Where a model differs from the one that its config builds. A checkpoint records that, since it holds no code.

Whether decoding with a KV cache gives what full passes would.

Only built-in attention and the Mamba mixer keep anything of earlier tokens. So with their mixing of tokens taken out,
a token's output must not depend on the other tokens, nor on its row. A user's layers are tried on a few tokens.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megac import _C, mpu
from megac._C import Batch, Tensor, cat
from megac.autograd import no_grad
from megac.core.dtypes import float32
from megac.core.random import seeded
from megac.distributed.comm import TensorMapping
from megac.errors import InputError
from megac.model.block import TransformerBlock
from megac.model.language_model import LanguageModel
from megac.model.mamba import CausalConv, MambaMixer
from megac.model.models import GPTModel, MambaModel
from megac.model.transformer import SelfAttention
from megac.nn import Module, ModuleList, Parameter
from megac.nn.module import BUILT_IN, is_built_in, overridden, uses_forward_of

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


_FEW = _C.SKINNY_GEMM_ROWS  # up to here, a row of a GEMM does not depend on the others by a bit
_MANY = 128


class _Tokens(NamedTuple):
    ids: NDArray[Any]
    hidden: NDArray[Any]
    positions: NDArray[Any]  # [tokens, axes]

    def last(self) -> "_Tokens":
        return _Tokens(self.ids[-1:], self.hidden[-1:], self.positions[-1:])

    def batch(self, as_sequence: bool) -> Batch:
        """One sequence, or each token as a sequence of its own, as in a step of decoding."""
        positions = self.positions.T[None] if as_sequence else self.positions[..., None]
        return Batch(len(positions), positions.shape[-1], positions if positions.shape[1] == 2 else positions[:, 0])


class _Input(NamedTuple):
    ids: Tensor
    hidden: Tensor
    batch: Batch


_Part = Callable[[_Input], Tensor]


@contextmanager
def _with_attributes(module: Module, **attributes: Any) -> Iterator[None]:
    before = vars(module)
    module.__dict__ = before | attributes
    try:
        yield
    finally:
        module.__dict__ = before


def _users_parts(path: str, module: Any) -> list[str]:
    """The modules here or below that hold code of the user's."""
    if not isinstance(module, Module):
        return [label(path, module)]
    return [label(name, each) for name, each in module.named_modules(path) if not is_built_in(each)]


class _Trial:
    def __init__(self, model: LanguageModel) -> None:
        self.model, self.config, self.ranks = model, model.config, mpu.get_tensor_model_parallel_group()
        self.rng, self.calls = np.random.default_rng(0), Counter[str]()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(no_grad())
            for path, module in self.model.named_modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if path.startswith("decoder.") and isinstance(module, SelfAttention | MambaMixer):
                    heads = module.heads if isinstance(module, MambaMixer) else module.groups * module.heads_per_group
                    core = partial(self._mix_nothing, path, heads * module.head_size)
                    stack.enter_context(_with_attributes(module, _can_fuse=lambda: False, _attend=core, _scan=core))
            yield

    def _mix_nothing(self, path: str, width: int, x: Tensor, batch: Batch) -> Tensor:
        """Stands in for attention or the scan. A row of the result depends on all of that row of x."""
        self.calls[path] += 1
        padded = cat([x, x[:, : -x.size(1) % width]], 1)
        return padded.view(len(x), -1, width).mean(1).to(x.dtype)

    def draw(self, count: int) -> _Tokens:
        config = self.config
        positions = np.arange(count * config.position_axes).reshape(-1, count).T
        hidden = self.rng.normal(0, 0.02, (count, config.hidden_size))  # small, so that it hides no layer's branch
        ids = self.rng.integers(config.vocab_size, size=count)
        return _Tokens(ids, hidden, positions % (config.max_position_embeddings or _MANY))

    def run(self, part: _Part, tokens: _Tokens, as_sequence: bool) -> NDArray[np.float32]:
        self.calls.clear()
        with seeded(0):
            batch = tokens.batch(as_sequence)
            hidden = Tensor(tokens.hidden, self.config.params_dtype)
            if self.config.sequence_parallel:
                batch.split_for_sequence_parallel(self.ranks)
                hidden = self.ranks.apply_mapping(hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER)
            with _with_attributes(self.model, input_tensor=hidden, inlet=None):
                return part(_Input(Tensor(tokens.ids.reshape(batch.samples, -1)), hidden, batch)).float().numpy()

    def joined(self, part: _Part) -> _Part:
        """For a part whose output is a slice of the tokens under sequence parallelism."""
        if not self.config.sequence_parallel:
            return part
        return lambda given: self.ranks.apply_mapping(
            part(given), TensorMapping.ALL_GATHER, TensorMapping.SCATTER, given.batch.tokens
        )

    def mixes_tokens(self, part: _Part) -> bool:
        """Among other tokens a token must get the same bits, and alone the same values but for rounding."""
        tokens, others, many = self.draw(_FEW), self.draw(_FEW), self.draw(_MANY)
        kept = [_FEW // 2 - 1, _FEW - 1]
        others.positions[:] = np.roll(tokens.positions, 3, 0)
        for theirs, own in zip(others, tokens, strict=True):
            theirs[kept] = own[kept]
        first, second = self.run(part, tokens, True)[kept], self.run(part, others, False)[kept]
        last, alone = self.run(part, many, True)[-1], self.run(part, many.last(), False)[0]
        tolerance, finite = 1e-2 if self.config.params_dtype == float32 else 5e-2, np.isfinite(last)
        is_off = np.linalg.norm(last[finite] - alone[finite]) > tolerance * np.linalg.norm(last[finite])
        return bool(is_off) or not np.array_equal(first, second, equal_nan=True)

    def parts(self) -> Iterator[tuple[list[str], _Part]]:
        """What decoding calls, from the smallest on, with the user's modules in each."""
        model, stack = self.model, self.model.decoder
        if model.pre_process:
            yield _users_parts("embedding", model.embedding), self.joined(lambda x: model.embedding(x.ids, x.batch))
        if isinstance(stack, TransformerBlock):
            for number, layer in enumerate(stack.layers, stack.layers.first):
                part = partial(lambda layer, x: layer(x.hidden, x.batch), layer)
                yield _users_parts(f"decoder.layers.{number}", layer), self.joined(part)
            if (norm := stack.final_layernorm) is not None:
                yield _users_parts("decoder.final_layernorm", norm), self.joined(lambda x: norm(x.hidden))
        around = [label("", model)] if {"hidden_states", "logits"} & overridden(model, LanguageModel) else []
        if model.post_process:
            head = _users_parts("output_layer", model.output_layer) or around
            yield head, lambda x: model.logits(x.hidden, x.batch.tokens)
        whole = around if isinstance(stack, TransformerBlock) and is_built_in(stack) else [label("decoder", stack)]
        yield whole, self.joined(lambda x: model.hidden_states(x.ids, x.batch))

    def _call(self, function: Callable[..., Tensor], given: _Input) -> Tensor:
        axes = self.config.position_axes
        return function(given.ids, *([given.batch.positions[None]] if axes == 2 else []))

    def changes_logits(self) -> bool:
        """Whether the model's own `forward`, which decoding does not call, gives anything else than megac's."""
        tokens, built_in = self.draw(_FEW), partial(BUILT_IN[LanguageModel]["forward"], self.model)
        expected = self.run(partial(self._call, built_in), tokens, True)
        try:
            return not np.array_equal(self.run(partial(self._call, self.model), tokens, True), expected, equal_nan=True)
        except (TypeError, AttributeError):  # it takes or returns something else
            return True

    def on_any_rank(self, found: bool) -> bool:
        return any(self.ranks.all_gather_object(found))

    def faults(self) -> Iterator[str]:
        model, changed = self.model, overridden(self.model, LanguageModel)
        for path, module in model.named_modules():
            if isinstance(module, MambaMixer) and not uses_forward_of(module.conv1d, CausalConv):
                yield f"{label(f'{path}.conv1d', module.conv1d)} has no cache of earlier tokens"
        self.run(lambda x: model.hidden_states(x.ids, x.batch), self.draw(2), True)
        yield from [
            f"{path} runs {count} times in a pass, but has one cache" for path, count in self.calls.items() if count > 1
        ]
        for names, part in self.parts():
            if names and self.on_any_rank(self.mixes_tokens(part)):
                yield f"in {' or '.join(names[:4])} a token depends on its row or on other tokens, which no cache holds"
        if "make_batch" in changed:
            yield f"{label('', model)} overrides `make_batch`, which decoding does not call"
        if {"forward", "__call__"} & changed and self.on_any_rank(self.changes_logits()):
            yield f"{label('', model)} changes the output in its `forward`, which decoding does not call"


def _is_plain(model: LanguageModel) -> bool:
    """Built-in layers only, each in one place."""
    modules = list(model.modules())
    return all(map(is_built_in, modules)) and sum(len(list(each.children())) for each in modules) == len(modules) - 1


def check_decodable(model: LanguageModel) -> None:
    """Raises InputError, naming the layer, unless decoding can reproduce the model. All its ranks must call."""
    fault = None
    if not isinstance(model, LanguageModel):
        fault = f"{label('', model)} is neither a GPTModel nor a MambaModel"
    elif not _is_plain(model):
        with (trial := _Trial(model)).evaluating():
            fault = next(trial.faults(), None)
    if fault := next(filter(None, mpu.get_model_parallel_group().all_gather_object(fault)), None):
        raise InputError(
            f"generation cannot reproduce this model: {fault}. Generate by calling the model on the whole sequence"
        )
