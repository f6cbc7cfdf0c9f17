"""What the type checks of JSON accept, and what their errors say."""

import json
import math

import pytest

from megac import InputError
from megac.core.typed_json import Count, convert, get_field


@pytest.mark.parametrize(
    "text, expected, value",
    [
        ("10000", float, 10000),
        (str(10**30), int, 10**30),
        ("[1, 2]", tuple[int, int], (1, 2)),
        ("[0.5, Infinity]", list[float], [0.5, math.inf]),
        ('{"loss": NaN}', dict, {"loss": math.nan}),
        (r'"\udcff"', str, "\udcff"),
        ("null", int | None, None),
    ],
)
def test_a_field_keeps_its_value(text, expected, value):
    assert repr(get_field({"key": json.loads(text)}, "key", expected, "file")) == repr(value)


@pytest.mark.parametrize(
    "value, expected, message",
    [
        (True, int, "True .*`int`"),
        (2.0, int, r"2\.0 .*`int`"),
        (None, str, "None .*`str`"),
        (-1, Count, "-1 .*>= 0"),
        (2**63, Count, "9223372036854775808 .*<="),
        (math.nan, float, "nan, expected a finite number"),
        (10**400, float, "10+, expected a finite number"),
        ([1, "2"], list[int], r".*`int`.*\[1\]"),
        ("\udcff", int, r"'\\udcff'"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_value(value, expected, message):
    with pytest.raises(InputError, match=f"^file: key is {message}"):
        get_field({"key": value}, "key", expected, "file")


def test_a_missing_or_null_field_needs_a_default():
    assert [get_field(record, "key", int, "file", 7) for record in ({}, {"key": None}, {"key": 0})] == [7, 7, 0]
    with pytest.raises(InputError, match=r"^file lacks key$"):
        get_field({}, "key", int, "file")


def test_an_error_in_a_nested_value_gives_its_path():
    with pytest.raises(InputError, match=r"^file: Expected `int`, got `str` - at `\$\[1\]\[0\]`"):
        convert([[1], ["2"]], list[list[int]], "file")
