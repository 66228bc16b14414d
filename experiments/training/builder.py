"""From a stage's settings to its Lightning module and its data."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric

from captionrl.checkpoint import AUXILIARY_NETWORKS, Checkpoint
from captionrl.decoding import DecodeSettings
from captionrl.decoding.settings import LENGTH_LIMIT
from captionrl.errors import UserError
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.policies import Policy
from captionrl.policies.word_tokenizer import WordTokenizer
from captionrl.pretrained.policy import PretrainedPolicy
from captionrl.runtime.plugins.parts import is_users
from captionrl.runtime.precision import BF16, FULL
from datamodules.annotations.entries import count, first_few
from datamodules.datamodule import CaptionDataModule
from datamodules.prepared import PreparedData
from datamodules.records import SPLITS
from experiments.config.plan import START_FROM, Stage
from experiments.config.schema import EmbeddingConfig, RlConfig, XeConfig
from experiments.evaluation.held_out import seen_by
from experiments.training.launch import rank_shard
from experiments.training.new_policy import (
    check_new_policy,
    levels_of_new_policy,
    new_policy,
    some_captions,
    with_feature_statistics,
)
from lightning_modules.base import StageModule
from lightning_modules.embedding import EmbeddingModule
from lightning_modules.rl.module import RlModule
from lightning_modules.xe import XeModule
from rewards.as_metrics import RewardMetrics, RewardTerm
from rewards.mix import RewardMix
from rewards.registry import RewardSettings, make_rewards


def levels_needed(stage: Stage) -> list[str]:
    """The image features that a stage reads, as far as that is known before its inputs are trained."""
    config = stage.config
    if isinstance(config, XeConfig):
        return [] if config.start_from else levels_of_new_policy(config.decoder)
    if isinstance(config, EmbeddingConfig):
        return list(AUXILIARY_NETWORKS[config.network].levels)
    assert isinstance(config, RlConfig)
    return list(EmbeddingNetwork.levels) if config.sentence_policy else []


@dataclass
class Builder:
    stage: Stage
    data: PreparedData
    inputs: Mapping[str, Path]  # each role's checkpoint
    fabric: Fabric
    also_extract: Sequence[str] = ()  # levels that later stages need, so that the backbone runs once

    def build(self) -> tuple[StageModule, CaptionDataModule]:
        config = self.stage.config
        if not self.data.corpus.vocabulary.words:
            raise UserError(f"No word occurs {config.min_count or 1} times in the training captions. Lower min_count.")
        if isinstance(config, RlConfig | XeConfig):
            metrics = self._reward_metrics(terms) if (terms := config.measured_rewards()) else None
            levels = metrics.rewards.levels if metrics else []
            module, datamodule = self._rl(config, levels) if isinstance(config, RlConfig) else self._xe(config, levels)
            module.reward_metrics = metrics
            return module, datamodule
        assert isinstance(config, EmbeddingConfig)
        datamodule = self.datamodule(levels_needed(self.stage))
        network = AUXILIARY_NETWORKS[config.network](config.reader, datamodule.shapes)
        model = self._model({config.network: with_feature_statistics(network, datamodule)})
        return EmbeddingModule(model, config), datamodule

    def _xe(self, config: XeConfig, measured_levels: Sequence[str]) -> tuple[XeModule, CaptionDataModule]:
        if config.start_from:
            decoder = self.input(START_FROM).require("decoder", config.start_from)
            datamodule = self.datamodule([*decoder.levels, *measured_levels])
        else:
            check_new_policy(config.decoder, self.data)
            datamodule = self.datamodule([*levels_needed(self.stage), *measured_levels])
            decoder = new_policy(config, datamodule)
        decode = config.decoding(self._usual_length(decoder, datamodule), whole_words=self._has_whole_words(decoder))
        return XeModule(self._model({"decoder": decoder}, decode), config), datamodule

    def _usual_length(self, policy: Policy, datamodule: CaptionDataModule) -> int:
        return min(LENGTH_LIMIT, policy.tokenizer.usual_length(some_captions(datamodule), self.data.corpus.max_length))

    def _has_whole_words(self, policy: Policy) -> bool:
        return isinstance(policy.tokenizer, WordTokenizer) and not self.data.corpus.vocabulary.by_character

    def _rl(self, config: RlConfig, measured_levels: Sequence[str]) -> tuple[RlModule, CaptionDataModule]:
        start = self.input(START_FROM)
        decoder = start.require("decoder", config.start_from)
        rewards = self.rewards()
        datamodule = self.datamodule([*decoder.levels, *rewards.levels, *measured_levels, *levels_needed(self.stage)])

        networks = {"decoder": decoder}
        shapes = replace(datamodule.shapes, vocabulary=decoder.tokenizer.reader_size)  # they read the policy's tokens
        for name, settings in (("sentence_policy", config.sentence_policy), ("ren", config.ren)):
            if not settings:
                continue
            sizes, earlier = settings.reader(decoder.settings.width), start.networks.get(name)
            if earlier is not None and earlier.settings == sizes:  # the earlier stage's network goes on learning
                networks[name] = earlier
                continue
            networks[name] = with_feature_statistics(AUXILIARY_NETWORKS[name](sizes, shapes), datamodule)
            if name == "sentence_policy":
                networks[name].start_neutral()
        assert start.decode is not None
        beta = config.sentence_policy.beta if config.sentence_policy else 1.0
        length = start.decode.max_length
        if start.seen and not start.seen.splits["train"] >= self.data.seen.splits["train"]:
            length = max(length or 1, self._usual_length(decoder, datamodule))  # new images' captions may be longer
        decode = config.decoding(length, beta, self._has_whole_words(decoder))
        module = RlModule(self._model(networks, decode), config)
        module.use_data(datamodule, rewards)
        return module, datamodule

    def rewards(self) -> RewardMix:
        assert isinstance(self.stage.config, RlConfig)
        return self._make_rewards("rewards", self.stage.config.reward_terms())

    def _reward_metrics(self, terms: Sequence[RewardTerm]) -> RewardMetrics:
        return RewardMetrics(self._make_rewards("metrics", terms), self.data.corpus)

    def _make_rewards(self, section: str, terms: Iterable[tuple[str, str, RewardSettings]]) -> RewardMix:
        def load_network(reward: str, network: str) -> Any:
            return self.input(f"{section}.{reward}").require(network, self.inputs[f"{section}.{reward}"])

        return make_rewards(terms, self.data.corpus, load_network)

    def datamodule(self, levels: Sequence[str]) -> CaptionDataModule:
        config = self.stage.config
        datamodule = CaptionDataModule(
            self.data,
            levels,
            config.batch_size,
            config.seed,
            config.workers,
            min_epoch_batches=config.min_epoch_batches,
        )
        datamodule.extract(self.fabric.device, rank_shard(self.fabric), SPLITS, self.also_extract)
        torch.manual_seed(config.seed)  # networks are made next
        return datamodule

    def _model(self, networks: dict[str, Any], decode: DecodeSettings | None = None) -> Checkpoint:
        config = asdict(self.stage.config) | {"data": self.data.source}
        config["encoder_precision"] = BF16 if self.data.spec.bf16 else FULL  # so that `evaluate` reads the same store
        if isinstance(policy := networks.get("decoder"), PretrainedPolicy):
            policy.gradient_checkpointing = bool(config["gradient_checkpointing"])
            config |= {"model": self.data.spec.name, "revision": self.data.spec.weights_digest}
        config["inputs"] = {role: str(path.absolute()) for role, path in self.inputs.items()}
        if self.stage.config.features:
            config["features"] = str(Path(self.stage.config.features).expanduser().resolve())
        if not Path(self.stage.config.cache_dir).expanduser().is_absolute():
            config["working_dir"] = str(Path.cwd())
        seen = self.data.seen.joined(seen_by(path, self.data) for path in self.inputs.values())
        return Checkpoint(networks, self.data.corpus.vocabulary, self.data.encoder, decode, config, seen)

    def input(self, role: str) -> Checkpoint:
        """An earlier stage's model, which must fit this stage's data."""
        decoder = own_decoder(self.stage) if role == START_FROM else None
        key = "decoder" if isinstance(self.stage.config, XeConfig) else "start_decoder"
        model = Checkpoint.load(self.inputs[role], decoder, key)
        if model.vocabulary != (vocabulary := self.data.corpus.vocabulary):
            if role != START_FROM:
                had = f"data={model.config['data']} min_count={model.config['min_count'] or 'null'}"
                raise UserError(f"{self.inputs[role]} has another vocabulary. It was trained with {had}.")
            if isinstance(model.require("decoder", self.inputs[role]).tokenizer, WordTokenizer):
                model = model.with_vocabulary(vocabulary, self.inputs[role], decoder)
        self._refuse_leak(self.inputs[role])
        reads_images = any(network.levels for network in model.networks.values())
        if reads_images and not model.encoder.fits(self.data.spec):
            spec = model.encoder
            if spec.prompt is not None:
                keys = f"model={spec.name} revision={spec.weights_digest} prompt={shlex.quote(spec.prompt)}"
                raise UserError(f"{self.inputs[role]} was trained with another model or prompt. Set {keys}.")
            weights = f" encoder_weights={spec.weights or 'null'}" if spec.weights or self.data.spec.weights else ""
            raise UserError(
                f"{self.inputs[role]} was trained on other features. "
                f"Set encoder={spec.name}{weights} image_size={spec.image_size} grid_size={spec.grid_size or 'null'}."
            )
        return model

    def _refuse_leak(self, model: Path) -> None:
        seen, pairs = seen_by(model, self.data), zip(self.data.images, self.data.dataset.contents, strict=True)
        if leaked := [str(image.id) for image, content in pairs if seen.leaked_into(content, image.split)]:
            raise UserError(
                f"{model} trained on {count(len(leaked), 'image')} that this data holds out: "
                f"{first_few(leaked)}. Give the images the names and splits that they had then."
            )


def own_decoder(stage: Stage) -> str | None:
    """The decoder that the user's own settings name, for this stage's policy or those before it."""
    for config in (each.config for each in reversed(stage.lineage())):
        if isinstance(config, RlConfig) and config.start_decoder:
            return config.start_decoder
        if isinstance(config, XeConfig) and is_users(config.decoder.use):
            return config.decoder.use
    return None
