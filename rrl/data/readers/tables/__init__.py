"""Users' own logs: a table file with one row a step, or several such files. docs/tables.md lists the rules."""

from rrl.data.readers.tables import arrays, parquet_file, text_formats, workbook
