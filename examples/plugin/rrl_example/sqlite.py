"""Reads an SQLite database whose table `steps` has one row for each step."""

import sqlite3
from contextlib import closing
from pathlib import Path

from rrl.plugin import register_reader


def read_sqlite(path: Path) -> dict[str, list]:
    """Returns the columns by name. rrl finds their roles and the episodes, as it does for a CSV file."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            cursor = database.execute("SELECT * FROM steps ORDER BY rowid")
            names, rows = [column[0] for column in cursor.description], cursor.fetchall()
    except sqlite3.Error as error:
        raise ValueError(error) from error  # rrl reports a ValueError in one line, with the file's name
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


register_reader(".sqlite", read_sqlite)
