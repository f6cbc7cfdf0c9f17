"""PREFIX.origin, a small JSON file that says how a pair of token files was made. Megatron's format has no room for it.

It holds a checksum of PREFIX.bin, so it is never believed of other tokens that have taken that name.
"""

import json
import os
import sys
from dataclasses import asdict, dataclass, field

import numpy as np
from numpy.typing import NDArray

from megac.core.textfiles import read_json_object
from megac.data.index_cache import digest
from megac.errors import InputError

SUFFIX = ".origin"
_BLOCKS, _BLOCK_BYTES = 4, 4096


@dataclass(frozen=True)
class Origin:
    tokenizer: str | None = None  # its fingerprint; None if the input was ids already
    tokenizer_name: str = ""
    eod: int | None = None  # if it was appended
    merged_from: list[str] = field(default_factory=list)  # prefixes, relative to this file's folder

    def to_bytes(self, content: NDArray[np.uint8]) -> bytes:
        """`content` is that of the .bin."""
        return json.dumps({"checksum": _checksum(content), **asdict(self)}, indent=1).encode() + b"\n"


def _checksum(content: NDArray[np.uint8]) -> str:
    """Of the size and a few blocks, since opening must not read terabytes. Another tokenizer changes them all."""
    last = max(len(content) - _BLOCK_BYTES, 0)
    return digest(len(content), *(content[last * k // (_BLOCKS - 1) :][:_BLOCK_BYTES] for k in range(_BLOCKS)))


def read_origin(prefix: str, content: NDArray[np.uint8]) -> Origin:
    """An empty one if the file is missing, or was written for other tokens."""
    if not os.path.exists(path := prefix + SUFFIX):
        return Origin()
    fields = read_json_object(path)
    if fields.get("checksum") != _checksum(content):
        print(f"megac: ignoring {path}, since {prefix}.bin has been replaced by another program", file=sys.stderr)
        return Origin()
    kinds = {"tokenizer": str | None, "tokenizer_name": str, "eod": int | None, "merged_from": list}
    if not all(isinstance(fields.get(name), kind) for name, kind in kinds.items()):
        raise InputError(f"{path} is damaged; the token files open without it")
    return Origin(**{name: fields[name] for name in kinds})
