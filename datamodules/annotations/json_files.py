"""Karpathy's, COCO's and BLIP's JSON, and JSON or JSON Lines with an image and a caption in each object."""

import functools
import json
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from datamodules.annotations.captions import FLAGGED, images_in_turns, is_flagged
from datamodules.annotations.columns import AmbiguousColumnsError, Columns, find_columns, image_column
from datamodules.annotations.entries import (
    Annotations,
    Collector,
    NotAnnotationsError,
    normal_name,
    quote,
    read_text,
    split_of,
    whole_number,
)
from datamodules.annotations.json_layouts import GROUP_KEY, Row, rows_of
from datamodules.annotations.split_columns import is_split_title, row_splits


def read_json(path: Path, guess: bool = True) -> Annotations:
    """Detects the format from the content, since JSON Lines are often saved as `.json` and the other way round."""
    text = read_text(path)
    if not text or text.isspace():
        raise NotAnnotationsError(f"{path}: this file is empty.")
    values = list(json_values(path, text))
    if len(values) > 1:
        return read_objects(Collector(path, "line"), [Row(line, value) for line, value in values], "JSON Lines")
    line, document = values[0]
    if not isinstance(document, list | dict):
        raise NotAnnotationsError(f"{path}: expected a JSON list or object of images and captions.")
    annotations = _read_document(path, document, line, guess)
    if isinstance(document, dict) and not annotations.entries[0].split:
        splits = {split_of(value) for key, value in document.items() if is_split_title(key)} - {""}
        for entry in annotations.entries if len(splits) == 1 else ():  # one split, named for the whole file
            (entry.split,) = splits
    return annotations


def _read_document(path: Path, document: Any, line: int, guess: bool) -> Annotations:
    if isinstance(document, dict):
        images, annotations = document.get("images"), document.get("annotations")
        if _first_has(images, "sentences") and _first_has(images, "filename"):
            return _read_karpathy(Collector(path, "image"), document["images"])
        if _first_has(annotations, "image_id"):
            return _read_coco(Collector(path, "annotation"), images or [], document["annotations"])
        if type(images) is int:  # a count, as in what `inspect --json` and `report --json` print
            raise NotAnnotationsError(f"{path}: this file holds no captions.")
    if layout := rows_of(document, guess):
        return read_objects(Collector(path, "entry"), *layout)
    return read_objects(Collector(path, "line"), [Row(line, document)], "JSON Lines")


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line that it starts on."""
    decoder = json.JSONDecoder(object_hook=_without_tokens, strict=False)
    line, previous, position = 1, 0, 0
    while True:
        while position < len(text) and (text[position].isspace() or text[position] == "\ufeff"):
            position += 1
        if position == len(text):
            return
        line += text.count("\n", previous, position)
        previous = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise UserError(f"{path}, line {error.lineno}: this is not valid JSON ({cause}).") from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {line}: this JSON is nested too deeply or holds a huge number.") from error
        yield line, value


def _without_tokens(value: dict[str, Any]) -> dict[str, Any]:
    """Drops Karpathy's token lists as they are parsed: they would be most of the memory."""
    if "tokens" in value and "raw" in value:
        del value["tokens"]
    return value


def _first_has(rows: object, key: str) -> bool:
    return isinstance(rows, list) and bool(rows) and isinstance(rows[0], dict) and key in rows[0]


def _field(collector: Collector, position: int, row: object, key: str) -> Any:
    if not isinstance(row, dict) or key not in row:
        raise collector.error(position, f"expected an object with the key '{key}'.")
    return row[key]


def _splits(collector: Collector, positions: Sequence[int], rows: Sequence[Any], taken: Collection[str]) -> list[str]:
    """Each object's split, from any key but the `taken` ones."""
    objects = [row if isinstance(row, dict) else {} for row in rows]
    keys = [key for key in dict.fromkeys(chain.from_iterable(objects)) if key not in taken]
    return row_splits(collector, positions, {key: [row.get(key) for row in objects] for key in keys})


def _with_splits(collector: Collector, rows: list[Any], *taken: str) -> Iterator[tuple[int, Any, str]]:
    positions = range(1, len(rows) + 1)
    return zip(positions, rows, _splits(collector, positions, rows, taken), strict=True)


def _read_karpathy(collector: Collector, images: list[Any]) -> Annotations:
    for position, image, split in _with_splits(collector, images, "filename", "filepath", "sentences"):
        name = _field(collector, position, image, "filename")
        captions = _field(collector, position, image, "sentences")
        if name and image.get("filepath"):
            name = f"{image['filepath']}/{name}"
        collector.add(position, name, captions, split, whole_number(image.get("cocoid")))
    return collector.finish("Karpathy JSON")


def _read_coco(collector: Collector, images: Any, annotations: list[Any]) -> Annotations:
    if "caption" not in annotations[0]:
        raise NotAnnotationsError(f"{collector.path}: its annotations have no 'caption'. Use COCO's captions file.")
    if not isinstance(images, list):
        raise UserError(f"{collector.path}: 'images' must be a list.")
    collector.unit = "image"
    names: dict[str, object] = {}
    for position, image, split in _with_splits(collector, images, "id", "file_name", "filename"):
        image_id = _field(collector, position, image, "id")
        name = image.get("file_name") or image.get("filename") or image_id
        if names.setdefault(normal_name(str(image_id)), name) != name:
            raise collector.error(position, f"two images have the id {quote(image_id)}.")
        collector.add(position, name, [], split, whole_number(image_id), alias=image_id)
    collector.unit = "annotation"
    for position, annotation, split in _with_splits(collector, annotations, "id", "image_id", "image", "caption"):
        image_id = _field(collector, position, annotation, "image_id")
        key = normal_name(str(image_id))
        if names and key not in names:
            raise collector.error(position, f"the image id {quote(image_id)} is not among the file's 'images'.")
        name = names.get(key) or annotation.get("image") or image_id
        caption = _field(collector, position, annotation, "caption")
        collector.add(position, name, FLAGGED if is_flagged(annotation) else caption, split, alias=image_id)
    return collector.finish("COCO JSON")


@functools.lru_cache(maxsize=64)
def _columns(keys: tuple[str, ...]) -> Columns | None:
    return find_columns(keys)


def _row_columns(collector: Collector, row: Row, is_first: bool) -> Columns:
    fields = row.fields
    if isinstance(fields, dict) and "messages" in fields and (images := images_in_turns(fields["messages"])):
        is_named = image_column([key for key in fields if key != "id"]) is not None
        fields.update({} if is_named else {"image": images})
    try:
        columns = _columns(tuple(fields)) if isinstance(fields, dict) else None
    except AmbiguousColumnsError as error:
        raise collector.error(row.position, str(error)) from error
    if columns is None:
        keys = [key for key in fields if key != GROUP_KEY] if isinstance(fields, dict) else None
        found = quote(fields) if keys is None else f"the keys {quote(keys)}"
        problem = collector.error(row.position, f"expected the keys 'image' and 'caption', but found {found}.")
        raise NotAnnotationsError(str(problem)) if is_first else problem
    return columns


def read_objects(collector: Collector, rows: list[Row], format_name: str) -> Annotations:
    layouts = [_row_columns(collector, row, row is rows[0]) for row in rows]
    if not rows:
        return collector.finish(format_name)
    collector.titles = tuple(rows[0].fields)
    taken = [collector.titles[index] for index in (layouts[0].image, *layouts[0].captions)]
    splits = _splits(collector, [row.position for row in rows], [row.fields for row in rows], taken)
    for row, columns, split in zip(rows, layouts, splits, strict=True):
        values = list(row.fields.values())
        alias = _text_id(row) if columns.image_id is None else values[columns.image_id]
        for index in columns.captions:
            captions = FLAGGED if is_flagged(row.fields) else values[index]
            collector.add(row.position, values[columns.image], captions, split, row.image_id, alias)
    return collector.finish(format_name)


def _text_id(row: Row) -> str | None:
    """A row's `id`, unless it is a number. A number may be just a row counter, and would match wrong predictions."""
    row_id = row.fields.get("id")
    return row_id if isinstance(row_id, str) and not row_id.isdecimal() else None
