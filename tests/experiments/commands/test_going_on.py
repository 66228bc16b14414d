"""Another vocabulary, sub-words, and an encoder that trains."""

import pytest
import torch
from PIL import Image

from captionrl import Captioner
from captionrl.checkpoint import Checkpoint
from captionrl.encoders import Encoder
from captionrl.errors import UserError
from captionrl.images.augmentation import augmented
from captionrl.policies.subword_tokenizer import SubwordTokenizer, learn_pieces
from captionrl.text.special import UNK
from datamodules.sources.scenes import write_scenes
from experiments import build, evaluate, export, train
from lightning_modules.rl.module import RlModule

CAPTION = "A red Zeppelin, by Müller!"
TUNED = {"encoder": "test_resnet", "encoder_weights": "random", "image_size": 32, "decoder.encoder_blocks": 1}


@pytest.fixture(scope="module")
def other_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    for number in range(9):
        Image.new("RGB", (40, 20 + number), (25 * number, 0, 0)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(CAPTION)
    return {"data": folder, "encoder": "patches", "image_size": None, "grid_size": None}


@pytest.mark.parametrize("recipe", ["pretrain-xe", "rl-scst"])
def test_known_words_keep_their_weights_and_new_ones_share_those_of_unk(recipe, tiny, mlpr_run, other_data):
    before = Checkpoint.load(mlpr_run)
    module, _ = build(recipe, tiny | other_data | {"start_from": mlpr_run})
    old, new = before.networks["decoder"], module.policy
    old_ids, new_ids = ({word: 4 + i for i, word in enumerate(m.vocabulary.words)} for m in (before, module.checkpoint))
    assert set(new_ids) - set(old_ids) >= {"zeppelin", "müller"} and old_ids["red"] != new_ids["red"]
    for word, number in new_ids.items():
        assert torch.equal(new.embedding.weight[number], old.embedding.weight[old_ids.get(word, UNK)])
        assert torch.equal(new.head.weight[number], old.head.weight[old_ids.get(word, UNK)])
    assert new.head.bias[new_ids["red"]] == old.head.bias[old_ids["red"]]
    shared = [UNK, *(number for word, number in new_ids.items() if word not in old_ids)]
    torch.testing.assert_close(new.head.bias[shared].logsumexp(0), old.head.bias[UNK])


@pytest.mark.slow
def test_a_run_on_another_vocabulary_learns_it_and_loads_with_its_start(tiny, mlpr_run, other_data):
    keys = tiny | other_data | {"start_from": mlpr_run}
    run = train("pretrain-xe", keys | {"trainer.max_steps": 40, "optimiser.lr": 0.02})
    assert Captioner.load(run).caption(other_data["data"] / "0.png") == "a red zeppelin by müller"
    keys |= {"kl": 0.1, "sample_dropout": False, "trainer.max_steps": 1}
    loaded, (fresh, data) = RlModule.load_from_checkpoint(train("rl-scst", keys).dir), build("rl-scst", keys)
    loaded.use_data(data)
    assert torch.equal(loaded.frozen_captions.policy.head.weight, fresh.policy.head.weight)


@pytest.mark.parametrize(("keep_case", "written"), [(True, "Ødegård's <eos> 犬, No. 7!"), (False, "ødegård's dog")])
def test_sub_words_write_what_they_never_saw(keep_case, written):
    captions = [f"A dog runs by the {thing}." for thing in ("sea", "seal", "season", "tree")] * 2
    pieces = learn_pieces(captions, 280, keep_case)
    tokenizer = SubwordTokenizer(pieces, keep_case)
    assert tokenizer.size == 280 and pieces == learn_pieces(captions, 280, keep_case)
    tokens = tokenizer.encode(written if keep_case else "Ødegård's Dog!")
    assert tokenizer.text(tokens) == written and min(tokens) > UNK
    assert len(tokenizer.encode("dog")) == 1


@pytest.mark.slow
def test_a_decoder_keeps_case_and_punctuation_through_rl_and_export(tiny, other_data, tmp_path):
    keys = {"decoder.keep_case": True, "pretrain-xe.trainer.max_steps": 40, "pretrain-xe.optimiser.lr": 0.02}
    run = train("rl-scst", tiny | other_data | keys | {"rl-scst.trainer.max_steps": 2, "ren.gamma": 1})
    assert Captioner.load(export(run, tmp_path / "model")).caption(other_data["data"] / "0.png") == CAPTION
    assert evaluate(run)["ROUGE-L"] == pytest.approx(1)
    assert train("pretrain-xe", tiny | {"start_from": run, "trainer.max_steps": 1}).val


@pytest.mark.parametrize(
    ("encoder", "prefixes"), [("test_resnet", ("layer4.",)), ("test_vit", ("blocks.5.", "norm.", "fc_norm."))]
)
def test_only_the_last_blocks_train_and_captions_come_from_them(encoder, prefixes, tiny, tmp_path):
    keys = TUNED | {"encoder": encoder, "scene_count": 16, "trainer.max_steps": 2}
    run = train("rl-scst", tiny | keys)
    model = Checkpoint.load(run.dir)
    before, after = (
        each.backbone.model.state_dict() for each in (Encoder(model.encoder), model.networks["decoder"].encoder)
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith(prefixes) and name.endswith(("weight", "bias"))}
    assert evaluate(run, {"split": "val"}) == run.val
    photo = next(write_scenes(tmp_path, 8).rglob("*.png"))
    exported = Captioner.load(export(run, tmp_path / "model"))
    torch.testing.assert_close(exported.explain(photo).attention, Captioner.load(run).explain(photo).attention)


def test_the_encoder_has_its_own_rate_and_sees_changed_images_only_in_training(tiny):
    module, data = build("pretrain-xe", tiny | TUNED | {"scene_count": 16, "optimiser.lr": 0.01})
    assert [group.get("lr") for group in module.parameter_groups()] == [None, pytest.approx(0.001)]
    features = next(iter(data.val_dataloader())).features
    for training in (True, False):
        first, second = (module.policy.train(training).decoder_features(features)["grid"].vectors for _ in range(2))
        assert torch.equal(first, second) != training


def test_augmentation_keeps_sides_and_colours():
    image = torch.zeros(3, 20, 20)
    image[0, :, :10], image[2, :, 10:] = 0.8, 0.8
    changed = augmented(image.expand(50, -1, -1, -1))
    assert (changed[..., 0].argmax(1) == 0).all() and (changed[..., -1].argmax(1) == 2).all()
    assert len(changed.flatten(1).unique(dim=0)) == 50


@pytest.mark.parametrize(
    ("recipe", "keys", "message"),
    [
        ("pretrain-xe", {"decoder.encoder_blocks": 1}, "needs images and a timm encoder"),
        ("vlm-xe", {"decoder.keep_case": True}, "has its own tokenizer"),
        ("pretrain-xe", {"decoder.subwords": 100}, "subwords"),
    ],
)
def test_what_cannot_work_is_named(recipe, keys, message, tiny):
    with pytest.raises(UserError, match=message):
        train(recipe, tiny | keys)


def test_blocks_that_the_decoder_does_not_read_are_not_counted(tiny):
    module, data = build("pretrain-xe", tiny | TUNED | {"encoder": "mobilenetv3_small_050", "scene_count": 8})
    grid = module.policy.decoder_features(next(iter(data.val_dataloader())).features)["grid"].vectors
    tuned = module.parameter_groups()[1]["params"]
    assert tuned and None not in torch.autograd.grad(grid.sum(), tuned, allow_unused=True)
