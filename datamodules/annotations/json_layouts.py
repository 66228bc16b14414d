"""Turning the ways in which JSON can hold a table into one list of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from captionrl.images.loading import is_image_name
from datamodules.annotations.columns import AmbiguousColumnsError, find_columns, image_column, plain_name
from datamodules.annotations.entries import id_of, normal_name, split_of, whole_number

_LIST = "JSON list"
_BY_IMAGE = "JSON object of captions by image"
GROUP_KEY = "the name of its split's list"  # added to the rows of a group, and worded for messages


@dataclass(slots=True)
class Row:
    position: int
    fields: Any  # an object, unless the file is faulty
    image_id: int | None = None


def rows_of(document: Any, guess: bool = True) -> tuple[list[Row], str] | None:
    """The rows and the layout's name, or None if the document can only be a single row.

    With `guess`, keys that are not file names may be image ids. A list of classes or of settings can look the same.
    """
    if isinstance(document, list):
        return _numbered(document), _LIST
    if not isinstance(document, dict) or not document:
        return None
    if all(is_image_name(key.strip()) or key.isdecimal() for key in document):
        return _keyed(document), _BY_IMAGE
    if isinstance(document.get("columns"), list) and _are_all(document.get("data"), list):  # pandas' orient="split"
        titles = list(map(str, document["columns"]))
        return _numbered([dict(zip(titles, row, strict=False)) for row in document["data"]]), _LIST
    for key in ("annotations", "images", "data"):
        if _are_all(document.get(key), dict):
            return _numbered(document[key]), _LIST
    if any(split_of(key) and isinstance(group, list | dict) for key, group in document.items()):
        return _grouped(document), "JSON with a list for each split"
    if _is_header(list(document)):
        return _by_column(document)
    values = list(document.values())
    if _are_all(values, dict) and _is_header(["id", *values[0]]) and (guess or is_image_name(_file_of(values[0]))):
        return _keyed(document), _BY_IMAGE
    if guess and _are_all(values, list, str) and all(map(_is_id, document)):
        return _keyed(document), _BY_IMAGE
    return None


def _are_all(values: object, *kinds: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kinds) for value in values)


def _is_id(key: str) -> bool:
    """Ids have digits. The keys of a file of settings, as a rule, do not."""
    return " " not in key and any(map(str.isdecimal, key))


def _is_header(keys: Sequence[str]) -> bool:
    try:
        return find_columns(keys) is not None
    except AmbiguousColumnsError:  # it is raised again when the rows are read, with the row's position
        return True


def _numbered(objects: Sequence[Any]) -> list[Row]:
    return [Row(position, fields) for position, fields in enumerate(objects, 1)]


def _keyed(document: dict[str, Any]) -> list[Row]:
    """Captions, or an object with them, under each image's name or id."""
    rows = _numbered([_keyed_fields(key, value) for key, value in document.items()])
    files = [_file_of(row.fields) for row in rows]
    if len(set(files)) == len(files):  # if files repeat, the keys are row numbers and not image ids
        for row, key, file in zip(rows, document, files, strict=True):
            if file != key and is_image_name(file) and "imageid" not in map(plain_name, row.fields):
                row.fields["image_id"] = key
                row.image_id = whole_number(key) if isinstance(id_of(normal_name(file)), str) else None
    return rows


def _keyed_fields(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"file_name": key, "caption": value}
    fields = dict(value) if _is_header(["id", *value]) else {"caption": value}
    file = _file_of(fields)
    has_image = is_image_name(file) or bool(file and "imageid" in map(plain_name, fields))
    if has_image and not is_image_name(key.strip()):
        return fields
    return {title: field for title, field in fields.items() if plain_name(title) != "filename"} | {"file_name": key}


def _file_of(fields: dict[str, Any]) -> str:
    index = image_column(list(fields))
    image = "" if index is None else list(fields.values())[index]
    return str(image[0] if isinstance(image, list) and image else image)


def _grouped(document: dict[str, Any]) -> list[Row]:
    """A group under an unknown name is kept, so that it is named in an error and not dropped."""
    rows: list[Row] = []
    for key, group in document.items():
        found = (rows_of(group) or ([], ""))[0]
        has_captions = found and isinstance(found[0].fields, dict) and _is_header(list(found[0].fields))
        for row in found if split_of(key) or has_captions else ():
            fields = row.fields | {GROUP_KEY: key} if isinstance(row.fields, dict) else row.fields
            rows.append(Row(len(rows) + 1, fields, row.image_id))
    return rows


def _by_column(document: dict[str, Any]) -> tuple[list[Row], str] | None:
    """A list for each column, or an object by row number, as pandas writes by default."""
    columns = list(document.values())
    if _are_all(columns, list) and len(set(map(len, columns))) == 1 and "messages" not in document:
        return _numbered([dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]), _LIST
    if _are_all(columns, dict) and all(column.keys() == columns[0].keys() for column in columns):
        return _numbered([{title: column[row] for title, column in document.items()} for row in columns[0]]), _LIST
    return None
