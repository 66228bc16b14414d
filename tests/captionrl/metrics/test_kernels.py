"""The tensor kernels against pycocoevalcap, on random ids."""

import random

import pytest
import torch
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from captionrl.metrics.bleu import sentence_bleu
from captionrl.metrics.cider import IdfTable, cider_d
from captionrl.metrics.rouge import rouge_l


def padded(captions, width=None):
    width = max(map(len, captions)) if width is None else width
    return torch.tensor([caption + [0] * (width - len(caption)) for caption in captions], dtype=torch.int64)


def stacked(references):
    slots, width = max(map(len, references)), max(len(caption) for captions in references for caption in captions)
    return torch.stack([padded(captions + [[]] * (slots - len(captions)), width) for captions in references])


def table_of(references):
    captions = [caption for captions in references for caption in captions]
    return IdfTable.from_references(
        torch.tensor([word for caption in captions for word in caption]),
        torch.tensor([len(caption) for caption in captions]),
        torch.tensor([image for image, captions in enumerate(references) for _ in captions]),
    )


def random_corpus(seed, words, longest, images=12):
    rng = random.Random(seed)
    references = [
        [rng.choices(words[:-1], k=rng.randint(1, longest)) for _ in range(rng.randint(1, 7))] for _ in range(images)
    ]
    candidates = [rng.choices(words, k=rng.randint(0, longest)) for _ in references]  # the last word is unseen
    candidates[0], candidates[1] = [], references[1][0]
    return candidates, references


def official(scorer, candidates, references):
    def texts(captions):
        return [" ".join(map(str, caption)) for caption in captions]

    gts = {image: texts(captions) for image, captions in enumerate(references)}
    return torch.tensor(scorer.compute_score(gts, {image: texts([c]) for image, c in enumerate(candidates)})[1]).float()


@pytest.mark.parametrize(
    ("words", "longest", "images"),
    [
        ([1, 2, 3, 4], 12, 12),
        (list(range(1, 30)), 25, 40),
        ([1, 2, 3, 4, 5, 6], 2, 12),
        ([5, 5 + 2**16, 5 + 2**32, 5 + 2**48, 2**62, 2**62 + 1], 9, 12),
    ],
    ids=["repeats", "ordinary", "shorter than an n-gram", "huge ids"],
)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("as_array", [torch.asarray, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_kernels_equal_pycocoevalcap(words, longest, images, seed, as_array):
    candidates, references = random_corpus(seed, words, longest, images)
    image = torch.randint(images, (3 * images,), generator=torch.Generator().manual_seed(seed))
    batch = [as_array(part) for part in (padded(candidates)[image], image, stacked(references))]

    found = cider_d(*batch, table_of(references)), sentence_bleu(*batch).T, rouge_l(*batch)
    for scores, scorer in zip(found, (Cider(), Bleu(), Rouge()), strict=True):
        torch.testing.assert_close(torch.asarray(scores).float(), official(scorer, candidates, references)[..., image])


def test_counts_above_255_do_not_wrap():
    candidates, references = [[1] * 300, [2, 3]], [[[1] * 280], [[2, 4]]]
    batch = padded(candidates), torch.arange(2), stacked(references)
    torch.testing.assert_close(sentence_bleu(*batch), official(Bleu(), candidates, references).T)
    torch.testing.assert_close(rouge_l(*batch), official(Rouge(), candidates, references))


def test_candidates_without_any_column_score_zero():
    _, references = random_corpus(0, [1, 2, 3], 5)
    batch = torch.zeros((2, 0), dtype=torch.int64), torch.arange(2), stacked(references)
    assert cider_d(*batch, table_of(references)).tolist() == rouge_l(*batch).tolist() == [0, 0]
    assert not sentence_bleu(*batch).any()


@pytest.mark.parametrize(("end", "expected"), [("", [8.4592, 8.2042]), (" <eos>", [7.3643, 7.5923])])
def test_a_fragment_beats_the_whole_caption_unless_eos_counts(end, expected):
    vocabulary = {}

    def ids(text):
        return [vocabulary.setdefault(word, len(vocabulary) + 1) for word in (text + end).split()]

    references = [
        [ids("a dog on a bed with a toy"), ids("a dog on a bed with a ball"), ids("a dog on a bed")],
        [ids("a man rides a horse")],
        [ids("two cats sleep indoors")],
    ]
    candidates = padded([ids("a dog on a bed with a"), ids("a dog on a bed with a toy")])
    scores = cider_d(candidates, torch.tensor([0, 0]), stacked(references[:1]), table_of(references))
    assert scores.tolist() == pytest.approx(expected, abs=1e-4)


def test_half_precision_changes_nothing():
    candidates, references = random_corpus(0, list(range(1, 9)), 12)
    batch, table = (padded(candidates), torch.arange(12), stacked(references)), table_of(references)
    expected = cider_d(*batch, table), sentence_bleu(*batch), rouge_l(*batch)
    with torch.autocast("cpu", torch.bfloat16):
        found = cider_d(*batch, table), sentence_bleu(*batch), rouge_l(*batch)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_kernels_never_read_a_value_back_from_the_device():
    # Meta tensors have no values, so anything that would wait for a GPU raises.
    candidates, references = random_corpus(0, list(range(1, 9)), 12)
    batch = [tensor.to("meta") for tensor in (padded(candidates), torch.arange(12), stacked(references))]
    scores = cider_d(*batch, table_of(references)), sentence_bleu(*batch), rouge_l(*batch)
    assert [tuple(score.shape) for score in scores] == [(12,), (12, 4), (12,)]
