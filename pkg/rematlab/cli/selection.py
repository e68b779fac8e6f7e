"""`--where`: the cells for which a comparison of columns holds."""

import ast
import operator
import warnings

import pandas as pd

from rematlab.spec.errors import InputError, quote

_REMEDY = "Compare columns, as in \"model == 'vit_t' and devices > 1\""
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_LARGEST = 1e100


def _is_arithmetic(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC


def _number(node: ast.AST, summary: pd.DataFrame) -> float | None:
    """The value of arithmetic, or None if it depends on a column.

    This is in floats, which overflow at once where Python's integers would take all memory.
    """
    if isinstance(node, ast.Name) and pd.api.types.is_numeric_dtype(summary[node.id]):
        return None
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return float(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
        value = _number(node.operand, summary)
        return -value if value and isinstance(node.op, ast.USub) else value
    if not (isinstance(node, ast.BinOp) and _is_arithmetic(node)):
        raise TypeError(f"{ast.unparse(node)[:40]} is not a number")
    left, right = _number(node.left, summary), _number(node.right, summary)
    if right == 0 and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod):
        raise ZeroDivisionError("division by zero")
    if left is None or right is None:
        return None
    value = float(_ARITHMETIC[type(node.op)](left, right))
    if not abs(value) < _LARGEST:
        raise OverflowError
    return value


def _evaluate(summary: pd.DataFrame, where: str) -> pd.Series:
    nodes = list(ast.walk(ast.parse(where, mode="eval")))
    for node in nodes:
        if isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
            raise InputError(f"{quote(where)} is more than a comparison. {_REMEDY}")
        if isinstance(node, ast.Name) and node.id not in summary:
            raise InputError(f"{quote(node.id)} is not a column; text needs quotes. {_REMEDY}")
    arithmetic = list(filter(_is_arithmetic, nodes))
    for node in arithmetic:
        _number(node, summary)
    # Columns of integers would wrap around in silence.
    names = {one.id for node in arithmetic for one in ast.walk(node) if isinstance(one, ast.Name)}
    with warnings.catch_warnings(action="ignore"):
        return summary.astype(dict.fromkeys(names, "float64")).eval(where, engine="python")


def select(summary: pd.DataFrame, where: str) -> pd.DataFrame:
    """The rows for which a comparison of columns holds. Calls and attributes are refused."""
    try:
        chosen = _evaluate(summary, where.strip())
    except InputError:
        raise
    except OverflowError:
        raise InputError(f"{quote(where)} has a number that is too large. {_REMEDY}") from None
    except Exception as error:  # Those of the parser and of pandas have no common class.
        raise InputError(f"{quote(where)}: {error}. {_REMEDY}") from None
    if not (isinstance(chosen, pd.Series) and pd.api.types.is_bool_dtype(chosen)):
        raise InputError(f"{quote(where)} is not true or false for each cell. {_REMEDY}")
    if not chosen.any():
        raise InputError(f"{quote(where)} matches none of the {len(summary)} cells. Loosen it")
    return summary[chosen]
