"""The value of a flag that picks layers, such as --moe-layer-freq: a number, or a list in Python's notation."""

import ast
from argparse import ArgumentTypeError

from megac.model.layer_spec import MAX_LAYERS


def _evaluate(node: ast.expr) -> int | list[int]:
    """Evaluates sums and repetitions of lists of 0 and 1. Raises ValueError for anything else, or too long a list."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.List):
        entries = [_evaluate(entry) for entry in node.elts]
        if all(entry in (0, 1) for entry in entries):
            return [int(entry == 1) for entry in entries]
    if isinstance(node, ast.BinOp):
        match _evaluate(node.left), node.op, _evaluate(node.right):
            case list(left), ast.Add(), list(right) if len(left) + len(right) <= MAX_LAYERS:
                return left + right
            case (list(part), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(part)):
                if max(len(part), 1) * times <= MAX_LAYERS:
                    return part * times
    raise ValueError


def layer_freq(text: str) -> int | tuple[int, ...]:
    try:
        if value := _evaluate(ast.parse(text.strip(), mode="eval").body):
            return value if isinstance(value, int) else tuple(value)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        pass
    raise ArgumentTypeError(
        f"got {text!r:.80}, expected a number above 0, or a 0 or 1 for each layer, as in ([0]*3+[1]*58)"
    )
