"""Formulas over a log's columns: parsed once, and evaluated with NumPy or torch. docs/tasks.md gives the grammar."""

from rrl.formulas.bind import BoundFormula, Entry, Read, bind, find_column, step_entries
from rrl.formulas.evaluate import evaluate
from rrl.formulas.syntax import Formula, parse_comparison, parse_formula
