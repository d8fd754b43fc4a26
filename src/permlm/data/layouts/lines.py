"""One text a line."""

from permlm.data.records import Layout, Record, Records, Request
from permlm.data.textfile import TextFile


class Lines(Layout):
    title = "one text a line"

    @staticmethod
    def read(file: TextFile, request: Request) -> Records:
        name = str(file)
        records = (Record(f"{name}, line {number}", {"text": line}) for number, line in enumerate(file.lines(), 1))
        return Records(name, records, has_columns=False)
