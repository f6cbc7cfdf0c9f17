"""Megatron-style pretraining in C and CUDA, without PyTorch."""

import importlib as _importlib
import typing as _typing

from megac import autograd, checkpoint, linalg, model, mpu, nn, optim, padding, tensor_parallel, zero
from megac._C import (
    DeviceError,
    Tensor,
    describe_device,
    empty_cache,
    get_device,
    is_grad_enabled,
    memory_stats,
    reset_peak_memory,
    set_memory_limit,
    synchronize,
    where,
)
from megac.autograd import enable_grad, no_grad
from megac.checkpoint import load
from megac.core import devices
from megac.core.devices import set_device
from megac.core.dtypes import bfloat16, float16, float32, int32, int64
from megac.core.dtypes import bool_ as bool
from megac.core.dtypes import float16 as half
from megac.core.dtypes import float32 as float
from megac.core.dtypes import int32 as int
from megac.core.dtypes import int64 as long
from megac.core.einsum import einsum
from megac.core.functional import (
    abs,
    all,
    allclose,
    amax,
    amin,
    any,
    arange,
    argmax,
    as_tensor,
    cat,
    clamp,
    cos,
    equal,
    erf,
    exp,
    flatten,
    from_numpy,
    full,
    full_like,
    is_tensor,
    log,
    matmul,
    maximum,
    mean,
    minimum,
    numel,
    ones,
    ones_like,
    permute,
    pow,
    rand,
    randn,
    reshape,
    sigmoid,
    sin,
    sqrt,
    squeeze,
    stack,
    sum,
    tanh,
    tensor,
    transpose,
    unsqueeze,
    zeros,
    zeros_like,
)
from megac.core.index_ops import (
    argsort,
    bincount,
    index_add,
    index_select,
    multinomial,
    nonzero,
    randint,
    repeat_interleave,
    roll,
    scatter,
    scatter_add,
    sort,
    topk,
)
from megac.core.masks import AttentionMask
from megac.core.math_ops import add, addcdiv, addcmul, cumsum, div, eye, lerp, mul, norm, sign, std, sub
from megac.core.random import initial_seed, manual_seed
from megac.core.tensor_ops import (
    chunk,
    from_dlpack,
    gather,
    isfinite,
    isinf,
    isnan,
    log_softmax,
    logsumexp,
    max,
    min,
    relu,
    rsqrt,
    softmax,
    split,
    square,
    tril,
    triu,
    var,
)
from megac.errors import InputError
from megac.generation import generate
from megac.global_vars import (
    get_args,
    get_tensorboard_writer,
    get_timers,
    get_tokenizer,
    get_wandb_writer,
    print_rank_0,
    print_rank_last,
)
from megac.nn.batch import Batch, collect_aux_losses

__version__ = "0.1.0"

if not _typing.TYPE_CHECKING:  # or a type checker would take any name for one of ours

    def __getattr__(name: str) -> object:
        """The larger parts are imported on first use."""
        if name not in ("data", "examples", "glm", "testing", "training", "utils"):
            raise AttributeError(f"module 'megac' has no attribute {name!r}")
        return _importlib.import_module(f"megac.{name}")
