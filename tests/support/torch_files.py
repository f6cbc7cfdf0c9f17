"""Writes `torch.save`'s format, and pickles of PyTorch's classes, without PyTorch."""

import io
import pickle
import sys
import zipfile
from collections import defaultdict
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

_MODULES = defaultdict(SimpleNamespace)
_STORAGES = {
    "float32": "FloatStorage",
    "bfloat16": "BFloat16Storage",
    "float16": "HalfStorage",
    "int16": "ShortStorage",
}


@cache
def named(path):
    """Returns a class that is pickled under this name."""
    module, _, name = path.rpartition(".")
    setattr(_MODULES[module], name, kind := type(name, (), {"__module__": module}))
    return kind


class Call:
    """Is pickled as a call of the named function or class, which is then given `state`, if any."""

    def __init__(self, path, *args, state=None):
        self.function, self.args, self.state = named(path), args, state

    def __reduce__(self):
        return self.function, self.args, self.state


_REBUILD, _STORAGE_CLASSES = (
    named("torch._utils._rebuild_tensor_v2"),
    {k: named(f"torch.{v}") for k, v in _STORAGES.items()},
)


def dumps(content, protocol=4, arrays=None):
    """Appends each array to `arrays`, and pickles it as a tensor with that storage."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", value.kind, str(value.key), "cpu", 0) if isinstance(value, SimpleNamespace) else None

        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            arrays.append(array := np.array(value, order="K"))
            storage = SimpleNamespace(key=len(arrays) - 1, kind=_STORAGE_CLASSES[array.dtype.name])
            return _REBUILD, (storage, 0, array.shape, tuple(stride // array.itemsize for stride in array.strides))

    with patch.dict(sys.modules, _MODULES):  # pickle checks that the names which it writes can be imported
        Pickler(data := io.BytesIO(), protocol).dump(content)
    return data.getvalue()


def saved(content):
    """Returns what `torch.save` would write."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", dumps(content, 2, arrays := []))
        for key, array in enumerate(arrays):
            archive.writestr(f"archive/data/{key}", array.tobytes("A"))
    return data.getvalue()
