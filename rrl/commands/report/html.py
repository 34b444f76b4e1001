"""Renders a page's template, in which all text is escaped, and turns a figure into inline SVG."""

import io
import warnings
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from rrl.commands.report.text import printable

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b")
# Labels stay text in the SVG, where matplotlib escapes them, and a $ in one does not start a formula.
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "rrl", "text.parse_math": False, "font.size": 9}
STYLE["pdf.fonttype"] = 42  # publishers refuse the default, Type 3
PDF_METADATA: Any = {"Creator": "rrl report", "CreationDate": None}


def render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("rrl.commands.report", "."), autoescape=True, trim_blocks=True
    )
    templates.finalize = lambda value: printable(value) if type(value) is str else value
    return templates.get_template(template).render(**values)


def to_svg(figure: Figure) -> Markup:
    """Call it under `STYLE`."""
    svg, no_metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with warnings.catch_warnings(action="ignore"):  # matplotlib's font may lack a glyph, but the browser draws the text
        figure.savefig(svg, format="svg", metadata=no_metadata, bbox_inches="tight")  # widens to fit long labels
    return Markup(svg.getvalue()[svg.getvalue().index("<svg") :])


def to_pdf(figure: Figure) -> bytes:
    """Call it under `STYLE`."""
    with warnings.catch_warnings(action="ignore"):
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata=PDF_METADATA, bbox_inches="tight")
    return pdf.getvalue()
