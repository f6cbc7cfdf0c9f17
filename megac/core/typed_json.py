"""Checks the types of parsed JSON with msgspec, and reports a mismatch as an InputError that names the file and key.

The text itself is parsed by Python's json (see textfiles.py), because msgspec's parser refuses NaN and Infinity.
"""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from megac.errors import InputError

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


def convert(value: object, expected: Any, where: object) -> Any:
    """Returns `value` as the type `expected`, such as `list[int]`, a dataclass or a `msgspec.Struct`."""
    try:
        return msgspec.convert(value, expected)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:  # JSON can spell a lone surrogate
        raise InputError(f"{where}: {error}") from None


def get_field(record: Mapping[str, Any], key: str, expected: Any, where: object, default: Any = ...) -> Any:
    """Returns `record[key]` as the type `expected`. A missing key counts as null, and null gives `default`, if any.

    A number must be finite. An integer is accepted for a float and stays an integer, so it is written back unchanged.
    """
    value = record.get(key)
    if value is None and default is not ...:
        return default
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise InputError(f"{where}: {key} is {value!s:.40}, expected a finite number")
    try:
        converted = msgspec.convert(value, expected)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        message = f"{where}: {key} is {value!r:.80} ({error})" if key in record else f"{where} lacks {key}"
        raise InputError(message) from None
    return value if type(converted) is float else converted
