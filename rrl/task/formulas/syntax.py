"""Parses a formula into a tree. Nothing in it is ever run as Python."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from rrl.core import UserError, require, suggest

MAX_LENGTH, MAX_DEPTH = 4_000, 30  # characters; and brackets, calls, signs or powers inside one another
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
# The fewest and the most arguments of each function.
FUNCTIONS = dict.fromkeys(("abs", "sqrt", "exp", "log", "next", "previous"), (1, 1))
FUNCTIONS |= {"where": (3, 3), "min": (2, MAX_LENGTH), "max": (2, MAX_LENGTH)}
TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<word>[^\W\d]\w*)|(?P<column>`[^`]+`)"""
    r"""|(?P<text>'[^']*'|"[^"]*")|(?P<symbol>\*\*|[<>=!]=|[-+*/<>(),\[\]])|(?P<other>\S)"""
)
BACKTICKS = "Put a column's name in backticks unless it is a plain word."
HINTS = {"^": "A power is written **.", "=": "Write == to compare.", "&": "Write and.", "|": "Write or."}
HINTS |= dict.fromkeys("~!", "Write not.") | dict.fromkeys("`'\"", "It is not closed, or holds nothing.")
AROUND = 40  # characters that an error shows on each side of its place


@dataclass(frozen=True)
class Text:
    value: str
    at: int


@dataclass(frozen=True)
class Name:
    name: str
    index: int | None
    shift: int  # steps later: 1 inside `next`, and -1 inside `previous`
    at: int


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Chain:
    """Operators of one precedence, applied from left to right. Being flat, a long sum is not a deep tree."""

    operators: tuple[str, ...]
    operands: tuple[Any, ...]


def children(node: Any) -> tuple[Any, ...]:
    return node.arguments if isinstance(node, Call) else node.operands if isinstance(node, Chain) else ()


def leaves(node: Any) -> Iterator[Any]:
    if not children(node):
        yield node
    for child in children(node):
        yield from leaves(child)


@dataclass(frozen=True)
class Formula:
    key: str  # the setting that holds it
    text: str
    root: Any = None  # a float, `Text`, `Name`, `Call` or `Chain`

    @property
    def names(self) -> list[Name]:
        return [leaf for leaf in leaves(self.root) if isinstance(leaf, Name)]

    @property
    def terms(self) -> list[str]:
        """If it is a sum, the text of each term with its sign, and otherwise the whole text."""
        starts, depth, after_value = [0], 0, False
        for token in (
            TOKEN.finditer(self.text) if isinstance(self.root, Chain) and self.root.operators[0] in "+-" else ()
        ):
            starts += [token.start()] * (token[0] in ("+", "-", "\u2212") and after_value and not depth)
            depth += (token[0] == "(") - (token[0] == ")")
            after_value = token.lastgroup in ("number", "word", "column", "text") or token[0] in ")]"
        return [
            " ".join(self.text[start:stop].split()) for start, stop in zip(starts, [*starts[1:], None], strict=True)
        ]

    def refuse(self, problem: str, at: int) -> NoReturn:
        """Raises an error that points at the character `at`."""
        start = max(0, at - AROUND)
        shown = "".join(letter if letter.isprintable() else " " for letter in self.text[start : at + AROUND])
        raise UserError(f"{self.key}, at character {at + 1}: {problem}\n  {shown}\n  {' ' * (at - start)}^")


def parse_formula(key: str, text: str) -> Formula:
    require(len(text) <= MAX_LENGTH, f"{key} has {len(text):,} characters, and a formula's limit is {MAX_LENGTH:,}.")
    return Formula(key, text, _Parser(Formula(key, text)).whole())


def parse_comparison(key: str, text: str) -> Formula:
    formula = parse_formula(key, text)
    if not (isinstance(formula.root, Chain) and formula.root.operators in ((">=",), ("<=",))):
        raise UserError(f"{key} must be one comparison with >= or <=, such as next(level) <= 80.")
    return formula


class _Token(NamedTuple):
    kind: str
    text: str
    at: int


class _Parser:
    """Recursive descent, with Python's precedences. Each method reads one level of them."""

    def __init__(self, formula: Formula) -> None:
        text = formula.text
        self.tokens = [_Token(str(it.lastgroup), it[0], it.start()) for it in TOKEN.finditer(text)]
        self.tokens = [it._replace(text="-") if it.text == "\u2212" else it for it in self.tokens]
        self.tokens.append(_Token("end", "", len(text.rstrip())))
        self.formula, self.position, self.depth, self.shift = formula, 0, 0, 0

    @property
    def token(self) -> _Token:
        return self.tokens[self.position]

    def take(self, *wanted: str) -> str | None:
        if (text := self.token.text.lower()) not in wanted:
            return None
        self.position += 1
        return text

    def expected(self, what: str) -> NoReturn:
        kind, text, at = self.token
        found = "the formula ends" if kind == "end" else f"there is {text[:AROUND]!r}"
        hint = HINTS.get(text, BACKTICKS if kind in ("word", "number", "other") else "")
        self.formula.refuse(f"{what} is needed, but {found}. {hint}".strip(), at)

    def nested(self, read: Callable[[], Any]) -> Any:
        if self.depth == MAX_DEPTH:
            self.formula.refuse(f"it is nested deeper than the limit of {MAX_DEPTH}.", self.token.at)
        self.depth += 1
        node = read()
        self.depth -= 1
        return node

    def chain(self, read: Callable[[], Any], *wanted: str) -> Any:
        operators, operands = [], [read()]
        while operator := self.take(*wanted):
            operators.append(operator)
            operands.append(read())
        return Chain(tuple(operators), tuple(operands)) if operators else operands[0]

    def whole(self) -> Any:
        node = self.either()
        if self.token.kind != "end":
            self.expected("an operator")
        return node

    def either(self) -> Any:
        return self.chain(lambda: self.chain(self.negation, "and"), "or")

    def negation(self) -> Any:
        return Call("not", (self.nested(self.negation),)) if self.take("not") else self.chain(self.sum, *COMPARISONS)

    def sum(self) -> Any:
        return self.chain(lambda: self.chain(self.signed, "*", "/"), "+", "-")

    def signed(self) -> Any:
        if sign := self.take("+", "-"):
            operand = self.nested(self.signed)
            return operand if sign == "+" else -operand if isinstance(operand, float) else Call("-", (operand,))
        base = self.value()
        return Chain(("**",), (base, self.nested(self.signed))) if self.take("**") else base

    def value(self) -> Any:
        kind, text, at = self.token
        if self.take("("):
            node = self.nested(self.either)
            return node if self.take(")") else self.expected("a closing bracket")
        if kind not in ("number", "text", "word", "column") or text.lower() in ("and", "or", "not"):
            self.expected("a number, a column or a bracket")
        self.position += 1
        if kind == "number":
            return float(text)
        if kind == "text":
            return Text(text[1:-1], at)
        if kind == "word" and text.lower() in ("true", "false"):
            return float(text.lower() == "true")
        if kind == "word" and self.take("("):
            return self.call(text.lower(), at)
        return Name(text.strip("`"), self.index() if self.take("[") else None, self.shift, at)

    def index(self) -> int:
        if not re.fullmatch("[0-9]{1,9}", text := self.token.text):
            self.expected("an index, counted from 0,")
        self.position += 1
        return int(text) if self.take("]") else self.expected("a closing ]")

    def call(self, function: str, at: int) -> Any:
        if function not in FUNCTIONS:
            self.formula.refuse(f"there is no function {function[:AROUND]}. {suggest(function, FUNCTIONS)}", at)
        shift = {"next": 1, "previous": -1}.get(function, 0)
        self.shift += shift
        arguments = [self.nested(self.either)]
        while self.take(","):
            arguments.append(self.nested(self.either))
        self.shift -= shift
        if not self.take(")"):
            self.expected("a comma or a closing bracket")
        fewest, most = FUNCTIONS[function]
        if not fewest <= len(arguments) <= most:
            count = f"{fewest} or more arguments" if most > fewest else f"{most} argument{'s' * (most > 1)}"
            self.formula.refuse(f"{function} takes {count}, and has {len(arguments)}.", at)
        return arguments[0] if shift else Call(function, tuple(arguments))
