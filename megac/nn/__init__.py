"""Modules and parameters, for layers of the user's own."""

from megac.nn import functional, init
from megac.nn.layers import GELU, Dropout, Embedding, Identity, LayerNorm, Linear, ReLU, RMSNorm, SiLU
from megac.nn.module import Module, ModuleList, Sequential
from megac.nn.module_dict import ModuleDict
from megac.nn.parameter import Parameter
from megac.nn.split import Split

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "Identity",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Split",
    "functional",
    "init",
]
