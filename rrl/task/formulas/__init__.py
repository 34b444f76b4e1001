"""Formulas over a log's columns: parsed once, and evaluated with NumPy or torch. docs/tasks.md gives the grammar."""

from rrl.task.formulas.bind import BoundFormula, Entry, Read, bind, find_column, step_entries
from rrl.task.formulas.evaluate import evaluate
from rrl.task.formulas.syntax import Formula, parse_comparison, parse_formula
