from captionrl.text.special import EOS
from captionrl.text.vocabulary import Vocabulary
from experiments import evaluate, train
from rewards.objects import ObjectReward
from tests import parts


def test_the_penalty_falls_on_the_word_that_settles_an_unsupported_object():
    vocabulary = Vocabulary(["a", "dog", "cat", "hot", "baby", "sits"])
    a, dog, cat, hot, baby, sits = range(4, 10)
    tokens = parts.grouped([[[a, dog, a, cat, EOS], [a, hot, dog, EOS], [baby, sits, EOS]]])
    rollout = parts.rollout(tokens, parts.batch([[[EOS]]], [["Two puppies."]]), vocabulary)
    assert ObjectReward()(rollout) == [[0, 0, 0, -1], [0, 0, -1], [0, -1]]  # "baby" might have gone on with "bird"


def test_a_word_list_serves_the_reward_and_chair_and_counts_by_its_contents(tiny, tmp_path):
    (words := tmp_path / "shapes.txt").write_text("circle\nsquare\ntriangle\n")
    keys = tiny | {"rewards.objects.words": words, "rl-scst.metrics": "chair", "rl-scst.metrics.chair.words": words}
    run = train("rl-scst", keys)
    scores = evaluate(run, {"split": "val", "metrics": "chair", "metrics.chair.words": words})
    assert run.val["CHAIRs"] == scores["CHAIRs"] and "reward/objects" in run.val_rewards
    assert train("rl-scst", keys).reused
    words.write_text("red\nblue\n")
    assert not train("rl-scst", keys).reused
