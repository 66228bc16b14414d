"""Ways in which a file gets damaged."""

import random


def rewrite(path, contents):
    """Repeated until the ctime moves, which a coarse clock may not do at once."""
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:
        path.write_bytes(contents)


def edit(change):
    return lambda path: rewrite(path, change(path.read_bytes()))


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


DAMAGES = {
    "zeroed": edit(lambda data: bytes(len(data))),
    "half-zeroed": edit(lambda data: data[: len(data) // 2].ljust(len(data), b"\0")),
    "overwritten": edit(lambda data: random.Random(0).randbytes(len(data))),
    "one-bit": edit(flip_a_bit),
    "cut-short": edit(lambda data: data[: len(data) // 2]),
    "emptied": edit(lambda data: b""),
    "deleted": lambda path: path.unlink(),
}
