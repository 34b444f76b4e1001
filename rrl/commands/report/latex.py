"""A report's results as a LaTeX table that needs no package, with a row for each task and a column for each method."""

from rrl.commands.report.aggregate import Aggregate, Table
from rrl.commands.report.groups import Estimate
from rrl.commands.report.text import ESTIMATED, format_number, printable

PREFIX = "% Written by rrl report."
SPECIAL = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
ESCAPES = {it: rf"\text{name}{{}}" for it, name in SPECIAL.items()} | {it: f"\\{it}" for it in "&%$#_{}"}
ESCAPES |= {it: f"{{{it}}}" for it in "[*-`'"}  # these would join a preceding \\ or form a ligature
OPENING = r"""{prefix} \input it in a paper, or compile it alone to see it.
\expandafter\ifx\csname @nodocument\endcsname\relax\def\rrlopen{{}}\def\rrlclose{{}}\else
\def\rrlopen{{\documentclass{{article}}\begin{{document}}}}\def\rrlclose{{\end{{document}}}}\fi\rrlopen"""


def escaped(text: str) -> str:
    """pdfLaTeX knows few letters beyond Latin ones, so the others are spelled as codes."""
    known = (it if it.isascii() or it in "àáâäçèéêëìíîïñòóôöùúûüßÄÖÜÉ" else ascii(it)[1:-1] for it in printable(text))
    return "".join(ESCAPES.get(letter, letter) for letter in "".join(known))


def _stacked(label: str, side: str) -> str:
    """With each of its settings on a line of its own, so that the table fits a page."""
    lines = r"\\".join(map(escaped, label.split(", ")))
    return rf"\shortstack[{side}]{{{lines}}}" if ", " in label else lines


def _row(title: str, estimates: list[Estimate | None]) -> str:
    def number(value: float | None) -> str:
        return f"${format_number(value).replace(',', '{,}')}$"

    best, cells = max((it.value for it in estimates if it), default=None), [_stacked(title, "l")]
    for it in estimates:
        value = (
            ""
            if not it
            else rf"{{\boldmath{number(it.value)}}}"
            if it.value == best and len(estimates) > 1
            else number(it.value)
        )
        cells.append(
            value + (rf" {{\scriptsize({number(it.low)}, {number(it.high)})}}" if it and it.low is not None else "")
        )
    return " & ".join(cells) + r" \\"


def latex_table(table: Table, overall: Aggregate | None) -> str:
    """A task's row has the normalised score if there is one, and else the first result that there is."""
    lines = [OPENING.format(prefix=PREFIX), rf"\begin{{tabular}}{{l{'r' * len(table.methods)}}}", r"\hline"]
    lines += [" & ".join(["Task", *(_stacked(it, "r") for it in table.methods)]) + r" \\", r"\hline"]
    for task in table.tasks:
        groups = [table.groups.get((method, task)) for method in table.methods]
        if metric := next(
            (it for it in ("normalized_score", *ESTIMATED) if any(one and one.values(it) for one in groups)), None
        ):
            title = task if metric == "normalized_score" else f"{task} ({ESTIMATED[metric]})"
            lines.append(_row(title, [it.estimate(metric) if it else None for it in groups]))
    if overall and len(overall.tasks) > 1:
        lines += [r"\hline", _row("Interquartile mean", [overall.iqm.get(method) for method in table.methods])]
    return "\n".join([*lines, r"\hline", r"\end{tabular}\rrlclose", ""])
