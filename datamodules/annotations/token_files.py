"""Flickr's token files: `dog.jpg#0`, or `dog.jpg#en#0` with a language tag, and then the caption."""

import re

from datamodules.annotations.entries import IMAGE_SUFFIX, Annotations, Collector, quote

_TAG = r"#[A-Za-z][A-Za-z_-]{0,11}"
CAPTION_NUMBER = rf"(?:{_TAG})?#\d+(?:{_TAG})?"
# Without a suffix, the name needs a digit or a tag, or a title such as `Batch#1` would pass.
FIRST_TOKEN_LINE = re.compile(
    rf"\s*+(?:[^\t,;|]{{1,500}}{IMAGE_SUFFIX}|(?=[^\s#]{{0,500}}(?:\d|{_TAG}))[^\s,;|#]{{1,500}}){CAPTION_NUMBER}\s"
)
_TOKEN_LINE = re.compile(rf"\s*+([^\t]{{1,500}}?{CAPTION_NUMBER})(?:\s+(.*)|$)")
_NUMBERED_NAME = re.compile(rf"(.*?)({_TAG})?#\d+({_TAG})?")


def read_tokens(collector: Collector, text: str, first_line: int) -> Annotations:
    names = NumberedNames(collector)
    for number, line in enumerate(text.split("\n"), first_line):
        if token := _TOKEN_LINE.match(line):
            caption = (token[2] or "").strip()
            if "\t" in caption:
                raise collector.error(number, "found a tab after the caption. A token file has two columns.")
            collector.add(number, names.image(number, token[1]), _unquoted(caption))
        elif line.strip() and not line.startswith("#"):
            raise collector.error(number, f"expected 'image.jpg#0', a tab and a caption, but found {quote(line)}.")
    return collector.finish("Flickr tokens")


class NumberedNames:
    """Takes the caption's number and language off an image's name, and keeps one file to one language."""

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.tag = ""

    def image(self, position: int, name: str) -> str:
        match = _NUMBERED_NAME.fullmatch(name) if "#" in name else None
        if match is None:
            return name
        tag = match[2] or match[3] or self.tag
        if self.tag not in ("", tag):
            cause = f"found the tags {self.tag!r} and {tag!r}. Put each language in a file of its own."
            raise self.collector.error(position, cause)
        self.tag = tag
        return match[1]


def _unquoted(caption: str) -> str:
    """Undoes the quoting that a spreadsheet adds. Flickr's own quotes stand between spaces and stay."""
    quoted = re.fullmatch(r'"(?! )((?:[^"]++|"")*+)"', caption) if caption.startswith('"') else None
    return quoted[1].replace('""', '"') if quoted else caption
