"""Formulas against Python's own evaluation of the same text, on plain floats."""

import math
import random
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from rrl.core import UserError, collect_warnings
from rrl.task.formulas import Entry, bind, evaluate, parse_comparison, parse_formula
from rrl.task.formulas.syntax import MAX_DEPTH, MAX_LENGTH

COLUMNS = {"x": [Entry("x", 0)], "TT-1.PV": [Entry("y", 0)], "obs": [Entry("x", 0), Entry("y", 0)]}
COLUMNS["mode"] = [Entry("mode", 0, ("AUTO", "MAN"))]
ROWS = 12


def value_of(text, data, library=np):
    """At rows 3 to ROWS - 4, so that every shift stays inside the data."""
    root = bind(parse_formula("env.reward", text), COLUMNS).root
    like = library.zeros(ROWS - 6, dtype=library.float64)
    return evaluate(root, lambda it: data[it.entry.array][3 + it.shift : ROWS - 3 + it.shift], like, library)


def random_formula(rng, depth, shift=0):
    """The formula, and Python that computes it at row `t`. Brackets are left out at random, to test precedence."""
    if depth == 0 or rng.random() < 0.15:
        number, at = str(rng.choice([0, 1, 2, 3, 0.5, 1e-1])), f"[t + {shift}]"
        mode = ("(mode != 'man')", f"float(mode{at} != 1)")
        return rng.choice(
            [(number, f"float({number})"), ("x", f"x{at}"), ("`TT-1.PV`", f"y{at}"), ("obs[1]", f"y{at}"), mode]
        )
    kind = rng.choice(["arithmetic"] * 3 + ["sign", "call", "compare", "logic", "not", "shift"])
    if kind == "shift" and abs(shift) < 3:
        name, step = rng.choice([("next", 1), ("previous", -1)])
        ours, theirs = random_formula(rng, depth - 1, shift + step)
        return f"{name}({ours})", f"({theirs})"
    parts = list(zip(*(random_formula(rng, depth - 1, shift) for _ in range(3)), strict=True))
    if kind == "arithmetic":
        form = rng.choice(["{0} %s {1} %s {2}", "({0} %s {1}) %s {2}"]) % tuple(
            rng.choices(["+", "-", "*", "/", "**"], k=2)
        )
        forms = form, form
    elif kind == "compare":
        form = "({0} " + rng.choice(["<", "<=", ">", ">=", "==", "!=", "< {2} <="]) + " {1})"
        forms = form, f"float{form}"
    elif kind == "logic":
        forms = "({0} or {1} and {2})", "float(bool({0} or {1} and {2}))"
    elif kind == "not":
        forms = "(not {0} > {1})", "float(not {0} > {1})"
    elif kind == "call":
        form = rng.choice(["abs({0})", "sqrt({0})", "exp({0})", "log({0})", "min({0}, {1}, {2})", "max({0}, {1})"])
        forms = rng.choice([(form, form), ("where({0}, {1}, {2})", "({1} if {0} else {2})")])
    else:
        forms = "-{0}", "-{0}"
    return forms[0].format(*parts[0]), forms[1].format(*parts[1])


@pytest.mark.parametrize("seed", range(4))
def test_random_formulas_equal_pythons_evaluation_in_numpy_and_torch(seed):
    rng, compared = random.Random(seed), 0
    data = {name: np.array([rng.uniform(0.2, 2) for _ in range(ROWS)]) for name in "xy"} | {
        "mode": np.arange(ROWS) % 2.0
    }
    names = {name: column.tolist() for name, column in data.items()} | {
        "sqrt": math.sqrt,
        "exp": math.exp,
        "log": math.log,
    }
    for _ in range(150):
        ours, theirs = random_formula(rng, 3)
        if "**" in ours and "-" in ours.replace("TT-1", ""):
            names["abs"] = math.fabs  # which refuses the complex powers of negative numbers
        try:
            expected = [float(eval(theirs, names | {"t": t})) for t in range(3, ROWS - 3)]
        except (ArithmeticError, ValueError, TypeError):
            continue
        if max(map(abs, expected)) < 1e6 and np.isfinite(found := value_of(ours, data)).all():
            compared += 1
            assert_allclose(found, expected, rtol=1e-7, atol=1e-9, err_msg=ours)
            tensors = {name: torch.tensor(column, requires_grad=True) for name, column in data.items()}
            assert_allclose(value_of(ours, tensors, torch).detach(), expected, rtol=1e-7, atol=1e-9, err_msg=ours)
    assert compared > 60


@pytest.mark.parametrize(
    ("text", "gradient"),
    [
        ("-3 * x ** 2 + abs(x)", [11, 0, -23]),
        ("where(x > 0, log(x), 2 * x)", [2, 2, 0.25]),
        ("sqrt(max(x, 0))", [0, 0, 0.25]),
        ("where(x == 0, 0, 1 / x)", [-0.25, 0, -1 / 16]),
        ("(x > 1) * 5 + x / 2", [0.5, 0.5, 0.5]),
    ],
)
def test_gradients_are_those_worked_by_hand_and_never_nan(text, gradient):
    x = torch.tensor([-2.0, 0.0, 4.0], requires_grad=True)
    root = bind(parse_formula("env.reward", text), COLUMNS).root
    evaluate(root, lambda _: x, torch.zeros(3), torch).sum().backward()
    assert x.grad.tolist() == pytest.approx(gradient)


def test_a_float32_column_equals_the_number_that_was_written():
    root = bind(parse_formula("env.baseline", "x == 0.1"), {"x": [Entry("x", 0, (), True)]}).root
    assert evaluate(root, lambda _: np.float32([0.1, 0.2]).astype(float), np.zeros(2)).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ("2 * `TT-1.PX`", 4, "Did you mean `TT-1.PV`"),
        ("TT-1.PV", 5, "backticks"),
        ("x ^ 2", 2, r"written \*\*"),
        ("x = 1", 2, "Write =="),
        ("abs(x", 5, "closing bracket"),
        ("x +", 3, "the formula ends"),
        ("sqr(x)", 0, "Did you mean sqrt"),
        ("min(x)", 0, "takes 2 or more"),
        ("1 + obs[2]", 4, r"obs\[0\] to obs\[1\]"),
        ("obs", 0, "has 2 entries"),
        ("mode + 1", 0, "this is text"),
        ("x == 'AUTO'", 5, "holds numbers"),
        ("__import__('os').system('true')", 0, "no function __import__"),
        ("x.real", 1, "an operator is needed"),
    ],
)
def test_an_error_points_at_its_place(text, place, message):
    with pytest.raises(UserError, match=message) as error:
        bind(parse_formula("env.reward", text), COLUMNS)
    assert str(error.value).splitlines()[1:] == [f"  {text}", f"  {' ' * place}^"]


@pytest.mark.parametrize("text", ["x > 1", "x", "0 <= x <= 1", "x >= 0 and x <= 1"])
def test_a_constraint_is_one_comparison(text):
    with pytest.raises(UserError, match="one comparison"):
        parse_comparison("env.constraints.safe", text)


@pytest.mark.parametrize("form", ["({})", "-{}", "not {}", "abs({})", "2**{}"])
def test_the_limits_are_exact_and_everything_below_them_is_evaluated(form):
    text, data = "x", {"x": np.ones(ROWS)}
    for _ in range(MAX_DEPTH):
        text = form.format(text)
    assert value_of(text, data).shape == (ROWS - 6,)
    with pytest.raises(UserError, match=f"limit of {MAX_DEPTH}"):
        value_of(form.format(text), data)
    assert value_of("+".join("x" * (MAX_LENGTH // 2)), data)[0] == MAX_LENGTH // 2
    with pytest.raises(UserError, match="limit is 4,000"):
        value_of("x" + " " * MAX_LENGTH, data)


def fuzz(seed, keep_going):
    """Damaged formulas are evaluated or refused in one of rrl's messages. Returns how many were of each kind."""
    rng, counts = random.Random(seed), {"evaluated": 0, "refused": 0}
    data = {name: np.linspace(-1, 1, 200) for name in ("x", "y", "mode")}
    pieces = [
        *"()[]`'\",.*/+-<>=!~^&|\\\n\0{}$%:;@#é²٣",
        "**",
        "1e999",
        "9" * 400,
        "next(",
        " not ",
        " if ",
        "lambda",
        "obs",
    ]
    while keep_going(sum(counts.values())):
        text = random_formula(rng, rng.randint(0, 4))[0]
        for _ in range(rng.randint(0, 3)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(pieces) * rng.choice([0, 1, 1, 1, 50]) + text[at + rng.randint(0, 3) :]
        try:
            with collect_warnings():  # about categories that never occur
                root = bind(parse_formula("env.reward", text), COLUMNS).root
            assert evaluate(root, lambda it: data[it.entry.array][100 + it.shift :][:4], np.zeros(4)).shape == (4,)
            counts["evaluated"] += 1
        except UserError as error:
            assert str(error).startswith("env.reward") and len(str(error)) < 600
            counts["refused"] += 1
    return counts


def test_damaged_formulas_are_refused_clearly():
    assert min(fuzz(0, lambda done: done < 800).values()) > 100


@pytest.mark.slow
def test_ten_minutes_of_damaged_formulas():
    end = time.monotonic() + 600
    print(counts := fuzz(1, lambda _: time.monotonic() < end))
    assert min(counts.values()) > 1000
