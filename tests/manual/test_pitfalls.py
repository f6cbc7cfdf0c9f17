import ast
import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_every_pitfall_has_a_test():
    listed = set(re.findall(r"^(\d+)\. ", (TESTS / "PITFALLS.md").read_text(), re.M))
    nodes = (node for path in TESTS.rglob("test_*.py") for node in ast.walk(ast.parse(path.read_text())))
    docstrings = (ast.get_docstring(node) or "" for node in nodes if isinstance(node, ast.FunctionDef | ast.Module))
    mentions = re.findall(r"Pitfalls? (\d+(?:(?:, | and )\d+)*)", "\n".join(docstrings))
    assert set(re.findall(r"\d+", " ".join(mentions))) == listed
