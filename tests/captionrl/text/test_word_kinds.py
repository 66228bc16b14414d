from captionrl.text.word_kinds import mean_by_kind


def test_weights_are_averaged_by_kind():
    tokens = ["A", " red", "dog", "is", "running", "on", "a", "swing", "<eos>"]
    weights = [0.25, 0.9, 0.5, 0.1, 0.6, 0.2, 0.75, 1.0, 0.3]
    assert mean_by_kind(zip(tokens, weights, strict=True)) == {
        "other": 0.75,
        "-ing verb": 0.6,
        "article": 0.5,
        "preposition": 0.2,
        "linking word": 0.1,
        "colour": 0.9,
        "end": 0.3,
    }
