"""A workbook is read as a spreadsheet shows it."""

import datetime
import zipfile

import openpyxl
import pytest
from helpers import json_rows
from test_tables import pairs, read

import permlm
from permlm.data.reader import read_records
from permlm.data.records import ReadHints
from permlm.settings import ReadOptions


@pytest.fixture
def book(tmp_path):
    def save(rows, merged=(), hidden=(), formats=None, xml=None):
        """`xml` has replacements, for what other programs write and openpyxl cannot."""
        sheet = openpyxl.Workbook().active
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merged_cells.add(cells)
        for name in hidden:
            if isinstance(name, int):
                sheet.row_dimensions[name].hidden = True
            else:
                sheet.column_dimensions.group(name[0], name[-1], hidden=True)
        for cell, number_format in (formats or {}).items():
            sheet[cell].number_format = number_format
        sheet.parent.save(tmp_path / "plain.xlsx")
        with zipfile.ZipFile(tmp_path / "plain.xlsx") as plain, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as changed:
            for name in plain.namelist():
                content = plain.read(name).decode().replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
                for old, new in (xml or {}).items():
                    content = content.replace(old, new)
                changed.writestr(name, content)
        return tmp_path / "a.xlsx"

    return save


def shown(path):
    records = read_records(path, ReadHints(ReadOptions(), "table"))
    return [",".join(records.columns), *(",".join(record.fields.values()) for record in records)]


HEADER = ["item", "text", "label"]


@pytest.mark.parametrize(
    ("rows", "merged", "expected"),
    [
        ([HEADER, [1, "a b", "x"], [None, "c d"]], ["A2:A1048576", "C2:C3"], ["1,a b,x", "1,c d,x"]),
        ([HEADER, [1, "a b", "x"], [2, "same"]], ["B3:C3"], ["1,a b,x", "2,same,same"]),
        ([["Text"], HEADER, [1, "a b", "x"]], ["A1:C1"], ["1,a b,x"]),
        ([["item", "text", None, "label"], [1, "a b", None, "x"]], ["B1:C1", "B2:C2"], ["1,a b,x"]),
        ([HEADER, [], [1, "a b", "x"]], ["A1:A2", "B1:B2", "C1:C2", "A3:A4", "B3:B4", "C3:C4"], ["1,a b,x"]),
        ([["item", "Sentence"], [None, "text", "label"], [1, "a b", "x"]], ["A1:A2", "B1:C1"], ["1,a b,x"]),
    ],
    ids=["down", "across", "title", "wide column", "tall rows", "groups of columns"],
)
def test_a_merged_cell_belongs_to_each_row_and_column_that_it_spans(book, rows, merged, expected):
    assert shown(book(rows, merged)) == ["item,text,label", *expected]


def test_a_hidden_row_is_counted_and_left_out(book, capsys):
    path = book([["item", "text"], [1, "#REF!"], [None, "c d"]], merged=["A2:A3"], hidden=[2])
    assert shown(path) == ["item,text", "1,c d"]
    assert "1 hidden row: row 2" in capsys.readouterr().err


def test_a_hidden_column_passes_through_but_is_a_text_or_a_label_only_if_named(book, run, cli):
    header = ["text", "label", "notes", "sentence", "class"]
    path = book([header, ["an old one", 0, "#REF!", "a b", "x"], ["older", 1, "=A1", "c d", "y"]], hidden=["AC"])
    assert pairs(read(path)) == [("a b", "x"), ("c d", "y")]
    assert pairs(read(path, text=["text"], label="label")) == [("an old one", "0"), ("older", "1")]
    _, out, messages = cli("score", run, path, "--json")
    assert {"an old one", "0", "#REF!", "a b", "x"} <= set(map(str, json_rows(out)[0].values()))
    assert "3 hidden columns, such as 'text'" in messages
    with pytest.raises(permlm.DataError, match="cell C2 holds the error #REF!"):
        read(path, text=["notes"])


FORMULA = '<c r="B2"><f>A2</f><v></v></c>'


@pytest.mark.parametrize(
    ("stored", "is_calculated", "text"),
    [
        ('<c r="B2" t="str"><f>A2</f><v>a b</v></c>', False, "a b"),
        ('<c r="B2" t="str"><f>A2</f><v></v></c>', True, ""),
        ('<c r="B2"><f>A2</f><v>0</v></c>', True, "0"),
        ('<c r="B2"><f>A2</f><v>0</v></c>', False, None),  # as XlsxWriter stores any formula
        ('<c r="B2" t="str"><f>A2</f></c>', True, None),
    ],
)
def test_a_formula_gives_its_stored_result_or_an_error(book, stored, is_calculated, text):
    xml = {FORMULA: stored} | ({' fullCalcOnLoad="1"': ""} if is_calculated else {})
    path = book([HEADER, [1, "=A2", "x"]], xml=xml)
    if text is None:
        with pytest.raises(permlm.DataError, match="cell B2 holds a formula whose result is not in the file"):
            shown(path)
    else:
        assert shown(path)[1] == f"1,{text},x"


def test_an_error_cell_is_never_a_text_or_a_label(book):
    with pytest.raises(permlm.DataError, match=r"cell B3 holds the error #NAME\?"):
        shown(book([HEADER, [1, "a b", 0], [2, "#NAME?", 1]]))
    path = book([HEADER, [1, "a b", 0], [2, "c d", 1], [3, "e f", "#N/A"]])
    assert shown(path)[3] == "3,e f,#N/A"
    for task in ("classify", "regress"):
        with pytest.raises(permlm.DataError, match=r"row 4: the label '?#N/A"):
            read(path, task)
    assert [example.label for example in read(path, unlabelled="#N/A")] == ["0", "1"]


@pytest.mark.parametrize(
    ("value", "number_format", "among_words", "among_numbers"),
    [
        (0.07, "0%", "7%", "0.07"),
        (1250.5, '"$"#,##0.00_);[Red]("$"#,##0.00)', "$1,250.50", "1250.5"),
        (-2.5, r"0\ [$€-407]", "-3 €", "-2.5"),
        (7, "000", "007", "007"),
        (1984, "General", "1984", "1984"),
        (True, "General", "TRUE", "true"),
        (datetime.date(2026, 3, 4), "mm-dd-yy", "2026-03-04", "2026-03-04"),
        (datetime.datetime(2026, 3, 4, 9, 30), "m/d/yy h:mm", "2026-03-04 09:30:00", "2026-03-04 09:30:00"),
    ],
)
def test_a_number_is_as_shown_among_words_and_exact_among_numbers(
    book, value, number_format, among_words, among_numbers
):
    rows = [["text", "amount"], ["up", 1], [value, value], ["today", 2]]
    assert shown(book(rows, formats=dict.fromkeys(["A3", "B3"], number_format)))[2] == f"{among_words},{among_numbers}"
