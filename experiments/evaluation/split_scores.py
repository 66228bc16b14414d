"""Scores a trained captioner on a split, and writes its captions in the layout of COCO's test server."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from captionrl.captioner import load_for_decoding
from captionrl.checkpoint import MODEL_FILE, Checkpoint, checkpoint_path
from captionrl.decoding import Ensemble
from captionrl.encoders import READY
from captionrl.errors import UserError, unknown
from captionrl.images.seen import SeenImages
from captionrl.metrics import DEFAULT_METRICS
from captionrl.metrics.clip import ClipSpec
from captionrl.metrics.modules import CaptionScores
from captionrl.metrics.scores import (
    IMAGE_METRICS,
    files_read_by,
    image_metrics,
    parse_metrics,
    split_metrics,
    text_metrics,
)
from captionrl.networks.decoders import make_decoder
from captionrl.pretrained.policy import PRETRAINED
from captionrl.runtime.files import file_digest, refuse_to_overwrite, write_json
from captionrl.runtime.in_use import InUse
from captionrl.runtime.precision import AUTO, FULL
from captionrl.runtime.progress import notice
from captionrl.runtime.settings import require_range
from datamodules.datamodule import CaptionDataModule
from datamodules.prepared import DataSettings, PreparedData
from datamodules.records import ALL, SPLITS
from datamodules.sources.dataset import DEFAULT_CACHE_DIR
from experiments.config.keys import apply
from experiments.evaluation.clip_scores import ClipScorer
from experiments.evaluation.held_out import held_out_data
from experiments.evaluation.inference import ModelKeys
from experiments.evaluation.reward_scores import reward_metrics
from experiments.training.folders import StageFolder, captions_path
from experiments.training.launch import launch, make_trainer, rank_shard
from lightning_modules.callbacks.progress import EvaluationProgress
from lightning_modules.captioning import CaptioningModule, CaptioningSettings
from rewards.as_metrics import split_off_rewards


@dataclass
class EvaluateKeys(ModelKeys):
    split: str = "test"
    metrics: str = ",".join(DEFAULT_METRICS)
    metrics_options: dict[str, Any] = field(default_factory=dict)  # the keys metrics.FUNCTION.NAME
    untuned: bool = False  # score the pretrained model that the run started from
    clip_model: str | None = None  # for clipscore and refclipscore, as for those rewards
    clip_weights: str | None = None
    output: str | None = None  # the results file; by default beside the checkpoint
    data: str | None = None  # these four default to the training's
    features: str | None = None
    cache_dir: str | None = None
    encoder_precision: str | None = None
    workers: int | None = None
    trainer: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_range(self, "seed", "workers", low=0)
        if self.clip_model or self.clip_weights:
            ClipSpec.named(self.clip_model, self.clip_weights)
        if self.split not in (*SPLITS, ALL):
            raise unknown("split", self.split, (*SPLITS, ALL))
        if self.output and not self.output.lower().endswith(".json"):  # so it is never a model or a folder
            raise UserError(f"output must name a .json file, not {self.output}.")
        for name in self.trainer.keys() & {"limit_val_batches", "fast_dev_run"}:
            raise UserError(f"evaluate scores a whole split, so it does not take trainer.{name}.")


def evaluate(run: Path, overrides: Mapping[str, Any]) -> dict[str, float]:
    keys: EvaluateKeys = apply(EvaluateKeys, overrides)
    runs = [run, *keys.other_runs()]
    run_files = [file for each in runs for file in _files_of(each)]
    _marks = [InUse(checkpoint_path(each)) for each in runs]  # until the captions are saved
    model = load_for_decoding(run, keys.decoder, keys.encoder_weights, keys.decoding(), keys.other_runs())
    if keys.untuned:
        _untune(model, run)
    of_text, rewards = split_off_rewards(split_metrics(keys.metrics), keys.metrics_options)
    of_clip = [term.use for term in rewards if term.use in IMAGE_METRICS]  # a failure of theirs is only a note
    rewards = [term for term in rewards if term.use not in of_clip]
    metrics = parse_metrics([*of_text, *of_clip], with_images=True, options=keys.metrics_options)
    module = CaptioningModule(model, CaptioningSettings(seed=keys.seed))
    module.caption_scores, module.decodes_in_full_precision = CaptionScores(text_metrics(metrics)), False
    progress = [EvaluationProgress()] if keys.trainer.get("enable_progress_bar", True) else []
    trainer, fabric = make_trainer(keys.trainer, progress), launch(keys.trainer)

    settings = data_settings(model.config, vars(keys) | {"encoder_weights": model.encoder.weights}, run)
    data, split = PreparedData(settings, keys.split), "test" if keys.split == ALL else keys.split
    if not model.encoder.fits(data.spec):
        wanted = "ready features" if model.encoder.name == READY else "images"
        raise UserError(f"{run} was trained on {wanted}, which {data.source} does not hold.")
    path = Path(keys.output).expanduser() if keys.output else _results_path(run, keys)
    inputs = [*data.input_files(), *files_read_by(metrics), *run_files]
    refuse_to_overwrite(path, inputs, "output=")
    if keys.split == ALL:
        notices = data.notices + _trained_on(data, model.seen)
    else:
        data = held_out_data(data, split, *runs)
        notices = data.notices
    networks = model.networks.values()
    levels = [level for network in networks for level in network.levels]
    if rewards:
        module.reward_metrics = reward_metrics(rewards, data, [model.config])
        levels += module.reward_metrics.rewards.levels
    datamodule = CaptionDataModule(data, levels, workers=keys.workers, held_out=split)
    datamodule.extract(fabric.device, rank_shard(fabric), [split])
    for level, width in datamodule.shapes.features.items():
        if any(network.shapes.features.get(level, width) != width for network in networks):
            raise UserError(f"{run} was not trained on features of width {width}.")
    trainer.validate(module, datamodule=datamodule, verbose=False)

    assert module.report is not None
    _, captions, references = zip(*module.captioned.values(), strict=True)
    if with_images := image_metrics(metrics):
        files = data.files and data.files.of(list(module.captioned))
        scorer = ClipScorer(with_images, fabric.device, datamodule.share, keys.clip_model, keys.clip_weights)
        module.report.add(scorer.score(captions, references, lambda: files))
    if fabric.is_global_zero:
        for line in [*notices, *module.report.notes]:
            notice(line)
        results = [{"image_id": image.image_id, "caption": image.caption} for image in module.captioned.values()]
        try:
            write_json(path, results)
            folder = StageFolder(checkpoint_path(run).parent)
            if path.resolve() == folder.captions(split).resolve() and _decodes_as_trained(run, keys):
                folder.stamp_captions(split, data.split_digest(split))
            notice(f"The captions are in {path}")
        except OSError as error:
            if keys.output:
                raise
            notice(f"The captions were not saved to {path}: {error.strerror}. Name a file with output=FILE.")
    return module.report.corpus


def data_settings(trained: Mapping[str, Any], given: Mapping[str, Any], run: Path) -> DataSettings:
    """The data that a stage was trained on, with the user's word on where things lie now."""
    names = [setting.name for setting in fields(DataSettings)]
    settings = {name: trained[name] for name in names if name in trained}
    if given.get("data"):
        settings["features"] = None
    elif (data := Path(settings["data"])).is_absolute() and not data.exists():
        raise UserError(f"{run} was trained on {data}, which is not there. Say where it is with data=PATH.")
    if not given.get("cache_dir"):
        settings["cache_dir"] = _cache_dir(trained, run)
    return DataSettings(**settings | {name: given[name] for name in names if given.get(name)})


def _cache_dir(trained: Mapping[str, Any], run: Path) -> str:
    """Where training had it. A deleted cache is filled again in its place, which the user chose for its room."""
    written = Path(trained["cache_dir"]).expanduser()
    then = Path(trained.get("working_dir", ".")) / written
    for folder in (then, written):  # a relative one may have moved with its project
        if folder.is_dir():
            return str(folder)
    if then.is_absolute() and then.parent.is_dir():
        return str(then)
    if trained["cache_dir"] != DEFAULT_CACHE_DIR:
        notice(f"The cache of {run} is not at {then}. Using {DEFAULT_CACHE_DIR}; cache_dir=PATH names another.")
    return DEFAULT_CACHE_DIR


def _untune(model: Checkpoint, run: Path) -> None:
    policy = model.networks["decoder"]
    if policy.settings.use != PRETRAINED or isinstance(policy, Ensemble):
        raise UserError(f"untuned=true is for one run of a pretrained model, which {run} is not.")
    assert model.decode is not None
    model.networks = {"decoder": make_decoder(PRETRAINED, policy.settings, policy.shapes).eval()}
    model.networks["decoder"].tokenizer, model.decode = policy.tokenizer, replace(model.decode, beta=1.0)


def _files_of(run: Path) -> list[Path]:
    return [checkpoint_path(run), *StageFolder(checkpoint_path(run).parent).records()]


def _trained_on(data: PreparedData, seen: SeenImages | None) -> list[str]:
    trained = sum("train" in seen.splits_of(content) for content in data.dataset.contents) if seen else 0
    return [f"These are not held-out scores: the model trained on {trained:,} of the images."] if trained else []


def _changes(keys: EvaluateKeys) -> dict[str, Any]:
    """What makes the model caption an image otherwise than in validation."""
    changes = keys.decoding() | ({"untuned": True} if keys.untuned else {})
    if keys.encoder_precision:
        changes["encoder_precision"] = keys.encoder_precision
    if keys.other_runs():
        changes["ensemble"] = [file_digest(checkpoint_path(other)) for other in keys.other_runs()]
    if (precision := keys.trainer.get("precision", FULL)) not in (AUTO, FULL):
        changes["precision"] = precision
    return changes


def _decodes_as_trained(run: Path, keys: EvaluateKeys) -> bool:
    return checkpoint_path(run).name == MODEL_FILE and not _changes(keys)


def _results_path(run: Path, keys: EvaluateKeys) -> Path:
    inputs = {name: value for name in ("data", "features", "seed") if (value := getattr(keys, name))}
    return captions_path(checkpoint_path(run), keys.split, _changes(keys) | inputs)
