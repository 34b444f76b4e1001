"""`rrl report`: compares the runs in a folder, as a table, a CSV file, a web page, LaTeX and PDF figures."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context

from rrl.commands.report.aggregate import aggregate, by_method_and_task
from rrl.commands.report.figures import draw_charts
from rrl.commands.report.groups import group_runs
from rrl.commands.report.html import STYLE, to_pdf
from rrl.commands.report.latex import PREFIX, latex_table
from rrl.commands.report.page import render_page
from rrl.commands.report.runs import find_runs
from rrl.commands.report.text import spreadsheet, terminal_table
from rrl.config.arguments import parse, require_only
from rrl.core import atomic_write, require, write_text

# How each of rrl's files begins. A file that begins differently is the user's own, and is not overwritten.
PREFIXES = {"report.csv": '"run","status","error",', "report.html": '<!doctype html>\n<html lang="en"><head><meta'}
PREFIXES["report.tex"] = PREFIX
REMEDY = "Move it, or choose another folder: out=FOLDER."


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments)
    require_only(values, ("runs", "out"), "report")
    require(values.get("runs"), "Name the folder that holds the runs: runs=FOLDER.")
    root, out = (Path(values.get(key) or values["runs"]).expanduser().absolute() for key in ("runs", "out"))
    require(root.is_dir(), f"{root} is not a folder. Name the one that holds the runs.")
    require(out.suffix not in (".html", ".csv"), "out is the folder that report.html and report.csv go in.")
    runs = find_runs(root)
    require(runs, f"There are no runs in {root}, or in any folder below it.")
    for name, prefix in PREFIXES.items():
        ours = not (out / name).exists() or (out / name).read_bytes().startswith(prefix.encode())
        require(ours, f"{out / name} exists, and is not rrl's. {REMEDY}")
    pdfs = out / "figures"
    earlier = [file for file in pdfs.glob("*.pdf") if b"/Creator (rrl report)" in file.read_bytes()]

    comparison = group_runs(runs)
    overall = aggregate(table := by_method_and_task(comparison))
    with rc_context(STYLE):
        charts = {pdfs / f"{chart.name}.pdf": chart for chart in draw_charts(comparison, overall)}
        for file in charts:
            require(file in earlier or not file.exists(), f"{file} exists, and is not rrl's. {REMEDY}")
        (pdfs if charts else out).mkdir(parents=True, exist_ok=True)
        write_text(out / "report.html", render_page(comparison, overall, [*charts.values()], root.resolve().name))
        for file in earlier:
            file.unlink()
        for file, chart in charts.items():
            with atomic_write(file) as target:
                target.write(to_pdf(chart.figure))
    write_text(out / "report.csv", spreadsheet(comparison))
    write_text(out / "report.tex", latex_table(table, overall))
    print(terminal_table(comparison))
    print(
        f"page   {out / 'report.html'}\ntable  {out / 'report.csv'}\npaper  {out / 'report.tex'}"
        + f", {pdfs}" * bool(charts)
    )
