"""CSV and TSV."""

from permlm.data.cells import are_classes, are_numbers, are_texts, is_wordy, plain_name
from permlm.data.columns import header_names
from permlm.data.delimited import find_separator, parse, read_delimited
from permlm.data.grid import read_grid
from permlm.data.records import Layout, ReadHints, Records
from permlm.data.textfile import TextFile

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")  # not in `suffixes`, because CoNLL files often have these too


class Table(Layout):
    title = "a table"

    @staticmethod
    def recognises(file: TextFile, hints: ReadHints) -> bool:
        """Prose has commas and tabs too, so it takes a header, or one column of text beside numbers or classes."""
        if (separator := find_separator(file.start())) is None:
            return False
        rows = [row.cells for row in parse(file.start(), separator, quotes=separator != "\t") if any(row.cells)]
        whole = [row for row in rows if len(row) == len(rows[len(rows) // 2]) > 1]
        if len(whole) < max(1, 0.9 * len(rows) - 2):
            return False
        is_prose = separator != "\t" and any(f"{separator} " in line for line in file.start()[:1])
        # A title may stand above the header, with empty cells beside it.
        first = next((row for row in whole[:-1] if sum(map(bool, row)) > 1), [])
        named = whole[:4] if file.suffix in TABLE_SUFFIXES else [first]
        if any(header_names(hints) & set(map(plain_name, row)) for row in named):
            return not is_prose or all(len(cell.split()) <= 1 for cell in first)
        if is_prose or len(whole) < len(rows) or hints.expected == "conll":
            return False
        columns = [[cell.strip() for cell in column] for column in zip(*whole, strict=True)]
        if len(whole) < 5:
            return separator == "\t" and sum(not are_numbers(cells) for cells in columns) == 1
        are_labels = [
            are_numbers(cells[1:]) or (are_classes(cells) and any(cells) and not any(map(is_wordy, cells)))
            for cells in columns
        ]
        return are_labels.count(False) == 1 or (
            separator == "\t" and all(columns[0]) and sum(map(are_texts, columns)) == 1
        )

    @staticmethod
    def read(file: TextFile, hints: ReadHints) -> Records:
        rows, separator = read_delimited(file, hints.options.quotes, header_names(hints))
        return read_grid(file, rows, hints, separator)
