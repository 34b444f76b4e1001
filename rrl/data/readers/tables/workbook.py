"""Opens an Excel workbook as a table whose cells are all text."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from rrl.core import UserError, format_names, require
from rrl.data import require_memory
from rrl.data.readers.tables.files import ColumnChunk, TableFile
from rrl.data.readers.tables.header import HEAD_ROWS, columns_and_start, find_header
from rrl.data.readers.tables.text_formats import as_chunks
from rrl.registry import READERS


def open_workbook(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """Reads the sheet whose header has the most known names. A formula's cell gives the value that Excel saved."""
    with ZipFile(path) as archive:
        require_memory(path, sum(entry.file_size for entry in archive.infolist()))
        has_formulas = any(b"</f>" in archive.read(it) for it in archive.namelist() if "worksheets/" in it)
        # A library that cannot calculate writes nothing or zeros, and asks Excel to calculate when it opens the file.
        is_stale = has_formulas and re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
    with closing(_load(path)) as book:
        heads = {
            it.title: [[str(_text(cell) or "").strip() for cell in row] for row in islice(_rows(it), HEAD_ROWS)]
            for it in book.worksheets
        }
    headers = {title: find_header(rows, mapping) for title, rows in heads.items() if any(map(any, rows))}
    require(headers, f"{path} is empty.")
    title = max(headers, key=lambda title: headers[title].score)
    if (known := headers[title].score[0]) and len(alike := [it for it in headers if headers[it].score[0] == known]) > 1:
        raise UserError(f"{path} has several sheets with these columns: {format_names(alike)}. Save each on its own.")
    names, start = columns_and_start(path, heads[title], headers[title], mapping, lenient=True)

    def rows(indices: list[int]) -> Iterator[list[str | None]]:
        with closing(_load(path)) as book, closing(_load(path, not has_formulas)) as source:
            written = _rows(source[title], start) if has_formulas else None
            for row in _rows(book[title], start):
                for at, cell in enumerate(next(written) if written else ()):
                    is_lacking = row[at].value is None and row[at].data_type == "n"
                    if cell.data_type == "f" and at in indices and (is_lacking or (is_stale and row[at].value == 0)):
                        problem = f"{path}: the formula in {cell.coordinate} was never calculated"
                        raise UserError(f"{problem}. Open the file in a spreadsheet, and save it.")
                yield [_text(row[at]) if at < len(row) else None for at in indices]

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        return as_chunks(rows([names.index(name) for name in used]), used)

    return TableFile(names, 0, start + 1, read, True)


def _load(path: Path, values: bool = True) -> Any:
    import openpyxl  # imported late because it is slow to load

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
        return openpyxl.load_workbook(path, read_only=True, data_only=values, keep_links=False)


def _rows(sheet: Any, start: int = 0) -> Iterator[Any]:
    sheet.reset_dimensions()  # other programs often write a wrong size
    return islice(sheet.iter_rows(), start, None)


def _text(cell: Any) -> str | None:
    return None if cell.value is None else str(cell.value)


for _extension in ("xlsx", "xlsm"):
    READERS.add(_extension, open_workbook, __name__)
