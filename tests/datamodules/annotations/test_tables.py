import pytest

from captionrl.errors import UserError
from datamodules.annotations import entries, read_annotations, read_references

CLEAN = {"img/a.jpg": ["A dog, running.", 'A sign says "stop"'], "img/b.jpg": ["Un café"]}
ROWS = 'img/a.jpg,"A dog, running."\nimg/a.jpg,"A sign says ""stop"""\nimg/b.jpg,Un café\n'
TABBED = 'img/a.jpg\tA dog, running.\nimg/a.jpg\tA sign says "stop"\nimg/b.jpg\tUn café\n'
TABLE = "image,caption\n" + ROWS
FORMS = {
    "clean": TABLE,
    "byte-order mark and CRLF": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "semicolons": "sep=;\nimage;caption\n" + TABBED.replace("\t", ";"),
    "tabs": "image\tcaption\n" + TABBED,
    "header case and spaces": ' File Name , "CAPTION" \n' + ROWS,
    "title and empty rows": "Our photos, March\n,\n\nimage,caption\n\n" + ROWS + ",\n \n",
    "comments": "# exported, unchecked\n" + TABLE + "# the end, at last\n",
    "Windows paths": TABLE.replace("img/", ".\\img\\"),
    "no header": ROWS,
    "unquoted comma": "image,caption\n" + TABBED.replace("\t", ","),
    "spaces round quotes": TABLE.replace(',"A dog, running."', ' , "A dog, running." '),
    "no-break spaces": TABLE.replace("A dog", "A\xa0dog"),
    "joined files": TABLE.replace("img/b", "\ufeffimage,caption\nimg/b"),
    "other columns": ',"size (w, h)",caption,image\n0,1,"A dog, running.",img/a.jpg\n'
    '1,1,A sign says "stop",img/a.jpg\n2,1,Un café,img/b.jpg',
    "numbered columns": 'image;caption_1;caption_2\nimg/a.jpg;A dog, running.;A sign says "stop"\nimg/b.jpg;Un café;\n',
    "lists": "image\tcaptions\nimg/a.jpg\t['A dog, running.', 'A sign says \"stop\"']\nimg/b.jpg\t[\"Un café\"]\n",
    "tokens": TABBED.replace("\t", "#0\t"),
}


def captions(path):
    return {record.id: record.captions for record in read_references(path)}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(write, form):
    assert captions(write("captions.csv", FORMS[form])) == CLEAN


def test_kaggle_row_without_its_second_bar(write):
    text = "image_name| comment_number| comment\nx.jpg| 3| 2 cats , asleep .\nx.jpg| 4   A cat naps .\n"
    assert captions(write("results.csv", text)) == {"x.jpg": ["2 cats , asleep .", "A cat naps ."]}


def test_quotation_marks_in_a_file_that_quotes_nothing(write):
    text = 'image\tcaption\na.jpg\t"Stop" says a sign\nb.jpg\t" Unclosed\nc.jpg\tA nail of 2"\n'
    expected = {"a.jpg": ['"Stop" says a sign'], "b.jpg": ['" Unclosed'], "c.jpg": ['A nail of 2"']}
    assert captions(write("captions.tsv", text)) == expected


def test_line_breaks_and_hashtags_stay_in_their_caption(write):
    text = 'caption,image_id\n"two\nlines",1\nother\u2028break,2.0\n#sunset at sea,3\n'
    assert captions(write("c.csv", text)) == {1: ["two\nlines"], 2: ["other\u2028break"], 3: ["#sunset at sea"]}


def test_empty_cells_never_become_words(write):
    read = read_annotations(write("c.csv", "image,caption\na.jpg,A dog\na.jpg,nan\nb.jpg,\n"))
    assert [(entry.id, entry.captions) for entry in read.entries] == [("a.jpg", ["A dog"])]
    assert read.notices == [
        "Skipped 2 empty captions in c.csv, first at line 3.",
        "Left out 1 image with no caption: 'b.jpg'.",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption,split\na.jpg,A dog, running,train\n", "line 2: found 4 cells where 3"),
        ('image,caption\na.jpg,"x\ny"\nb.jpg,"A dog\nc.jpg,A cat"\n', "line 4: a quote is not closed"),
        ("image,caption\na.jpg,A dog\nb.jpg;A cat\n", "line 3: expected an image and a caption"),
        ("image,caption\na.jpg,A dog\nb.jpg,A cat\nTotal,2\n", "line 4: 'Total' is not the name of an image"),
        ("image,caption\na.jpg,A dog\n,A hound\n", "line 3: the image's name is empty"),
        ("image,text,comment\na.jpg,A dog,blurred\n", "line 1: 'text' and 'comment' could each"),
        ("Title\nimage,label\na.jpg,dog\n", "line 2: expected a header"),
        ("a.jpg,A dog,A hound\n", "line 1: expected a header"),
        ("image,caption,split\na.jpg,A dog,trian\n", "line 2: the split is 'trian'"),
        ("image,caption,split\na.jpg,x,train\na.jpg,y,test\n", "line 3: 'a.jpg' is in both the train and the test"),
        ("image,caption,split\na.jpg,x,train\nb.jpg,y,\n", "line 3: 'b.jpg' has no split"),
        ("a.jpg#0\tA dog\nrunning\n", "line 2: expected 'image.jpg#0'"),
        ("a.jpg#0\tA dog\tchecked\n", "line 1: found a tab after the caption"),
        pytest.param("image,caption\na.jpg," + "x" * 10_001, "line 2: the caption is over the limit", id="long"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(write, text, message):
    with pytest.raises(UserError, match=f"c.csv, {message}"):
        read_references(write("c.csv", text))


def test_other_encodings_are_refused(root):
    (root / "c.csv").write_bytes("image,caption\na.jpg,Un café\n".encode("cp1252"))
    with pytest.raises(UserError, match="line 2: this is not UTF-8"):
        read_references(root / "c.csv")


def test_file_past_the_size_limit(write, monkeypatch):
    monkeypatch.setattr(entries, "MAX_ANNOTATION_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        read_references(write("c.csv", TABLE))


def test_a_colon_may_follow_the_name(tmp_path):
    (tmp_path / "notes.txt").write_text("a.jpg: A dog runs: fast.\nb.jpg: A cat sits on a mat.\n")
    found = {image.id: image.captions for image in read_references(tmp_path / "notes.txt")}
    assert found == {"a.jpg": ["A dog runs: fast."], "b.jpg": ["A cat sits on a mat."]}
