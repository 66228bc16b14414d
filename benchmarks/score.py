"""Time scoring beside pycocoevalcap, which needs Java for its tokeniser. Takes about a minute.

    python benchmarks/score.py PREDICTIONS REFERENCES

Both sides tokenise and compute BLEU, ROUGE-L and CIDEr-D. Times are wall-clock, and the best of `--repeats`.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

lazy import torch
lazy from pycocoevalcap.bleu.bleu import Bleu
lazy from pycocoevalcap.cider.cider import Cider
lazy from pycocoevalcap.cider.cider_scorer import CiderScorer
lazy from pycocoevalcap.rouge.rouge import Rouge
lazy from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

lazy from captionrl.metrics import score_captions
lazy from captionrl.metrics.cider import IdfTable, cider_d
lazy from captionrl.text.tokenizer import tokenize_all
lazy from datamodules.annotations import read_references
lazy from experiments.evaluation.predictions import captions_by_id

Captions = tuple[list[str], list[list[str]]]


def official_scores(predictions: list[str], references: list[list[str]]) -> dict[str, float]:
    gts = PTBTokenizer().tokenize({i: [{"caption": text} for text in texts] for i, texts in enumerate(references)})
    res = PTBTokenizer().tokenize({i: [{"caption": text}] for i, text in enumerate(predictions)})
    with redirect_stdout(sys.stderr):
        scores = {f"BLEU-{order}": value for order, value in enumerate(Bleu().compute_score(gts, res)[0], 1)}
    return scores | {"ROUGE-L": Rouge().compute_score(gts, res)[0], "CIDEr": Cider().compute_score(gts, res)[0]}


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def report(case: str, ours: float, official: float, unit: str) -> None:
    print(f"| {case} | {ours:.2f} {unit} | {official:.2f} {unit} | {official / ours:.1f}x |", flush=True)


def read_captions(predictions: Path, references: Path) -> Captions:
    records = read_references(references)
    captions = captions_by_id(predictions, records)
    records = [record for record in records if record.id in captions]
    return [captions[record.id] for record in records], [record.captions for record in records]


def enlarged(captions: Captions, times: int) -> Captions:
    """More images, whose words are shuffled so that the n-grams are new ones."""
    rng = random.Random(0)

    def shuffled(text: str) -> str:
        words = text.split()
        return " ".join(rng.sample(words, len(words)))

    predictions, references = captions
    return list(map(shuffled, predictions * times)), [list(map(shuffled, texts)) for texts in references * times]


def time_reward(captions: Captions, repeats: int) -> None:
    """One RL step's rewards: five samples for each of 32 images, with the IDF table made beforehand."""
    predictions = tokenize_all(captions[0][:160])
    references = [tokenize_all((texts * 5)[:5]) for texts in captions[1]]
    flat = [tokens for texts in references for tokens in texts]
    vocabulary: dict[str, int] = {}

    def ids(tokens: list[str]) -> list[int]:
        return [vocabulary.setdefault(token, len(vocabulary) + 1) for token in tokens]

    def padded(rows: list[list[str]], width: int) -> torch.Tensor:
        return torch.tensor([(ids(tokens) + [0] * width)[:width] for tokens in rows])

    words = torch.tensor([word for tokens in flat for word in ids(tokens)])
    table = IdfTable.from_references(words, torch.tensor(list(map(len, flat))), torch.arange(len(flat)) // 5)
    batch = padded(predictions, 20), torch.arange(160) // 5, padded(flat[:160], 25).view(32, 5, 25)

    def python_scorer(with_table: CiderScorer) -> None:
        scorer = CiderScorer()
        scorer.document_frequency = with_table.document_frequency
        for index, tokens in enumerate(predictions):
            scorer += " ".join(tokens[:20]), [" ".join(reference[:25]) for reference in references[index // 5]]
        scorer.compute_cider()

    counted = CiderScorer()
    for texts in references:
        counted += None, list(map(" ".join, texts))
    counted.compute_doc_freq()
    ours = best_seconds(lambda: cider_d(*batch, table), 10 * repeats)
    report(
        "CIDEr-D reward, 160 captions", 1e3 * ours, 1e3 * best_seconds(lambda: python_scorer(counted), repeats), "ms"
    )


def measure_one_size(captions: Captions) -> None:
    def peak_megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    score_captions(captions[0][:10], captions[1][:10])
    before = peak_megabytes()
    seconds = best_seconds(lambda: score_captions(*captions), 2)
    print(f"{len(captions[0]):,} images: {seconds:.2f} s, {peak_megabytes() - before:.0f} MB above the idle process")


def compare(predictions: Path, references: Path, repeats: int, folder: Path) -> None:
    captions = read_captions(predictions, references)
    plain = folder / "captions.json"
    # A child's peak memory starts from its parent's, so these run while this process is still small.
    for times in (1, 10):
        plain.write_text(json.dumps(enlarged(captions, times)))
        print(run(sys.executable, __file__, "--one-size", plain), end="", flush=True)

    print(f"\n| {len(captions[0]):,} images | captionrl | pycocoevalcap | speed-up |\n|---|---|---|---|")
    plain.write_text(json.dumps(captions))
    command = Path(sys.executable).with_name("captionrl"), "score", predictions, references, "--json"
    official_command = sys.executable, __file__, "--official", plain
    report(
        "whole command",
        best_seconds(lambda: run(*command), repeats),
        best_seconds(lambda: run(*official_command), repeats),
        "s",
    )

    ours: dict[str, float] = {}
    official: dict[str, float] = {}
    our_seconds = best_seconds(lambda: ours.update(score_captions(*captions).corpus), repeats + 1)
    official_seconds = best_seconds(lambda: official.update(official_scores(*captions)), repeats)
    report("running process", our_seconds, official_seconds, "s")
    time_reward(captions, repeats)
    print(f"\nLargest difference in a score: {max(abs(ours[name] - value) for name, value in official.items()):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="PREDICTIONS REFERENCES")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--official", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--one-size", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.official:
        print(json.dumps(official_scores(*json.loads(arguments.official.read_bytes()))))
    elif arguments.one_size:
        measure_one_size(json.loads(arguments.one_size.read_bytes()))
    elif len(arguments.files) == 2:
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments.files[0], arguments.files[1], arguments.repeats, Path(folder))
    else:
        parser.error("give a results file and its references")


if __name__ == "__main__":
    main()
