"""Reads a time column, whose dates may be written in any of the usual ways, as seconds."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parse

from rrl.core import UserError, normalize_name
from rrl.data.numbers import DECIMAL_COMMA, NUMBER, matches, tidied
from rrl.data.readers.tables.cells import Column, is_text, trim_text
from rrl.data.readers.tables.files import TableFile

DAY, LEAP_DAY = 86_400, 11_016  # seconds; the days from 1970 to 29 February 2000
COMPACT = r"^((?:19|20)\d\d)([01]\d)([0-3]\d)[t_ ]?([0-2]\d)([0-5]\d)([0-5]\d)(z?)$"  # 20260131T140500
DATE_AND_CLOCK = (
    r"(?s)^(?P<date>.*?)(?:[t_ ,]*(?P<hour>\d{1,5}):(?P<minute>[0-5]?\d)(?::(?P<second>[0-6]?\d(?:[.,]\d+)?))?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?\s*(?:[a-z]{1,5})?\s*(?:(?P<zone_hours>[-+]\d\d?):?(?P<zone_minutes>\d\d)?)?)?$"
)
ELAPSED = r"(?:(\d{1,6}) ?d(?:ays?)?)?"  # what stands before the clock in a duration
SECONDS_IN = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class TimeReader:
    """Whether 03/04/2026 is in March shows only when all dates are known, so `read` numbers them for `finish`."""

    def __init__(self, pattern: str | None) -> None:
        self.pattern, self.dated, self.clock_only = pattern, False, False
        self.as_dates: bool | None = True if pattern else None  # and not as numbers; the first cell decides
        self.codes: dict[str, int] = {}
        self.midnights: list[list[float]] = []  # see `_midnights`
        self.places: list[str] = []  # where each date first stands

    def read(self, columns: Sequence[Column], parts: Sequence[Any]) -> np.ndarray:
        """`[N]` numbers or seconds, or for text `[N, 2]`: the date's number and the seconds since its midnight."""
        column, cells = columns[0], parts[0]
        if len(parts) > 1:
            texts = (pc.replace_substring_regex(trim_text(it), r"[T ]00:00:00(\.0*)?$", "") for it in parts)
            cells = pc.binary_join_element_wise(*texts, " ")
        if isinstance(cells, pa.Array) and pa.types.is_temporal(cells.type):
            return self._typed(cells)
        if self.as_dates is None and is_text(cells) and len(first := tidied(trim_text(cells).drop_null()[:1])):
            self.as_dates = bool(
                matches(first, COMPACT).true_count or matches(first, f"{NUMBER}|{DECIMAL_COMMA}").false_count
            )
        if not (self.as_dates and isinstance(cells, pa.Array)):
            return column.numbers(cells).astype(np.float64, copy=False)
        coded = trim_text(cells).dictionary_encode()
        indices = coded.indices.fill_null(len(coded.dictionary)).to_numpy()
        rows = np.unique(indices, return_index=True)[1]  # where each different cell first stands
        values = (self._by_pattern if self.pattern else self._by_parts)(coded.dictionary, column, rows)
        return np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])[indices]

    def finish(self, times: np.ndarray) -> np.ndarray:
        """`[N]`, from all that `read` returned."""
        if times.ndim > 1:
            times = self._choose_order()[np.nan_to_num(times[:, 0]).astype(int)] + times[:, 1]
            if not (times // DAY == LEAP_DAY).any():  # dates with no year are read as of 2000, which has one
                times = times - DAY * ((times // DAY > LEAP_DAY) & (times // DAY < LEAP_DAY + 307))
        if self.clock_only and not (times > DAY).any():  # it wraps around at midnight
            times = times + DAY * np.cumsum(np.diff(times, prepend=times[0]) < -DAY / 2)
        return times

    def _typed(self, cells: pa.Array) -> np.ndarray:
        self.clock_only = pa.types.is_time(cells.type)
        self.dated = pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)
        cells = cells.cast(pa.timestamp("ms")) if pa.types.is_date(cells.type) else cells
        counts = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
        return counts.cast(pa.float64(), safe=False).to_numpy(False) * SECONDS_IN[cells.type.unit]

    def _by_pattern(self, texts: pa.Array, column: Column, rows: np.ndarray) -> np.ndarray:
        seconds, pattern = np.empty(len(texts)), str(self.pattern)
        self.dated = bool(re.search("%[djcx]", pattern))
        self.clock_only = not self.dated
        for index, text in enumerate(texts.to_pylist()):
            try:
                time = datetime.strptime(text, pattern)
            except ValueError:
                _refuse(column.place(rows[index]), text, f"which does not match env.time_format={pattern}.")
            seconds[index] = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        return seconds

    def _by_parts(self, texts: pa.Array, column: Column, rows: np.ndarray) -> np.ndarray:
        lowered = pc.replace_substring_regex(pc.utf8_lower(texts), COMPACT, r"\1-\2-\3 \4:\5:\6")
        parts = pc.extract_regex(pc.replace_substring(lowered, "\u202f", " "), DATE_AND_CLOCK)

        def number(name: str) -> np.ndarray:
            text = pc.replace_substring(pc.utf8_ltrim(parts.field(name), "+"), ",", ".")
            return pc.if_else(pc.equal(text, ""), "0", text).cast(pa.float64()).to_numpy()

        hour, half, zone = number("hour"), parts.field("half").to_numpy(False), number("zone_hours")
        hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
        minutes = 60 * (hour - zone) + number("minute") - np.copysign(number("zone_minutes"), zone)
        seconds = 60 * minutes + number("second")
        dates = parts.field("date").dictionary_encode()
        indices = dates.indices.to_numpy()
        for date, first in zip(dates.dictionary.to_pylist(), np.unique(indices, return_index=True)[1], strict=True):
            if date not in self.codes:
                self._add_date(date, column.place(rows[first]), texts[first].as_py())
        return np.stack([np.array([self.codes[it] for it in dates.dictionary.to_pylist()])[indices], seconds], 1)

    def _add_date(self, date: str, place: str, cell: str) -> None:
        elapsed = re.fullmatch(ELAPSED, date)
        midnights = [DAY * float(elapsed[1] or 0)] * 3 if elapsed else _midnights(date[:80])
        if np.isnan(midnights).all() or (self.codes and self.clock_only != bool(elapsed)):
            remedy = (
                "Fix or remove the row, give env.time_format='%d.%m.%Y %H:%M' or the like, or set env.columns.time."
            )
            _refuse(place, cell, f"which is no date or time like those that rrl knows. {remedy}")
        self.codes[date], self.dated, self.clock_only = len(self.codes), not elapsed, bool(elapsed)
        self.midnights.append(midnights)
        self.places.append(f"{place} has {cell[:40]!r}")

    def _choose_order(self) -> np.ndarray:
        """Each date's midnight, in the one order of day, month and year that fits all of them."""
        candidates, advice = np.array(self.midnights).T, "Give its format, as in env.time_format='%d/%m/%Y %H:%M'."
        if not (fitting := [it for it in candidates if not np.isnan(it).any()]):
            worst = int(np.isnan(candidates).argmax(1).max())
            raise UserError(f"{self.places[worst]}, and earlier dates are in another order. Write them all one way.")
        if not np.isnan(candidates[-1]).any() and len(fitting) > 1:
            # A year of two digits may also be a day. The wrong reading spreads a few days over decades.
            shortest = min(map(np.ptp, fitting))
            fitting = [it for it in fitting if np.ptp(it) <= 100 * shortest]
        if len(unclear := np.flatnonzero(np.ptp(fitting, axis=0))):
            problem = "no date shows whether the day or the month comes first"
            raise UserError(f"{self.places[unclear[0]]}, and {problem}. {advice}")
        return fitting[0]


def with_date_column(time: list[str], file: TableFile) -> list[str]:
    """If the `time` column holds only the time of day, a column named Date goes before it."""
    dates = [name for name in file.names if normalize_name(name) in ("date", "datum", "day")]
    if not (dates and file.typed_by_hand and (chunk := next(file.read(time), None))):
        return time
    first = trim_text(chunk[time[0]]).drop_null()[:1].to_pylist()
    return [dates[0], *time] if first and re.match(r"\d\d?:\d\d", first[0]) else time


def _midnights(date: str) -> list[float]:
    """In seconds, with the day, the month or the year first. It is NaN for an order that does not fit."""
    numbers, is_plain = list(map(int, re.findall(r"\d+", date))), bool(re.search(r"^\d{4}|[a-z]", date))
    found, text = [np.nan] * 3, re.sub(r"[\W_]+", " ", date)
    for order in range(3 * bool(re.search(r"\d{8}|\d\D+\d", date))):
        with suppress(ValueError, ArithmeticError):
            day_first, year_first = (order == it and not is_plain for it in (0, 2))
            day = parse(text, default=datetime(2000, 1, 1), ignoretz=True, dayfirst=day_first, yearfirst=year_first)
            expected = [[day.day, day.month], [day.month, day.day], [day.year % 100, day.month]][order]
            found[order] = day.replace(tzinfo=UTC).timestamp() if is_plain or numbers[:2] == expected else np.nan
    if "." in date and not is_plain and not np.isnan(found[0]):  # with dots, the day comes first
        found[1] = np.nan
    return found


def _refuse(place: str, cell: str, problem: str) -> NoReturn:
    raise UserError(f"{place} has {cell[:40]!r}, {problem}")
