"""Stores the input lines and the positions of their output rows in SQLite, to keep memory use constant."""

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .input_file import InputLine

ByteRange = tuple[int, int]  # the offset and size of a row in the output file


class BatchIndex:
    def __init__(self) -> None:
        # An empty name selects a private temporary file, which is deleted even if the process is killed.
        self._database = sqlite3.connect("")
        self._database.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE input_line (
                number INTEGER PRIMARY KEY, custom_id, digest, prefix_key, url, error, body
            );
            CREATE UNIQUE INDEX by_custom_id ON input_line (custom_id) WHERE custom_id != 'null';
            CREATE INDEX by_digest ON input_line (digest);
            CREATE TABLE output_row (line_number INTEGER PRIMARY KEY, start, size);
            """
        )
        self.line_count = 0

    def close(self) -> None:
        self._database.close()

    def add_lines(self, lines: Iterable[InputLine]) -> None:
        """Insert `lines`. A line with a duplicate custom_id is stored as invalid, with a null custom_id."""
        for line in lines:
            try:
                self._insert_line(line)
            except sqlite3.IntegrityError:
                # SQLite uses the partial index only if the query repeats its condition.
                query = "SELECT number FROM input_line WHERE custom_id = ? AND custom_id != 'null'"
                (first_number,) = self._database.execute(query, [line.custom_id]).fetchone()
                error = f"repeats the custom_id {line.custom_id} of line {first_number}. Each must be unique"
                self._insert_line(replace(line, custom_id="null", error=error))
            self.line_count += 1

    def add_row(self, line_digest: str, byte_range: ByteRange) -> bool:
        """Record an output row. Return False if no line has `line_digest`, or that line already has a row."""
        query = "INSERT OR IGNORE INTO output_row SELECT number, ?, ? FROM input_line WHERE digest = ?"
        return self._database.execute(query, [*byte_range, line_digest]).rowcount == 1

    def has_custom_id(self, custom_id: str) -> bool:
        query = "SELECT 1 FROM input_line WHERE custom_id = ? AND custom_id != 'null'"
        return self._database.execute(query, [custom_id]).fetchone() is not None

    def clear_rows(self) -> None:
        self._database.execute("DELETE FROM output_row")

    def iter_row_ranges(self) -> Iterator[ByteRange]:
        """Iterate over the recorded rows in input order."""
        return self._database.execute("SELECT start, size FROM output_row ORDER BY line_number")

    def iter_pending_lines(self) -> Iterator[InputLine]:
        """Yield the lines that have no row, grouped by prompt prefix to benefit from the prefix cache."""
        # Two queries, so that SQLite does not sort the request bodies.
        order_query = (
            "SELECT number FROM input_line WHERE number NOT IN (SELECT line_number FROM output_row) "
            "ORDER BY prefix_key, number"
        )
        line_query = "SELECT number, custom_id, url, body, error FROM input_line WHERE number = ?"
        for (number,) in self._database.execute(order_query):
            yield InputLine(*self._database.execute(line_query, [number]).fetchone())

    def _insert_line(self, line: InputLine) -> None:
        values = line.number, line.custom_id, line.digest, line.prefix_key, line.url, line.error, line.body
        self._database.execute("INSERT INTO input_line VALUES (?, ?, ?, ?, ?, ?, ?)", values)
