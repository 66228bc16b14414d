"""`evaluate`, `caption`, `explain` and `Captioner`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from captionrl import Captioner
from captionrl.errors import UserError
from captionrl.images.attention_picture import explanation_figure
from datamodules.sources.scenes import write_scenes
from experiments.training.runner import train

EVERY_METHOD = {"beam_size": 4, "beam_groups": 2, "length_penalty": 0.7, "risk_samples": 8, "temperature": 0.8}


@pytest.fixture(scope="module")
def scenes():
    return write_scenes(Path("~/.cache/captionrl").expanduser(), 64)


@pytest.mark.parametrize("keys", [{}, {"beam_size": 3}, {"beta": 1}, EVERY_METHOD])
def test_a_file_gets_the_caption_that_its_stored_features_get(command, mlpr_run, scenes, tmp_path, keys):
    assert command("evaluate", mlpr_run, output=tmp_path / "results.json", **keys).status == 0
    stored = {row["image_id"]: row["caption"] for row in json.loads((tmp_path / "results.json").read_text())}
    assert len(stored) == 8 and len(set(stored.values())) > 2
    rows = command("caption", mlpr_run, scenes / "images", "--json", **keys).json
    assert stored.items() <= {f"images/{Path(row['image']).name}": row["caption"] for row in rows}.items()


def test_evaluate_equals_validation_and_score_of_its_results(command, mlpr_run, scenes):
    scores = command("evaluate", mlpr_run, "--json", split="val").json
    assert scores == json.loads((mlpr_run / "result.json").read_text())["val"]
    rescored = command("score", mlpr_run / "captions_val_captionrl_results.json", scenes, "--json").json
    assert rescored == pytest.approx(scores | {"images": 8})


def test_another_precision_leaves_the_captions_that_reports_reuse(command, mlpr_run):
    said = command("evaluate", mlpr_run, "trainer.precision=bf16-mixed").err
    assert "captions_test_captionrl-" in said


def test_evaluate_scores_a_test_set_of_ones_own_whole(command, mlpr_run, own_data, tmp_path):
    (own_data / "test.csv").write_text("image,caption\n9.png,a red circle\n1.png,two squares\n2.png,a triangle\n")
    for keys, images in (({"data": own_data / "test.csv"}, 3), ({"data": own_data, "split": "all"}, 20)):
        assert command("evaluate", mlpr_run, output=tmp_path / "results.json", **keys).status == 0
        assert len(json.loads((tmp_path / "results.json").read_text())) == images


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("output=model.ckpt", "must name a .json file"),
        ("trainer.limit_val_batches=1", "scores a whole split"),
        ("decoder=topdown", "trained with decoder=attention"),
        ("split=dev", "Unknown split"),
    ],
)
def test_evaluate_refuses_what_would_mislead_or_destroy(command, mlpr_run, argument, message):
    assert message in command("evaluate", mlpr_run, argument).err


def test_score_compares_two_files(command, mlpr_run, scenes, tmp_path):
    command("evaluate", mlpr_run, output=tmp_path / "a.json")
    command("evaluate", mlpr_run, output=tmp_path / "b.json", max_length=2)
    out = command("score", tmp_path / "a.json", scenes, "--against", tmp_path / "b.json").out
    first, second, difference = map(float, next(line for line in out.splitlines() if "CIDEr" in line).split()[1:4])
    assert difference > 0 and difference == pytest.approx(first - second, abs=2e-4)


def test_a_model_trained_on_ready_features_evaluates_and_cannot_caption(command, tiny, region_data, scenes):
    run = train("haf-xe", tiny | {"data": str(region_data)})[0].folder.path
    assert "CIDEr" in command("evaluate", run, "--json").json
    assert "trained on ready features" in command("caption", run, scenes / "images").err
    assert "trained on ready features" in command("evaluate", run, data="scenes").err


def test_captioner_takes_paths_and_pictures_from_a_copied_checkpoint(mlpr_run, scenes, tmp_path):
    captioner = Captioner.load(shutil.copy(mlpr_run / "model.ckpt", tmp_path / "copy.ckpt"))
    paths = sorted((scenes / "images").iterdir())[:3]
    captions = captioner.caption(paths)
    assert captions == [captioner.caption(str(paths[0])), captioner(paths[1]), captioner(Image.open(paths[2]))]
    assert all(captions) and captioner.caption([]) == []
    with pytest.raises(UserError, match="Did you mean 'beam_size'"):
        Captioner.load(mlpr_run, beamsize=3)


def test_the_diverse_captions_come_best_first(command, mlpr_run, scenes):
    captioner, image = Captioner.load(mlpr_run, beam_size=3, beam_groups=3, diversity=20), scenes / "images/00001.png"
    captions = captioner.candidates(image)
    assert len(set(captions)) == 3 and captions[0] == captioner.caption(image)
    printed = command("caption", mlpr_run, image, "--all", "--json", beam_size=3, beam_groups=3, diversity=20).json
    assert [row["caption"] for row in printed] == captions
    assert Captioner.load(mlpr_run).candidates(image) == [Captioner.load(mlpr_run).caption(image)]


def test_an_ensemble_of_different_decoders_works_in_every_command(command, mlpr_run, haf_run, scenes, tmp_path):
    run = Path(shutil.copy(haf_run / "model.ckpt", tmp_path))
    for keys in ({}, {"ensemble": run}, {"ensemble": f"{mlpr_run},{mlpr_run}"}):
        assert command("evaluate", run, **keys).status == 0
    alone, doubled, mixed = (
        {row["image_id"]: row["caption"] for row in json.loads(path.read_text())}
        for path in sorted(tmp_path.glob("captions_*.json"), key=lambda path: path.stat().st_mtime_ns)
    )
    assert alone == doubled != mixed
    paths = [scenes / name for name in mixed]
    rows = command("caption", run, *paths, "--json", ensemble=f"{mlpr_run},{mlpr_run}").json
    captioner = Captioner.load(mlpr_run, ensemble=[run, mlpr_run], beta=1)
    assert [row["caption"] for row in rows] == list(mixed.values()) == captioner.caption(paths)
    assert set(Captioner.load(mlpr_run, ensemble=run, **EVERY_METHOD).explain(paths[0]).attention) == {"grid", "fine"}


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("vocabulary", lambda stored: {"words": stored["words"][::-1]}, "has another vocabulary"),
        ("encoder", lambda _: {"name": "resnet18"}, "other features (encoder=resnet18"),
        ("encoder", lambda _: {"image_size": 96}, "image_size=96"),
    ],
)
def test_an_ensemble_refuses_models_that_do_not_fit(command, mlpr_run, tmp_path, part, change, message):
    stored = torch.load(mlpr_run / "model.ckpt", weights_only=True)
    torch.save(stored | {part: stored[part] | change(stored[part])}, tmp_path / "other.ckpt")
    assert message in command("evaluate", mlpr_run, ensemble=tmp_path / "other.ckpt").err


@pytest.mark.parametrize(("more", "status"), [([], 0), ([__file__], 1)])
@pytest.mark.slow
def test_the_script_prints_all_and_keeps_its_status_though_it_skips_teardown(mlpr_run, scenes, more, status):
    script = "from experiments.cli.script import run; run()"
    words = [sys.executable, "-c", script, "caption", mlpr_run, scenes / "images", *more]
    finished = subprocess.run(words, capture_output=True, text=True)
    assert (finished.returncode, len(finished.stdout.splitlines())) == (status, 64)


@pytest.mark.slow
def test_captioner_imports_none_of_the_training_code():
    others = {"datamodules", "rewards", "lightning_modules", "experiments", "pytorch_lightning", "wandb"}
    code = f"import sys; from captionrl import Captioner; print(set(sys.modules) & {others})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("as_json", [False, True])
def test_damaged_images_are_named_and_the_others_captioned(command, mlpr_run, scenes, tmp_path, as_json):
    whole = (scenes / "images/00000.png").read_bytes()
    for name, content in {"a.png": whole[:200], "b=1.PNG": whole, "c.jpg": b"", "d\x1b[2J.png": whole}.items():
        (tmp_path / name).write_bytes(content)
    result = command("caption", mlpr_run, tmp_path, *["--json"] * as_json)
    assert result.status == 1 and "a.png" in result.err and "c.jpg" in result.err
    assert len(result.json if as_json else result.out.splitlines()) == 2
    assert "\x1b" not in result.out
    assert command("caption", mlpr_run, tmp_path / "b=1.PNG").status == 0


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_bad_checkpoint_gets_a_short_error_and_runs_no_code(command, mlpr_run, tiny, tmp_path):
    stored = torch.load(mlpr_run / "model.ckpt", weights_only=True)
    (tmp_path / "half").write_bytes((mlpr_run / "model.ckpt").read_bytes()[:5000])
    (tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    torch.save(stored | {"config": Payload(tmp_path / "ran")}, tmp_path / "pickle")
    torch.save({"weight": torch.zeros(1)}, tmp_path / "foreign")
    torch.save(stored | {"format": 99}, tmp_path / "newer")
    stored["networks"]["decoder"]["settings"]["use"] = f"{tmp_path}/plugin.py:Mine"
    torch.save(stored, tmp_path / "plugin")
    cases = {
        tmp_path / "gone": "There is no",
        tmp_path / "half": "damaged",
        tmp_path / "pickle": "not a captionrl checkpoint",
        tmp_path / "foreign": "not a captionrl checkpoint",
        tmp_path / "newer": "Upgrade captionrl",
        tmp_path / "plugin": "Name it yourself",
        tmp_path: "holds no model.ckpt",
        mlpr_run.parent: "Give one stage's folder",
        train("pretrain-embedding", tiny)[0].folder.path: "holds no decoder",
    }
    for run, advice in cases.items():
        failed = command("evaluate", run)
        assert failed.status == 1 and advice in failed.err, run
    assert not (tmp_path / "ran").exists()


def test_explain_draws_each_level_with_rens_weight(command, haf_run, scenes, tmp_path):
    image = scenes / "images/00002.png"
    captioner = Captioner.load(haf_run)
    explanation = captioner.explain(image)
    words = len(explanation.tokens)
    assert explanation.caption == captioner.caption(image)
    assert [(level, *weights.shape) for level, weights in explanation.attention.items()] == [
        ("fine", words, 64),
        ("grid", words, 16),
    ]
    titles = [axes.get_title() for axes in explanation_figure(Image.open(image), explanation).axes]
    assert titles[::2] == [f"{t}  {w:.2f}" for t, w in zip(explanation.tokens, explanation.word_weights, strict=True)]
    assert command("explain", haf_run, image, "-o", tmp_path / "look.png").status == 0
    assert Image.open(tmp_path / "look.png").format == "PNG"
    assert "is the image itself" in command("explain", haf_run, image, "-o", image).err


def test_inspect_and_prepare(command, own_data, tmp_path):
    summary = command("inspect", own_data, "--json").json
    assert (summary["images"], summary["captions"], summary["splits"]) == (20, 60, {"train": 12, "val": 4, "test": 4})
    assert "captions: 60" in command("inspect", own_data).out
    keys = {"data": own_data, "size": "tiny", "cache_dir": tmp_path / "cache", "runs_dir": tmp_path / "runs"}
    assert "The features of 20 images take" in command("prepare", recipe="rl-haf", **keys).err
    assert "The features of" not in command("train", "rl-haf", **keys).err


def test_a_damaged_training_image_is_left_out_and_a_held_out_one_stops_the_run(command, own_data, tiny):
    (own_data / "1.png").write_bytes(b"")
    result = command("train", "pretrain-xe", data=own_data, **tiny)
    assert result.status == 0 and "1.png" in result.err
    (own_data / "13.png").write_bytes((own_data / "13.png").read_bytes()[:100])
    result = command("train", "pretrain-xe", data=own_data, **tiny)
    assert result.status == 1 and "/1.png" in result.err and "/13.png" in result.err


@pytest.mark.parametrize(
    "captions",
    [("一只狗在草地上跑", "两只猫在床上睡觉"), ("собака бежит по траве", "два кота спят"), ("कुत्ता दौड़ता है", "बिल्ली")],
)
@pytest.mark.slow
def test_one_caption_per_image_in_another_language(command, tiny, tmp_path, captions):
    for number in range(40):
        Image.new("RGB", (16, 16), (255 * (number % 2), number, 0)).save(tmp_path / f"{number}.png")
        (tmp_path / f"{number}.txt").write_text(captions[number % 2], "utf-8")
    run = train(
        "haf-sn",
        tiny
        | {
            "data": str(tmp_path),
            "haf-xe.trainer.max_steps": 60,
            "haf-xe.batch_size": 16,
            "haf-xe.trainer.check_val_every_n_epoch": 30,
        },
    )
    rows = command("caption", run[-1].folder.path, tmp_path / "0.png", tmp_path / "1.png", "--json").json
    assert tuple(row["caption"] for row in rows) == captions


def test_agreement_gives_each_rewards_tau(command, tiny, own_data, tmp_path):
    captions = [json.loads(line)["caption"][0] for line in (own_data / "metadata.jsonl").read_text().splitlines()]
    lines = [f"{16 + i % 4}.png\t{i}.png#0" + f"\t{1 + len(captions[i].split()) // 3}" * 3 for i in range(11)]
    (own_data / "ExpertAnnotations.txt").write_text("\n".join([*lines, "16.png\t16.png#0\t-9\t-9\t-9"]))
    (tmp_path / "mine.py").write_text(
        "def long(rollout):\n    return [len(c.split()) // 3 for c in rollout.captions]\n"
    )
    taus = command("agreement", f"rewards.long.use={tmp_path}/mine.py:long", "--json", data=own_data, **tiny).json
    assert set(taus) == {"cider", "bleu", "rouge", "vision_language", "sn", "long"}
    assert taus["long"]["tau-b"] == pytest.approx(1)  # so the image's own caption was left out
    assert taus["cider"]["tau-b"] < 0.9
