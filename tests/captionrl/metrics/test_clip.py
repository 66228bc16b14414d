"""CLIPScore and RefCLIPScore as metrics and as rewards, on a tiny random CLIP."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from captionrl.encoders import EncoderSpec
from captionrl.errors import UserError
from captionrl.metrics import clip, score_captions
from captionrl.metrics.modules import CLIPScore, RefCLIPScore
from captionrl.text.vocabulary import Vocabulary
from datamodules.features.clip_store import StoredClip, stored_clip
from datamodules.features.extraction import RankShard
from datamodules.records import ImageFiles
from datamodules.sources.dataset import load_dataset
from datamodules.sources.digests import content_digests
from datamodules.sources.scenes import write_scenes
from experiments.config.plan import plan
from experiments.evaluation import clip_scores
from experiments.training.runner import train
from experiments.training.stage_keys import stage_key
from rewards.registry import RewardSettings, check_reward, find_reward
from tests import parts
from tests.cluster.harness import Command, rows

CONFIG = {
    "embed_dim": 8,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 16},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}
CAPTIONS = ["A dog's ball!", "", "two cats " * 60, "a red circle", "A dog's ball!", "一只狗"]
REFERENCES = [["A dog.", "a toy"], ["a cat"], ["two cats", "cats", "a bed"], ["a red circle"], ["a man"], ["狗", "a"]]


def register(folder, _rank):
    open_clip.add_model_config(folder)


@pytest.fixture(scope="module")
def tiny_clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    (folder / "tiny-clip.json").write_text(json.dumps(CONFIG))
    open_clip.add_model_config(folder)
    torch.manual_seed(0)
    model = open_clip.create_model("tiny-clip")
    model.visual.ln_post.bias.data.fill_(0.3)  # with the next two lines, most cosines are positive but not all
    model.ln_final.bias.data.fill_(0.5)
    model.text_projection.data.copy_(model.visual.proj.data)
    save_file(model.state_dict(), folder / "weights.safetensors")
    return {"clip_model": "tiny-clip", "clip_weights": str(folder / "weights.safetensors")}


@pytest.fixture(scope="module")
def plain(tiny_clip):
    """The paper's formulas on open_clip as it comes, one caption at a time."""
    model, _, preprocess = open_clip.create_model_and_transforms(*tiny_clip.values())

    def text(caption):
        return model.eval().encode_text(open_clip.tokenize(f"A photo depicts {caption}"))

    @torch.no_grad()
    def scores(caption, path, references):
        image = model.eval().encode_image(preprocess(Image.open(path))[None])
        visual = 2.5 * max(float(torch.cosine_similarity(text(caption), image)), 0)
        textual = max(0, *(float(torch.cosine_similarity(text(caption), text(other))) for other in references))
        return visual, 2 / (1 / visual + 1 / textual) if visual and textual else 0

    return lambda *columns: torch.tensor(list(map(scores, *columns, strict=True))).T


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(6)]
    for number, path in enumerate(paths):  # oblong, so that a crop differs from a squeeze
        Image.fromarray(torch.randint(256, (3, 2 + number, 3), dtype=torch.uint8).numpy()).resize((90, 40)).save(path)
    return ImageFiles(paths, content_digests(paths, tmp_path), tmp_path)


@pytest.fixture(scope="module")
def scenes():
    return write_scenes(Path("~/.cache/captionrl").expanduser(), 64)


def test_negative_cosines_count_as_zero():
    caption, references = torch.tensor([[1.0, 0]] * 3), torch.tensor([[[0.5, 0], [0.2, 0]]] * 2 + [[[-0.5, 0]] * 2])
    images = torch.tensor([[0.4, 0], [-0.4, 0], [-0.4, 0]])
    assert clip.clip_score(caption, images).tolist() == [1, 0, 0]
    assert clip.ref_clip_score(caption, images, references).tolist() == pytest.approx([2 / 3, 0, 0])
    assert clip.ref_clip_score(caption, images.abs(), references)[2] == 0


def test_the_metrics_equal_plain_open_clip(tiny_clip, plain, files, monkeypatch):
    monkeypatch.setattr(clip, "TEXTS_AT_ONCE", 2)
    expected = plain(CAPTIONS, files.paths, REFERENCES)
    assert len(expected[1].unique()) > 3
    alone, referenced = CLIPScore(*tiny_clip.values()), RefCLIPScore(*tiny_clip.values())
    alone.update(CAPTIONS, files.paths, range(6))
    alone.update(CAPTIONS[:1], [Image.open(files.paths[0])], [0])  # a sampler's repeat
    referenced.update(CAPTIONS, files.paths, REFERENCES)
    torch.testing.assert_close(torch.stack([alone.compute(), referenced.compute()]), expected.mean(1))
    with pytest.raises(UserError, match="needs the images"):
        score_captions(CAPTIONS, REFERENCES, "clipscore")


def test_rewards_equal_plain_open_clip_and_embed_nothing_twice(tiny_clip, plain, files):
    batch = parts.batch([[[4]]] * 3, REFERENCES[:3])
    batch.files = files.of([0, 1, 2])
    rollout = parts.rollout(torch.zeros(3, 2, 1), batch, texts=[*CAPTIONS[:3], *CAPTIONS[:3]])
    rewards = [
        find_reward(name).make(RewardSettings(**tiny_clip), None, None) for name in ("clipscore", "refclipscore")
    ]
    model, images, texts = rewards[0].clip.clip.model, [], []
    model.visual.register_forward_hook(lambda _, inputs, __: images.append(len(inputs[0])))
    model.token_embedding.register_forward_hook(lambda _, inputs, __: texts.append(inputs[0].shape))
    with torch.autocast("cpu", torch.bfloat16):
        scores = torch.stack([reward(rollout) for reward in rewards])
    image = [0, 0, 1, 1, 2, 2]
    expected = plain(rollout.captions, files.of(image).paths, [REFERENCES[i] for i in image])
    torch.testing.assert_close(scores, expected, atol=2e-3, rtol=0)  # the store holds half precision
    assert torch.equal(rewards[1](rollout), scores[1])
    assert images == [3] and texts == [(3, 77), (6, 8)]  # the longest reference is "A dog."


def test_embeddings_are_kept_on_disk_by_the_contents_of_images_and_weights(tiny_clip, files, tmp_path):
    weights = Path(shutil.copy(tiny_clip["clip_weights"], tmp_path))

    def score(weights):
        return stored_clip(clip.ClipSpec.named("tiny-clip", str(weights))).score(
            CAPTIONS, files, None, torch.device("cpu")
        )

    before = score(tiny_clip["clip_weights"])
    for path in files.paths:
        path.unlink()
    assert torch.equal(score(weights), before)
    save_file(open_clip.create_model("tiny-clip").state_dict(), weights)
    with pytest.raises(UserError, match=r"0\.png"):
        score(weights)
    weights.write_bytes(b"damaged")
    with pytest.raises(UserError, match="Could not load CLIP"):
        score(weights)


def test_evaluate_and_score_report_both(command, mlpr_run, scenes, tiny_clip, plain, tmp_path, monkeypatch):
    metrics, results = "cider,clipscore,refclipscore", tmp_path / "results.json"
    monkeypatch.setattr(clip_scores, "IMAGES_AT_ONCE", 3)
    scores = command("evaluate", mlpr_run, "--json", metrics=metrics, output=results, **tiny_clip).json
    records = {image.id: image for image in load_dataset(str(scenes), tmp_path).images}
    captions, images = zip(
        *((row["caption"], records[row["image_id"]]) for row in json.loads(results.read_text())), strict=True
    )
    expected = plain(captions, [image.path for image in images], [image.captions for image in images]).mean(1)
    assert [scores["CLIPScore"], scores["RefCLIPScore"]] == pytest.approx(expected.tolist(), abs=1e-3)
    assert expected.min() > 0.01

    monkeypatch.setattr(clip, "PAPER_MODEL", tiny_clip["clip_model"])
    monkeypatch.setattr(clip, "PAPER_WEIGHTS", tiny_clip["clip_weights"])
    rescored = command("score", results, scenes, "--metrics", metrics, "--against", results, "--json").json
    assert {name: rescored[name] for name in scores} == pytest.approx(scores)
    assert rescored["comparison"]["RefCLIPScore"]["difference"] == 0

    shutil.copytree(scenes, tmp_path / "bare", ignore=shutil.ignore_patterns(Path(images[0].id).name))
    bare = command("score", results, tmp_path / "bare", "--metrics", metrics, "--json")
    assert "CIDEr" in bare.json and "CLIPScore" not in bare.json
    assert "CLIPScore was left out: found no file" in bare.err and images[0].id in bare.err


@pytest.mark.slow
def test_the_rewards_train_beside_mlpr_ren_and_sn_on_two_ranks(mlpr_run, tiny, tiny_clip):
    keys = tiny | {"start_from": mlpr_run, "rewards.sn.weight": 0.3, "ren.gamma": 15, "rl-mlpr.trainer.max_steps": 2}
    keys |= {
        f"rewards.{name}.{key}": value for name in ("clipscore", "refclipscore") for key, value in tiny_clip.items()
    }
    ranks = {"ranks": 2, "prepare": [partial(register, Path(tiny_clip["clip_weights"]).parent)]}
    arguments = [f"{key}={value}" for key, value in keys.items()]
    run = (
        Command("train", "rl-mlpr", *arguments, "trainer.accelerator=cpu", "--json", **ranks).wait().folders["rl-mlpr"]
    )
    curves = {name: value for row in rows(run) for name, value in row.items()}
    assert 0 < curves["reward/clipscore"] < 2.5 and 0 < curves["reward/refclipscore"] < 1.5
    assert {"reward/sn", "reward/vision_language", "loss/guidance"} <= curves.keys()


def test_ranks_share_a_metrics_images(tiny_clip, plain, files, monkeypatch):
    monkeypatch.setattr(clip_scores, "IMAGES_AT_ONCE", 2)
    barrier, sent = threading.Barrier(2, timeout=60), {}

    def score(rank):
        judge = clip_scores.ClipScorer(["refclipscore"], torch.device("cpu"), RankShard(rank, 2))
        judge.clip = clips[rank]
        return judge.score(CAPTIONS, REFERENCES, lambda: files).per_image["RefCLIPScore"]

    def gather(value):
        sent[threading.get_ident()] = value
        barrier.wait()
        values = list(sent.values())
        barrier.wait()
        return values

    monkeypatch.setattr(clip_scores, "gather_objects", gather)
    spec = clip.ClipSpec.named(*tiny_clip.values())
    clips = [StoredClip(clip.Clip(spec), EncoderSpec("tiny")) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(score, range(2))
    assert first == second == pytest.approx(plain(CAPTIONS, files.paths, REFERENCES)[1].tolist(), abs=2e-3)
    assert sorted(map(len, sent.values())) == [2, 4]


@pytest.mark.parametrize(
    ("key", "message"),
    [("clip_model=ViT-B32", "Did you mean 'ViT-B-32'"), ("clip_weights=gone.pt", "neither a file nor one of")],
)
def test_a_wrong_name_stops_before_any_training(command, tmp_path, key, message):
    assert message in command("train", "rl-scst", f"rewards.clipscore.{key}", size="tiny", runs_dir=tmp_path).err
    assert not list(tmp_path.iterdir())


def test_without_open_clip_training_stops_at_once_and_the_metric_is_left_out(command, mlpr_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    with pytest.raises(UserError, match="pip install open_clip_torch"):
        train("rl-scst", {"size": "tiny", "runs_dir": str(tmp_path), "rewards.clipscore.weight": 1})
    assert not list(tmp_path.iterdir())
    result = command("evaluate", mlpr_run, "--json", metrics="cider,clipscore", output=tmp_path / "results.json")
    assert "CIDEr" in result.json and "CLIPScore" not in result.json and "open_clip_torch" in result.err


def test_other_weights_at_the_same_path_make_another_stage(tiny_clip, tmp_path):
    weights, keys = tmp_path / "weights.safetensors", set()
    for content in (b"one", b"another"):
        weights.write_bytes(content)
        own = {"rewards.clipscore.clip_model": "tiny-clip", "rewards.clipscore.clip_weights": str(weights)}
        keys.add(stage_key(plan("rl-scst", own)[-1], "data", {}))
    assert len(keys) == 2


def test_ready_features_are_refused(tiny_clip):
    reward = find_reward("clipscore")
    with pytest.raises(UserError, match="only ready features"):
        check_reward("clipscore", None)
    rollout = parts.rollout(parts.grouped([[[4]]]), parts.batch([[[4]]]), Vocabulary(["dog"]))
    with pytest.raises(UserError, match="only ready features"):
        reward.make(RewardSettings(**tiny_clip), None, None)(rollout)
