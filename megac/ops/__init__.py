"""Everyday ops under PyTorch's names, composed of the core's. Importing this makes them methods of Tensor."""

from megac._C import Tensor
from megac.ops import arithmetic, dlpack, protocols, rearranging

for _module in (arithmetic, dlpack, protocols, rearranging):
    for _name, _method in _module.METHODS.items():
        setattr(Tensor, _name, _method)
