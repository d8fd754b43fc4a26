"""One text a line."""

from permlm.data.records import Layout, ReadHints, Record, Records
from permlm.data.textfile import TextFile


class Lines(Layout):
    title = "one text a line"

    @staticmethod
    def read(file: TextFile, hints: ReadHints) -> Records:
        name = str(file)
        records = (Record(f"{name}, line {number}", {"text": line}) for number, line in enumerate(file.lines(), 1))
        return Records(name, records, has_columns=False)
