"""Learning curves and intervals, as SVG elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement

from rrl.report.estimates import Estimate
from rrl.report.text import interval, number, printable

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 320, 64, 24, 12, 42
ROW = 22  # of the intervals


class Series(NamedTuple):
    label: str
    colour: str
    curve: dict[int, Estimate]
    final: Estimate | None
    seeds: list[float]  # the final value of each


def add(parent: Element, tag: str, text: str | None = None, **attributes: Any) -> Element:
    """All text enters the page here, so all of it is escaped."""
    named = {name.strip("_").replace("_", "-"): value for name, value in attributes.items()}
    child = SubElement(parent, tag, {name: f"{it:.1f}" if type(it) is float else str(it) for name, it in named.items()})
    child.text = text and printable(text)
    return child


def draw_curves(parent: Element, series: Sequence[Series], reference: float | None) -> None:
    svg = add(parent, "svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label="Learning curves")
    values = [end for it in series for point in it.curve.values() for end in point]
    x = _across(svg, [0, *(step for it in series for step in it.curve)], HEIGHT - BOTTOM, "updates")
    y, ticks = _scale([*values, reference], HEIGHT - BOTTOM, TOP)
    for tick in ticks:
        add(svg, "line", x1=LEFT, x2=WIDTH - RIGHT, y1=y(tick), y2=y(tick), class_="grid")
        add(svg, "text", number(tick), x=LEFT - 6, y=y(tick) + 4, text_anchor="end")
    if reference is not None:
        add(svg, "line", x1=LEFT, x2=WIDTH - RIGHT, y1=y(reference), y2=y(reference), class_="data")

    def points(curve: dict[int, Estimate], part: int) -> list[str]:
        return [f"{x(step):.1f},{y(it[part]):.1f}" for step, it in curve.items() if it[part] is not None]

    for it in reversed(series):  # the first lies on top
        line = add(svg, "g", class_="series", color=it.colour)
        add(line, "title", it.label)
        add(line, "polygon", points=" ".join(points(it.curve, 1) + points(it.curve, 2)[::-1]))
        add(line, "polyline", points=" ".join(points(it.curve, 0)))
        for step, point in list(it.curve.items())[-1:]:
            add(line, "circle", cx=x(step), cy=y(point.value), r=3)


def draw_intervals(parent: Element, series: Sequence[Series], reference: float | None, title: str) -> None:
    """A row for each series, which is also the legend of its curve."""
    floor = TOP + 2 * ROW * len(series)
    svg = add(parent, "svg", viewBox=f"0 0 {WIDTH} {floor + BOTTOM}", role="img", aria_label="Final figures")
    x = _across(svg, [reference, *(value for it in series for value in it.seeds)], floor, title)
    if reference is not None:
        add(svg, "line", x1=x(reference), x2=x(reference), y1=TOP, y2=floor, class_="data")
    for index, it in enumerate(series):
        row, middle = add(svg, "g", class_="series", color=it.colour), TOP + (2 * index + 1.3) * ROW
        add(row, "title", f"{it.label}: {interval(it.final) or 'no final figure'}")
        add(row, "rect", x=LEFT - 18, y=middle - ROW + 1, width=10, height=10)
        add(row, "text", it.label, x=LEFT, y=middle - ROW / 2)
        if it.final and it.final.low is not None and it.final.high is not None:
            low, high = x(it.final.low), x(it.final.high)
            add(row, "rect", x=low, y=middle - 6, width=high - low, height=12, class_="band")
        if it.final:
            add(row, "rect", x=x(it.final.value) - 1.5, y=middle - 8, width=3, height=16)
        for value in it.seeds:
            add(row, "circle", cx=x(value), cy=middle, r=2.5)


def _across(svg: Element, values: Sequence[float | None], floor: float, title: str) -> Callable[[Any], float]:
    x, ticks = _scale(values, LEFT, WIDTH - RIGHT)
    for tick in ticks:
        add(svg, "line", x1=x(tick), x2=x(tick), y1=TOP, y2=floor, class_="grid")
        add(svg, "text", number(tick), x=x(tick), y=floor + 16, text_anchor="middle")
    add(svg, "text", title, x=(LEFT + WIDTH - RIGHT) / 2, y=floor + 34, text_anchor="middle")
    return x


def _scale(values: Sequence[float | None], start: float, end: float) -> tuple[Callable[[Any], float], list[float]]:
    """From a value to its place between `start` and `end`, and round values that enclose them all."""
    known = [value for value in values if value is not None] or [0]
    low, high = min(known), max(known)
    rough = max(high - low, 0.005 * abs(high)) / 5 or 1
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / gap)
    last = max(first + 1, math.ceil(high / gap))
    ticks = [gap * index for index in range(first, last + 1)]
    return lambda value: float(start + (end - start) * (value / gap - first) / (last - first)), ticks
