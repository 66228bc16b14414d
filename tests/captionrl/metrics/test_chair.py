import json

import pytest

from captionrl.errors import UserError
from captionrl.metrics import score_captions
from captionrl.metrics.chair import Chair
from captionrl.metrics.objects import ObjectWords
from captionrl.text.tokenizer import tokenize

CAPTIONS = ["Two puppies and a cat on a bench.", "A man eats a hot dog.", "An orange sky."]
REFERENCES = [["A dog sits.", "A hound on a bench."], ["Women with hotdogs."], ["Sunset."]]
INSTANCES = {
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b.jpg"}, {"id": 9, "file_name": "c.jpg"}],
    "categories": [{"id": 17, "name": "cat"}],
    "annotations": [{"image_id": 7, "category_id": 17, "segmentation": [[0, 0]]}],
}


def named(text, path=None):
    return [mention.name for mention in ObjectWords(path).mentions(tokenize(text))]


def test_the_default_list_has_cocos_80_categories_and_reads_phrases_and_plurals():
    assert len(set(ObjectWords().names.values())) == 80
    assert named("A baby elephant, two ladies, benches and hot dogs") == ["elephant", "person", "bench", "hot dog"]
    assert named("A surfer on a jet ski with a pit bull and a baby goat") == ["person", "boat", "dog"]
    assert named("An orange bus with oranges at a bus stop") == ["bus", "orange"]


def test_it_counts_captions_and_mentions_that_no_reference_supports():
    scores = score_captions(CAPTIONS, REFERENCES, "chair")
    assert scores.per_image["CHAIRs"] == [1, 0, 0]
    assert (scores.corpus["CHAIRs"], scores.corpus["CHAIRi"]) == (1 / 3, 1 / 5)


def test_instance_annotations_support_an_object_too(tmp_path):
    (path := tmp_path / "instances.json").write_text(json.dumps(INSTANCES))
    chair = [Chair(instances=str(path))]
    for ids in ([7, 8, 9], ["val/a.jpg", "b.jpg", "9"]):
        assert score_captions(CAPTIONS, REFERENCES, chair, ids).corpus["CHAIRi"] == 0
    assert score_captions(CAPTIONS, REFERENCES, chair, [8, 7, 9]).corpus["CHAIRi"] == 1 / 5
    with pytest.raises(UserError, match="There is no file"):
        Chair(instances=f"{path},{tmp_path / 'gone.json'}")
    with pytest.raises(UserError, match="The image 10 is not in"):
        score_captions(CAPTIONS, REFERENCES, chair, [7, 8, 10])


@pytest.mark.parametrize(
    "text", ["gear, cog\nLever\n狗\n", '\ufeff# parts\r\n"gear";"cog";;\r\n\r\nLever;;;\r\n狗', "gear\tcog\nLever\n狗"]
)
def test_a_word_list_as_people_save_it(tmp_path, text):
    (path := tmp_path / "words.txt").write_text(text, "utf-8")
    assert named("Cogs and a lever on a dog, 一只狗", path) == ["gear", "Lever", "狗"]


@pytest.mark.parametrize(
    ("text", "message"), [("dog, cat, car", "line of its own"), ("", "line of its own"), ("dog, pet\ncat, pet", "both")]
)
def test_an_ambiguous_word_list_is_refused(tmp_path, text, message):
    (path := tmp_path / "words.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        ObjectWords(path)
