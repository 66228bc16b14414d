"""The tokeniser against recorded tokens and, where Java is present, against the official one."""

import random
import shutil
import unicodedata

import pytest
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from captionrl.text.tokenizer import detokenize, is_unspaced, tokenize, tokenize_all

needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="the official tokeniser needs Java")

OFFICIAL = {
    "A man's T-shirt (red), size 3.5!": "a man 's t-shirt -lrb- red -rrb- size 3.5",
    "The dogs' owner can't and won't; he cannot.": "the dogs owner ca n't and wo n't he can not",
    "“She’s gonna jump” — at 5 o'clock…": "she 's gon na jump at 5 o'clock",
    "Mr. Lee on Main St. in the U.S., etc.": "mr. lee on main st. in the u.s. etc.",
    "Bus No. 5 says no.": "bus no. 5 says no",
    "At mass. In Mass. too": "at mass in mass. too",
    "$1,200.50, £3, 5¢, €2 and 10%": "$ 1,200.50 # 3 5 cents $ 2 and 10 %",
    "A 2 1/2 year-old with ½ a cake at 10:30": "a 2\xa01/2 year-old with 1/2 a cake at 10:30",
    "black/white and/or gray -- M&M's & more": "black/white and/or gray m&m 's & more",
    "rock 'n' roll of the '80s [live] {loud}": "rock 'n' roll of the '80s -lsb- live -rsb- -lcb- loud -rcb-",
    "a dog.A cat,a bird!!": "a dog.a cat a bird !!",
    "fish &amp; chips :) #lunch 😀": "fish & chips :-rrb- #lunch",
    "Un café naïve, Собака и ΓΑΤΟΣ": "un café naïve собака и γατος",
    "एक कुत्ता दौड़ रहा है।": "एक कुत्ता दौड़ रहा है ।",
    "...": "",
}

WORDS = "a A The dog Dog I b X s t n o d l y ll em cannot gonna is TV U St dr etc No Mass com www jpg é 1 12 555 90s"
SIGNS = [*"....,,'''--//\"()&:;!?$#%*+=_@[]<>`~\\{}’“”‘—…½°£€\xa0\t«\xad😀", "...", "--", "'s", "n't", "&amp;", "://"]


def official(texts):
    return PTBTokenizer().tokenize({0: [{"caption": text} for text in texts]})[0]


def awkward_texts(count):
    rng, words = random.Random(0), WORDS.split()

    def chunk():
        first = rng.randrange(2)
        return "".join(rng.choice((words, SIGNS)[(first + place) % 2]) for place in range(rng.randint(1, 5)))

    return [" ".join(chunk() for _ in range(rng.randint(1, 4))) for _ in range(count)]


@pytest.mark.parametrize(("text", "expected"), OFFICIAL.items())
def test_recorded_tokens(text, expected):
    assert " ".join(tokenize(text)) == expected
    assert tokenize_all([text]) == [tokenize(text)]


@needs_java
def test_equals_the_official_tokeniser_on_awkward_text():
    texts = [*OFFICIAL, *awkward_texts(5000), "the end"]
    ours = map(" ".join, tokenize_all(texts))
    assert [row for row in zip(texts, ours, official(texts), strict=True) if row[1] != row[2]] == []


def test_caching_by_chunk_changes_nothing():
    texts = [f"{text} end" for text in awkward_texts(1000)]
    assert tokenize_all(texts) == [tokenize(text) for text in texts]


def test_a_final_initial_depends_on_the_next_caption_as_it_does_officially():
    tokens = tokenize_all(["The letter B.", "A dog.", "The letter B.", "Two dogs."])
    assert (tokens[0][-1], tokens[2][-1]) == ("b", "b.")
    assert tokenize("The letter B.") == tokens[0]


@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n", "\v", "\f", "\x85", "\u2028", "\u2029"])
def test_a_line_break_is_a_space(line_break):
    texts = [f"a dog{line_break}runs", f"2{line_break[0]}1/2", "a cat"]
    assert tokenize_all(texts) == [["a", "dog", "runs"], ["2\xa01/2"], ["a", "cat"]]


@pytest.mark.parametrize("text", ["ನಾಯಿ ಓಡುತ್ತಿದೆ", "බල්ලා දුවනවා", "ଏକ କୁକୁର", "ဆွေး ခွေး", "𠮷野家 𞤀𞤣".lower()])
def test_words_stay_whole_in_scripts_that_the_official_tokeniser_breaks(text):
    assert tokenize(text) == text.split()


@pytest.mark.parametrize(
    "text",
    [
        "a man's t-shirt (red) size 3.5",
        "they're sure it isn't $5 or 10% [sic]",
        "he cannot eat 2 1/2 M&M's",
        "a dog (the man's) sits on main st. at 5 o'clock",
        "",
    ],
)
def test_detokenize_writes_what_a_person_would(text):
    assert detokenize(tokenize(text)) == text


def test_detokenize_reads_back_as_the_same_tokens():
    rng = random.Random(0)
    phrases = ["dog", "man 's", "is n't", "can not", "-lrb-", "-rrb-", "$", "5", "%", "&", "st.", "m&m", "t-shirt", "#"]
    for _ in range(300):
        tokens = " ".join(rng.choices(phrases, k=6)).split()
        assert tokenize(detokenize(tokens)) == tokens


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["一只狗在草地上奔跑。", "两个孩子在踢足球"], True),
        (["黑狗", "白猫"], True),
        (["犬が芝生の上を走っている"], True),
        (["สุนัขสีดำกำลังวิ่ง อยู่บนสนามหญ้า"], True),
        (["一个男人拿着 iPhone 在街道上拍照"], True),
        (["一只 狗 在 草地 上 奔跑 。"], False),
        (["สุนัข สี ดำ กำลัง วิ่ง"], False),
        (["개가 잔디밭에서 뛰고 있다"], False),
        (["a sign that says 出口", "a dog runs"], False),
        ([], False),
    ],
)
def test_is_unspaced(texts, expected):
    assert is_unspaced(texts) is expected


def test_by_character_keeps_marks_and_other_scripts_together():
    texts = ["穿Nike鞋的2个人。", "น้ำวิ่ง"]
    tokens = tokenize_all(texts, by_character=True)
    assert tokens == [["穿", "nike", "鞋", "的", "2", "个", "人", "。"], ["น้", "ำ", "วิ่", "ง"]]
    assert [detokenize(caption, by_character=True) for caption in tokens] == [text.lower() for text in texts]


@pytest.mark.parametrize("text", ["un café", "개가 뛴다", "chó chạy", "がっこう"])
def test_both_unicode_forms_give_the_composed_tokens(text):
    decomposed = unicodedata.normalize("NFD", text)
    assert tokenize(decomposed) == tokenize_all([decomposed])[0] == text.split()
    assert tokenize_all([decomposed], by_character=True) == tokenize_all([text], by_character=True)
