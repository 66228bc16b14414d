"""What a cell or value may hold besides plain text: lists, blanks, markers, flags and chat turns."""

import csv
import io

import pytest

from captionrl.errors import UserError
from datamodules.annotations import read_annotations


@pytest.fixture
def read_cells(write):
    def read(*cells):
        text = io.StringIO()
        csv.writer(text).writerows([("image", "caption"), *((f"{n}.jpg", cell) for n, cell in enumerate(cells))])
        return read_annotations(write("c.csv", text.getvalue()))

    return read


def captions(annotations):
    return [caption for entry in annotations.entries for caption in entry.captions]


@pytest.mark.parametrize(
    "cell",
    [
        """['A dog, wet'\n "A man's hat"]""",
        """['A dog, wet' None "A man's hat" nan]""",
        """('A dog, wet', "A man's hat")""",
        """['A dog, wet', None, 'A man\\'s hat', <NA>]""",
        """["A dog, wet", null, "A man's hat"]""",
        """array(['A dog, wet', "A man's hat"],\n      dtype=object)""",
        """[np.str_('A dog, wet'), np.str_("A man's hat")]""",
        """c("A dog, wet", "A man's hat")""",
        """{"A dog, wet","A man's hat"}""",
        """[{'raw': 'A dog, wet'}, {'raw': "A man's hat"}]""",
    ],
)
def test_a_list_in_a_cell(read_cells, write, cell):
    assert captions(read_cells(cell)) == ["A dog, wet", "A man's hat"]
    assert captions(read_annotations(write("c.json", {"a.jpg": cell}))) == ["A dog, wet", "A man's hat"]


def test_a_list_that_numpy_cut_short(read_cells):
    with pytest.raises(UserError, match="line 2: the list of captions was cut short"):
        read_cells("['a' 'b' ... 'z']")


@pytest.mark.parametrize(
    "text",
    [
        "[a dog]",
        '("Stop")',
        "(left, right)",
        "A dog (wet)",
        "[...]",
        "Start of a race at its end",
        "None of us",
        "#dog",
    ],
)
def test_captions_that_only_look_special_stay(read_cells, text):
    read = read_cells(text, "A cat")
    assert (captions(read), read.notices) == ([text, "A cat"], [])


@pytest.mark.parametrize("blank", ["#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "<NA>", "NaT", "\\N", "-", "[]", "[None]"])
def test_marks_for_no_value(read_cells, blank):
    read = read_cells("A dog", blank)
    assert captions(read) == ["A dog"]
    assert read.notices[0] == "Skipped 1 empty caption in c.csv, first at line 3."


def test_a_spreadsheets_error_in_place_of_the_image_is_no_comment(write):
    with pytest.raises(UserError, match="line 3: the image's name is empty"):
        read_annotations(write("c.csv", "image,caption\na.jpg,A dog\n#REF!,A cat\n"))


@pytest.mark.parametrize(
    "form",
    ["<start> {} <end>", "startseq {} endseq", "<SOS>{}<EOS> <pad> <pad>", "[CLS] {} [SEP]", "<s> {} </s>",
     "{}<|endoftext|>", "start {} end", "ssss {} eeee"],
)  # fmt: skip
def test_markers_are_removed(read_cells, form):
    read = read_cells(form.format("A dog ."), form.format("The end"))
    assert captions(read) == ["A dog .", "The end"]
    assert read.notices == ["Removed start and end markers from 2 captions in c.csv, first at line 2."]


@pytest.mark.parametrize("form", ["<start> {} <end>", "start {} end"])
def test_markers_in_text_files_beside_the_images(write, root, form):
    for name in "ab":
        write(f"{name}.jpg")
        write(f"{name}.txt", form.format("A dog"))
    read = read_annotations(root)
    assert (captions(read), read.notices) == (["A dog"] * 2, ["Removed start and end markers from 2 captions."])


GOOD, BAD = {"caption": "A dog", "is_rejected": False}, {"caption": "Buy now", "is_precanned": True}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.json", {"annotations": [{"image_id": 1, **GOOD}, {"image_id": 1, **BAD}]}),
        ("c.json", [{"image": "a.jpg", **GOOD}, {"image": "a.jpg", **BAD}]),
        ("c.json", {"a.jpg": [GOOD, BAD]}),
        ("c.csv", "image,caption,Is Rejected\na.jpg,A dog,FALSE\na.jpg,Buy now,TRUE\n"),
    ],
)
def test_flagged_captions_are_skipped(write, name, content):
    read = read_annotations(write(name, content))
    assert captions(read) == ["A dog"]
    assert read.notices[0].startswith(f"Skipped 1 caption that the data flags as unusable in {name}")


ASKED = {"role": "user", "content": [{"type": "image", "image": "a.jpg"}, {"type": "text", "text": "Describe it."}]}
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "A dog"}]}


@pytest.mark.parametrize(
    "row",
    [
        {"image": "a.jpg", "conversations": [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": "A dog"}]},
        {"images": ["a.jpg"], "messages": [{"role": "system", "content": "Be brief."}, ANSWER | {"content": "A dog"}]},
        {"id": "c0", "messages": [ASKED, ANSWER]},
    ],
)
def test_the_assistants_turn_is_the_caption(write, row):
    (entry,) = read_annotations(write("c.json", [row])).entries
    assert (entry.name, entry.captions) == ("a.jpg", ["A dog"])


def test_a_longer_conversation_is_no_caption(write):
    with pytest.raises(UserError, match="entry 1: the conversation has 2 answers"):
        read_annotations(write("c.json", [{"messages": [ASKED, ANSWER, ASKED, ANSWER]}]))
