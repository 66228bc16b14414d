"""Generated data with COCO's vocabulary size and caption lengths, and ready features of the bottom-up shape.

Each position in a caption has words of its own. A model then learns when to stop in a few dozen steps, whereas an
untrained one never stops, which would hide the cost of padding.
"""

import json
from itertools import product
from pathlib import Path

import numpy as np

WORDS = 9_486  # with UNK, the peer's 9,487
REGIONS, CHANNELS = 36, 2048
SPLITS = {"train": 1024, "val": 128, "test": 128}
LONGEST = 16


def made_up_words(count: int) -> list[str]:
    syllables = ["".join(pair) for pair in product("bdfgklmnprst", "aiu")]
    return ["".join(parts) for parts in product(syllables, repeat=3)][:count]


def write_workload(folder: Path) -> None:
    rng, images = np.random.default_rng(0), sum(SPLITS.values())
    lengths = np.minimum(8 + rng.negative_binomial(2, 0.44, images * 5), LONGEST)  # a mean of 10.5
    training = SPLITS["train"] * 5
    reached = (lengths[:training, None] > np.arange(LONGEST)).sum(0)
    shares = np.split(made_up_words(WORDS), (WORDS * reached.cumsum() / reached.sum()).astype(int)[:-1])
    table = np.empty((len(lengths), LONGEST), object)
    for position, words in enumerate(shares):
        table[:, position] = words[(rng.zipf(1.6, len(lengths)) - 1) % len(words)]
        long_enough = np.flatnonzero(lengths[:training] > position)
        table[rng.choice(long_enough, len(words), replace=False), position] = words  # each occurs at least once
    captions = (" ".join(row[:length]) for row, length in zip(table, lengths, strict=True))

    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for number, split in enumerate(split for split, count in SPLITS.items() for _ in range(count)):
        np.save(folder / f"{number}.npy", rng.standard_normal((REGIONS, CHANNELS)).clip(0).astype(np.float16))
        sentences = [{"raw": next(captions)} for _ in range(5)]
        entries.append({"filename": f"{number}.jpg", "cocoid": number, "split": split, "sentences": sentences})
    (folder / "dataset_coco.json").write_text(json.dumps({"images": entries, "dataset": "coco"}))
