"""Evaluates a bound formula on NumPy arrays, or on torch tensors with their gradients."""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from rrl.task.formulas.bind import Read
from rrl.task.formulas.syntax import Call

COMPARE = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow}


def evaluate(root: Any, read: Callable[[Read], Any], like: Any, library: ModuleType = np) -> Any:
    """The value of a bound formula's `root`, with the shape and type of `like`. A condition is 1 or 0.

    `read` gives the values of each entry, in that shape. `library` is `numpy` or `torch`.
    """
    with np.errstate(all="ignore"):  # the caller names the rows that are not finite
        return _Evaluation(read, like, library).array(root)


class _Evaluation:
    def __init__(self, read: Callable[[Read], Any], like: Any, library: ModuleType) -> None:
        self.read, self.like, self.xp = read, like, library

    def array(self, node: Any) -> Any:
        return self.filled(self.value(node))

    def filled(self, value: Any) -> Any:
        return self.xp.full_like(self.like, value) if type(value) is float else value

    def as_number(self, condition: Any) -> Any:
        return condition * self.xp.ones_like(self.like)

    def value(self, node: Any) -> Any:
        """An array, or a float for a plain number."""
        if isinstance(node, float):
            return node
        if isinstance(node, Read):
            return self.read(node)
        if isinstance(node, Call):
            return self.call(node.function, [self.array(argument) for argument in node.arguments])
        if node.operators[0] in COMPARE:
            pairs = zip(node.operators, pairwise(map(self.array, node.operands)), strict=True)
            return self.as_number(reduce(operator.and_, (COMPARE[symbol](*pair) for symbol, pair in pairs)))
        result = self.value(node.operands[0])
        for symbol, operand in zip(node.operators, node.operands[1:], strict=True):
            result = self.combine(symbol, result, self.value(operand))
        return result

    def combine(self, symbol: str, left: Any, right: Any) -> Any:
        if symbol in ("and", "or"):
            left, right = self.filled(left) != 0, self.filled(right) != 0
            return self.as_number(left & right if symbol == "and" else left | right)
        if symbol in "+-*":
            return ARITHMETIC[symbol](self.filled(left) if type(right) is float else left, right)
        if type(right) is float and right.is_integer() and right >= 1:
            return ARITHMETIC[symbol](self.filled(left), right)
        return self.partial(ARITHMETIC[symbol], self.filled(left), self.filled(right), steep_at_zero=symbol == "**")

    def call(self, function: str, arguments: list[Any]) -> Any:
        first, xp = arguments[0], self.xp
        if function in ("min", "max"):
            return reduce(xp.minimum if function == "min" else xp.maximum, arguments)
        if function in ("sqrt", "log", "exp"):
            return self.partial(getattr(xp, function), first, steep_at_zero=function == "sqrt")
        if function == "where":
            return xp.where(first != 0, *arguments[1:])
        return self.as_number(first == 0) if function == "not" else abs(first) if function == "abs" else -first

    def partial(self, function: Callable[..., Any], *arguments: Any, steep_at_zero: bool) -> Any:
        """For a function that is not finite everywhere. Its gradient is zero where it would not be finite.

        Otherwise the unused branch of `where(x > 0, log(x), 0)` would turn the whole gradient into NaN.
        """
        if not any(getattr(argument, "requires_grad", False) for argument in arguments):
            return function(*arguments)
        plain = function(*(argument.detach() for argument in arguments))
        smooth = plain.isfinite() & (arguments[0] != 0) if steep_at_zero else plain.isfinite()
        return function(*(argument.where(smooth, 1.0) for argument in arguments)).where(smooth, plain)
