"""The table of pitfalls fits the code and the tests, and its planted mistakes make those tests fail."""

import ast
import signal
from functools import cache

import check_pitfalls
import pytest
from check_pitfalls import ROOT, cause_of_failure, read_mistakes


@cache
def decorators_by_test(file):
    """Each test's decorators as text. The module's `pytestmark` counts as one."""
    body = ast.parse((ROOT / file).read_text()).body
    marks = [node.value for node in body if isinstance(node, ast.Assign) and ast.unparse(node.targets) == "pytestmark"]
    marks = [mark for value in marks for mark in getattr(value, "elts", [value])]
    functions = (node for node in body if isinstance(node, ast.FunctionDef))
    return {node.name: [*map(ast.unparse, marks + node.decorator_list)] for node in functions}


@pytest.mark.parametrize("mistake", read_mistakes(), ids=lambda mistake: mistake.pitfall)
def test_a_mistake_can_be_planted_and_its_tests_exist(mistake):
    source = mistake.planted_source(ROOT)
    if mistake.file.endswith(".py"):
        compile(source, mistake.file, "exec")
    assert mistake.tests and mistake.code != mistake.replacement
    for file, name in (test.split("::") for test in mistake.tests):
        assert name in decorators_by_test(file)
        assert ("pytest.mark.long" in decorators_by_test(file)[name]) == mistake.is_long


@pytest.mark.parametrize(
    "status, output, cause",
    [
        (1, "E   assert 1 == 2\nFAILED a.py::test_a[cpu]", "assert 1 == 2"),
        (-signal.SIGSEGV, "collected 1 item\na.py::test_a[cpu] ", "segmentation fault"),
        (0, "1 passed", None),
        (1, "E   assert 1 == 2\nERROR a.py::test_a", None),
        (2, "E   ValueError\nERROR a.py", None),
        (1, "E   AssertionError: rank 1 failed\nE     NameError: name 'x'\nFAILED a.py::test_a", None),
        (-signal.SIGSEGV, "collecting ... ", None),
    ],
    ids=["failure", "crash", "pass", "fixture", "collection", "broken replacement", "crash on import"],
)
def test_only_a_failure_of_the_test_itself_catches_a_mistake(status, output, cause):
    assert cause_of_failure("a.py::test_a", status, output) == cause


@pytest.mark.long
def test_every_planted_mistake_makes_its_tests_fail():
    assert check_pitfalls.main() is None
