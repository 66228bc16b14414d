"""Which columns of a table, or keys of JSON objects, give the split. Their values decide more than their names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from datamodules.annotations.captions import is_blank, truth
from datamodules.annotations.columns import plain_name
from datamodules.annotations.entries import SPLIT_WORDS, Collector, quote, split_of

type Column = Sequence[object]

_SPLIT_WORD = "|".join(SPLIT_WORDS)
_SPLIT_TITLE = re.compile(r".*(split|partition|fold$|set$|setname$|phase$).*")
# These columns hold splits even as numbers, though we cannot tell which number is which.
_ALWAYS_SPLIT = ("split", "partition")
_UNCLEAR_SPLITS = ("eval", "evaluation", "holdout", "heldout", "trainval")
_VARIED_SPLIT = re.compile(rf"({_SPLIT_WORD})(\d+|[\W_].*|[ab])", re.IGNORECASE)  # val2014, test-dev, testA
_SPLIT_FLAG = re.compile(rf"(is|in|for)?({_SPLIT_WORD})(set|split|image|img)?")
_MOST_SPLIT_SPELLINGS = 50


def is_split_title(title: str) -> bool:
    return bool(_SPLIT_TITLE.fullmatch(plain_name(title)))


def row_splits(collector: Collector, positions: Sequence[int], columns: Mapping[str, Column]) -> list[str]:
    """Each row's split, or "" for none. `columns` are those that hold neither the image nor its captions."""
    titles = [title for title, values in columns.items() if _holds_splits(title, values)]
    titles = titles or [title for title, values in columns.items() if _resembles_splits(title, values)]
    splits = [""] * len(positions)
    for title in titles:
        for row, value in enumerate(columns[title]):
            if is_blank(value):
                continue
            split = split_of(value)
            if not split:
                cause = f"the split is {quote(value)} in {quote(title)}; write train, val or test."
                raise collector.error(positions[row], cause)
            if splits[row] not in ("", split):
                raise collector.error(positions[row], _disagreement(titles[0], title))
            splits[row] = split
    flags = _flags(collector, positions, columns, has_names=bool(titles))
    if titles:
        for title, split in flags.items():
            for position, named, value in zip(positions, splits, columns[title], strict=True):
                if named and truth(value) not in (None, named == split):
                    raise collector.error(position, _disagreement(titles[0], title))
    elif flags:
        splits = [_flagged_split(collector, position, row, flags, columns) for row, position in enumerate(positions)]
    collector.split_titles += titles or flags
    return splits


def _disagreement(first: str, second: str) -> str:
    return f"{quote(first)} and {quote(second)} give different splits. Remove the one that you do not mean."


def _value_counts(values: Column) -> Counter[str]:
    written = Counter(value for value in values if isinstance(value, str))
    words: Counter[str] = Counter()
    for value, number in written.items() if len(written) <= _MOST_SPLIT_SPELLINGS else ():
        if not is_blank(value):
            words[value.strip().lower()] += number
    return words


def _holds_splits(title: str, values: Column) -> bool:
    words = _value_counts(values)
    splits = set(map(split_of, words)) - {""}
    if not splits or is_split_title(title):
        return bool(splits)
    # "train" may mean the vehicle, and "valid" may mean that the row passed a check.
    if words.keys() in ({"train"}, {"valid"}):
        return False
    # A few other values among split names are probably typos. Still treat it as the split column, so that they are
    # reported.
    unclear = words.keys() & _UNCLEAR_SPLITS
    named = sum(number for word, number in words.items() if split_of(word) or word in unclear)
    return named == words.total() or (len(splits | unclear) > 1 and 2 * named > words.total())


def _resembles_splits(title: str, values: Column) -> bool:
    """Whether a column without split names still looks like the split, so that ignoring it could leak test images."""
    if plain_name(title) in _ALWAYS_SPLIT:
        return not all(map(is_blank, values))
    words = _value_counts(values) if is_split_title(title) else ()
    return len(words) > 1 and all(_VARIED_SPLIT.fullmatch(word) or word in _UNCLEAR_SPLITS for word in words)


def _flags(
    collector: Collector, positions: Sequence[int], columns: Mapping[str, Column], has_names: bool
) -> dict[str, str]:
    """The split that each yes-or-no column such as `is_test` stands for."""
    flags = {}
    for title, values in columns.items():
        match = _SPLIT_FLAG.fullmatch(plain_name(title))
        if match is None or all(map(is_blank, values)):
            continue
        invalid_row = next(
            (row for row, value in enumerate(values) if truth(value) is None and not is_blank(value)), None
        )
        if invalid_row is None:
            flags[title] = SPLIT_WORDS[match[2]]
        elif match[1] == "is" and not has_names:
            raise collector.error(
                positions[invalid_row], f"{quote(title)} is {quote(values[invalid_row])}; write true or false."
            )
    if len(flags) == 1:
        (title,) = flags
        if plain_name(title) == "train":  # probably an object class, like `car` or `bus`
            return {}
        if plain_name(title) in ("valid", "isvalid"):
            if has_names or len(set(map(truth, columns[title]))) == 1:
                return {}
            raise collector.error(
                positions[0],
                f"{quote(title)} could mark validation images or usable rows. "
                "Rename it to 'is_val' for the first, or remove it and the unusable rows.",
            )
    return flags if any(truth(value) for title in flags for value in columns[title]) else {}


def _flagged_split(
    collector: Collector, position: int, row: int, flags: Mapping[str, str], columns: Mapping[str, Column]
) -> str:
    true_flags = [title for title in flags if truth(columns[title][row])]
    if len({flags[title] for title in true_flags}) > 1:
        raise collector.error(position, _disagreement(true_flags[0], true_flags[1]))
    if true_flags:
        return flags[true_flags[0]]
    # A row with no true flag goes to the first of train, test and val that has no flag column.
    return next((split for split in ("train", "test", "val") if split not in flags.values()), "")
