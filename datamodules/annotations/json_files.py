"""Karpathy's, COCO's and BLIP's JSON, and JSON or JSON Lines with an image and a caption in each object."""

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from captionrl.images import is_image_name
from datamodules.annotations.columns import AmbiguousColumnsError, Columns, find_columns
from datamodules.annotations.entries import (
    Annotations,
    Collector,
    NotAnnotationsError,
    normal_name,
    quote,
    read_text,
    whole_number,
)


def read_json(path: Path) -> Annotations:
    """Goes by the content, since JSON Lines are often saved as `.json` and the other way round."""
    text = read_text(path)
    if not text or text.isspace():
        raise NotAnnotationsError(f"{path}: this file is empty.")
    values = list(_values(path, text))
    if len(values) > 1:
        return _read_rows(Collector(path, "line"), values, "JSON Lines")
    document = values[0][1]
    if isinstance(document, list):
        return _read_rows(Collector(path, "entry"), enumerate(document, 1), "JSON list")
    if not isinstance(document, dict):
        raise NotAnnotationsError(f"{path}: expected a JSON list or object of images and captions.")

    images, annotations = document.get("images"), document.get("annotations")
    if _first_has(images, "sentences") and _first_has(images, "filename"):
        return _read_karpathy(Collector(path, "image"), document["images"])
    if _first_has(annotations, "image_id"):
        return _read_coco(Collector(path, "annotation"), images or [], document["annotations"])
    if document and all(is_image_name(key.strip()) or key.isdecimal() for key in document):
        return _read_mapping(Collector(path, "entry"), document)
    for rows in (annotations, images, document.get("data")):
        if isinstance(rows, list):
            return _read_rows(Collector(path, "entry"), enumerate(rows, 1), "JSON list")
    return _read_rows(Collector(path, "line"), values, "JSON Lines")


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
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


def _texts(captions: object) -> list[object]:
    return [_text(item) for item in captions] if isinstance(captions, list) else [_text(captions)]


def _text(caption: object) -> object:
    """A caption's text, whether it stands alone or in an object."""
    if isinstance(caption, dict):
        for key in ("raw", "caption", "text"):
            if key in caption:
                return caption[key]
        if isinstance(caption.get("tokens"), list):
            return " ".join(map(str, caption["tokens"]))
    return caption


def _read_karpathy(collector: Collector, images: list[Any]) -> Annotations:
    for position, image in enumerate(images, 1):
        name = _field(collector, position, image, "filename")
        captions = _texts(_field(collector, position, image, "sentences"))
        if name and image.get("filepath"):
            name = f"{image['filepath']}/{name}"
        collector.add(position, name, captions, image.get("split"), whole_number(image.get("cocoid")))
    return collector.finish("Karpathy JSON")


def _read_coco(collector: Collector, images: Any, annotations: list[Any]) -> Annotations:
    if "caption" not in annotations[0]:
        raise NotAnnotationsError(f"{collector.path}: its annotations have no 'caption'. Use COCO's captions file.")
    if not isinstance(images, list):
        raise UserError(f"{collector.path}: 'images' must be a list.")
    collector.unit = "image"
    names: dict[str, object] = {}
    for position, image in enumerate(images, 1):
        image_id = _field(collector, position, image, "id")
        name = image.get("file_name") or image.get("filename") or image_id
        if names.setdefault(normal_name(str(image_id)), name) != name:
            raise collector.error(position, f"two images have the id {quote(image_id)}.")
        collector.add(position, name, [], image.get("split"), whole_number(image_id))
    collector.unit = "annotation"
    for position, annotation in enumerate(annotations, 1):
        image_id = _field(collector, position, annotation, "image_id")
        key = normal_name(str(image_id))
        if names and key not in names:
            raise collector.error(position, f"the image id {quote(image_id)} is not among the file's 'images'.")
        name = names.get(key) or annotation.get("image") or image_id
        collector.add(position, name, _field(collector, position, annotation, "caption"))
    return collector.finish("COCO JSON")


def _read_mapping(collector: Collector, captions_by_image: dict[str, Any]) -> Annotations:
    for position, (name, captions) in enumerate(captions_by_image.items(), 1):
        collector.add(position, name, _texts(captions))
    return collector.finish("JSON object of captions by image")


@functools.lru_cache(maxsize=64)
def _columns(keys: tuple[str, ...]) -> Columns | None:
    return find_columns(keys)


def _read_rows(collector: Collector, rows: Iterable[tuple[int, Any]], format_name: str) -> Annotations:
    for position, row in rows:
        try:
            columns = _columns(tuple(row)) if isinstance(row, dict) else None
        except AmbiguousColumnsError as error:
            raise collector.error(position, str(error)) from error
        if columns is None:
            found = f"the keys {quote(list(row))}" if isinstance(row, dict) else quote(row)
            problem = collector.error(position, f"expected the keys 'image' and 'caption', but found {found}.")
            raise problem if collector.entries else NotAnnotationsError(str(problem))
        values = list(row.values())
        captions = [text for place in columns.captions for text in _texts(values[place])]
        collector.add(
            position, values[columns.image], captions, None if columns.split is None else values[columns.split]
        )
    return collector.finish(format_name)
