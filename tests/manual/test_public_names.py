"""What has been public stays so. `python tools/public_names.py` adds new names to the list."""

import runpy
from pathlib import Path

import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "public_names.py"))


def test_every_listed_name_argument_flag_and_command_still_works():
    listed = TOOL["listed"]()
    assert {"megac.training.pretrain", "megac.Tensor.numpy", "pretrain:--lr", "serve:--port"} <= listed.keys()
    assert TOOL["broken"](listed, TOOL["offered"]()) == []


@pytest.mark.parametrize(
    "new, is_kept",
    [
        ("a b=1 c=2 * k=0 j=1", True),
        ("a=None b=1 k=0", True),
        ("a b=2 * k=0", False),
        ("a b * k=0", False),
        ("a c=2 b=1 * k=0", False),
        ("a * b=1 k=0", False),
        ("a b=1 * k=0 j", False),
        ("x b=1 * k=0", False),
        ("a b=1", False),
    ],
)
def test_a_change_passes_only_if_old_calls_mean_the_same(new, is_kept):
    assert (TOOL["broken"]({"f": ["a", "b=1", "*", "k=0"]}, {"f": new.split()}) == []) == is_kept


def test_a_lost_name_choice_or_default_is_noticed():
    old = {"f": [], "run:--x": ["choice='a'", "default=1"], "run:--y": ["choice='a'"], "run:--z": ["choice='a'"]}
    new = {"run:--x": ["choice='a'", "default=2"], "run:--y": ["choice='b'"], "run:--z": ["choice='b'", "choice='a'"]}
    assert [line.split()[0] for line in TOOL["broken"](old, new)] == ["f", "run:--x", "run:--y"]
