import zipfile

import openpyxl
import pytest

from captionrl.errors import UserError
from datamodules.annotations import read_annotations, read_references

HEADER = ["Image", "Caption"]
ROWS = [["a.jpg", 'A dog, "running".'], ["a.jpg", "Two\nlines here"], ["b.jpg", "Ein Café"]]
EXPECTED = {"a.jpg": ['A dog, "running".', "Two\nlines here"], "b.jpg": ["Ein Café"]}


def workbook(path, edit=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if edit:
        edit(book)
    book.save(path)
    return path


def read(path):
    return {image.id: image.captions for image in read_references(path)}


@pytest.mark.parametrize(
    ("sheets", "edit"),
    [
        ({"data": [HEADER, *ROWS]}, None),
        ({"data": ROWS}, None),
        ({"notes": [["Made in May"]], "data": [["My photos"], [], HEADER, ROWS[0], [], *ROWS[1:]]}, None),
        ({"data": [[None, *row] for row in ([], HEADER, *ROWS)]}, None),
        ({"data": [HEADER, *ROWS]}, lambda book: book["data"].merge_cells("A2:A3")),
        (
            {"old": [HEADER, ROWS[0]], "data": [HEADER, *ROWS]},
            lambda book: setattr(book["old"], "sheet_state", "hidden"),
        ),
    ],
)
def test_a_workbook_as_people_lay_it_out(sheets, edit, tmp_path):
    path = workbook(tmp_path / "captions.xlsx", edit, **sheets)
    (tmp_path / "~$captions.xlsx").write_bytes(b"Excel's lock")
    assert read(path) == read(tmp_path) == EXPECTED


def test_numbers_are_ids_and_sheets_are_splits(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Train=[HEADER, [42, "A dog."]], Test=[HEADER, [7, "A cat."]])
    assert [(image.id, image.split) for image in read_references(path)] == [(42, "train"), (7, "test")]


def test_a_text_table_beside_it_wins(tmp_path):
    workbook(tmp_path / "captions.xlsx", data=[HEADER, *ROWS])
    (tmp_path / "captions.csv").write_text("image,caption\nc.jpg,From the table.")
    assert read(tmp_path) == {"c.jpg": ["From the table."]}


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"one": [HEADER, *ROWS], "two": [HEADER, *ROWS]}, "more than one sheet"),
        ({"train": [HEADER, *ROWS], "test": [["x", "y"], [1, 2]]}, "the sheet 'test' has no captions"),
        ({"data": [HEADER, [], [None, "A dog."]]}, "sheet 'data', row 3: the image's name is empty"),
        ({"data": [["x", "y"], [1, 2]]}, "no sheet has a header"),
        ({name: [[*HEADER, "split"], [f"{name}.jpg", "A dog.", "train"]] for name in ("train", "test")}, "says train"),
    ],
)
def test_what_is_unclear_is_named(sheets, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(workbook(tmp_path / "a.xlsx", **sheets))


def test_a_damaged_workbook_is_named(tmp_path):
    path = workbook(tmp_path / "a.xlsx", data=[HEADER, *ROWS])
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match="cannot read this workbook"):
        read(path)


def test_libreoffices_own_format(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    rows = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in (HEADER, ROWS[2]))
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="data">{rows}</table:table>')
    assert read(tmp_path / "a.ods") == {"b.jpg": EXPECTED["b.jpg"]}


def test_a_header_that_is_merged_over_columns_names_them_all(tmp_path):
    rows = [["image", "captions"], ["a.jpg", "One dog.", "Two dogs."]]
    path = workbook(tmp_path / "a.xlsx", lambda book: book["data"].merge_cells("B1:C1"), data=rows, more=[ROWS[2]])
    assert read(path) == {"a.jpg": ["One dog.", "Two dogs."]}
    assert "'more'" in read_annotations(path).notices[0]


def test_a_workbook_beside_text_files_is_never_chosen_or_dropped_silently(tmp_path):
    (tmp_path / "data.json").write_text('[{"image_id": "a.jpg", "caption": "From the list."}]')
    workbook(tmp_path / "people.xlsx", data=[["Name", "Description"], ["Ann", "Took the photos."]])
    assert read(tmp_path) == {"a.jpg": ["From the list."]} and "people.xlsx" in read_annotations(tmp_path).notices[0]
    (tmp_path / "people.xlsx").unlink()
    workbook(tmp_path / "captions.xlsx", data=[HEADER, *ROWS])
    with pytest.raises(UserError, match="more than one file"):
        read(tmp_path)
