"""The RL update. SCST, MLPR and REN are settings of this one module.

Where it departs from the papers (docs/methods gives the reasons in full):
- MLPR's Eq. 7 is a product that a zero guidance term would minimise, so the loss follows Eq. 8's gradients.
- Eq. 8 prints c_t in word t's baseline. That depends on the word and biases the gradient, so it is c_{t−1}.
- Wu et al.'s Eq. 16 would reward samples that are worse than the baseline, so a word gets (R − b)·(1 + W_t).
"""

import copy
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.checkpoint import Checkpoint
from captionrl.decoding import DecodeSettings, sample
from captionrl.errors import UserError
from captionrl.runtime.plugins.parts import blamed
from captionrl.runtime.ranks import gather_objects
from captionrl.text.special import PAD
from datamodules.batch import Batch
from datamodules.datamodule import CaptionDataModule
from lightning_modules import losses
from lightning_modules.base import OptimiserSettings, StepOutput
from lightning_modules.captioning import CaptioningModule
from lightning_modules.rl.baselines import BASELINES, find_baseline
from lightning_modules.rl.regularisers import regularise
from lightning_modules.rl.ren import RenTrainer
from lightning_modules.rl.rivals import BatchRivals, FrozenCaptions
from lightning_modules.rl.sample_curves import SampleCurves
from lightning_modules.rl.settings import RlSettings
from rewards.credit.ren_weights import word_advantages
from rewards.learned import SentenceReward, VisionLanguageReward
from rewards.mix import RewardMix
from rewards.overlap import CiderReward
from rewards.rollout import Rollout

PAPER_REWARDS = (CiderReward, VisionLanguageReward, SentenceReward)


class RlModule(CaptioningModule):
    def __init__(
        self,
        model: Checkpoint,
        optimiser: OptimiserSettings,
        settings: RlSettings,
        rewards: RewardMix,
        data: CaptionDataModule,
    ) -> None:
        super().__init__(model, optimiser)
        assert self.decoding.max_length is not None
        self.settings, self.rewards, self.max_length = settings, rewards, self.decoding.max_length
        self.baseline = find_baseline(settings.baseline)
        # The sentence policy is the baseline of the vision-language term, and `baseline` that of all the others.
        judged = (name for name, term in rewards.terms.items() if isinstance(term.reward, VisionLanguageReward))
        self.vision_language = next(judged, None) if settings.sentence_policy else None
        self.baselined_rewards = rewards.without(self.vision_language)
        # Held by a plain object, which keeps it out of the optimiser and of checkpoints.
        frozen = copy.deepcopy(self.decoder).eval() if settings.needs_frozen_policy else None
        self.frozen_captions = FrozenCaptions(frozen, DecodeSettings(max_length=self.max_length), data)
        self.ren = RenTrainer(self.networks["ren"], settings.ren) if settings.ren else None
        self.sample_curves = SampleCurves(model.vocabulary)
        self.decoder.train(settings.sample_dropout)
        self._curves: dict[str, Tensor] = {}
        # The papers choose their models by CIDEr. It would throw away a model that learnt what another reward asks.
        if any(term.weight and not isinstance(term.reward, PAPER_REWARDS) for term in rewards.terms.values()):
            self.monitor = "reward"
        self._validation_rewards: dict[int, dict[str, float]] = {}

    def training_step(self, batch: Batch, _: int) -> StepOutput:
        samples = sample(self.decoder, batch.features, self.settings.samples, self.max_length)
        rollout = Rollout(samples.tokens, batch, self.checkpoint.vocabulary)
        terms = self.rewards.score(rollout)  # each (B, S)
        reward = self.rewards.total(terms, rollout)
        advantage = self.advantage(self.baselined_rewards.total(terms, rollout), batch)  # (B, S)
        curves = {f"reward/{name}": term.mean() for name, term in terms.items()}

        loss: dict[str, Tensor] = {}
        per_word = advantage[..., None].expand_as(samples.tokens)  # (B, S, T)
        if self.settings.sentence_policy:
            per_word, loss = self.sentence_policy_step(rollout, advantage, terms)
        real = samples.tokens != PAD
        curves |= {"rl/reward": reward.mean(), "rl/advantage": losses.mean_over_prefixes(per_word, real)}
        curves["rl/baseline"] = curves["rl/reward"] - curves["rl/advantage"]
        if self.ren:
            weights, ren_curves = self.ren.weigh(rollout)
            per_word = word_advantages(per_word, reward, weights, self.ren.settings.printed)
            curves |= ren_curves
        if self.settings.entropy or self.settings.kl:
            bonus, bonus_curves = regularise(samples, batch.features, self.frozen_captions.decoder, self.settings)
            per_word, curves = per_word + bonus, curves | bonus_curves
        loss["policy"] = losses.policy_loss(samples.log_probs, per_word)

        self._curves = curves | {f"loss/{name}": part.detach() for name, part in loss.items()}
        self._curves |= self.sample_curves(samples)
        return {"loss": torch.stack(list(loss.values())).sum() * self.rank_weight(batch), "curves": self._curves}

    def advantage(self, rewards: Tensor, batch: Batch) -> Tensor:
        own = self.settings.baseline not in BASELINES  # a fault in a built-in one keeps its traceback
        with blamed(f"The baseline '{self.settings.baseline}'") if own else nullcontext():
            advantage = self.baseline(rewards, BatchRivals(self, self.frozen_captions, self.baselined_rewards, batch))
        if not isinstance(advantage, Tensor) or advantage.shape != rewards.shape or not advantage.isfinite().all():
            shape = tuple(rewards.shape)
            raise UserError(f"The baseline '{self.settings.baseline}' must return a finite tensor of shape {shape}.")
        return advantage.detach()

    def sentence_policy_step(
        self, rollout: Rollout, advantage: Tensor, terms: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Each word's δ, and the sentence policy's own losses (MLPR's Eq. 6 and 8)."""
        settings, name = self.settings.sentence_policy, self.vision_language
        assert settings is not None
        weight, vision_language = (self.rewards.terms[name].weight, terms[name]) if name else (0.0, advantage * 0)
        confidence = self.networks["sentence_policy"].prefix_similarity(rollout.features, rollout.grouped)
        prefixes = F.pad(rollout.grouped != PAD, (1, 0), value=True)  # (B, S, T + 1)
        errors = losses.sentence_errors(advantage, vision_language, confidence, weight)
        loss = {"sentence-policy": losses.sentence_policy_loss(errors, confidence, prefixes, weight)}
        if settings.guidance:
            loss["guidance"] = settings.guidance * losses.guidance_loss(vision_language, confidence, prefixes)
        return (errors[..., 1:] if settings.printed else errors[..., :-1]).detach(), loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.ren:
            self._curves.update(self.ren.update(self.gain))  # in place: callbacks hold this step's dictionary

    def gain(self, batch: Batch) -> Tensor:
        """R⁺ − b: how far the updated captioner is ahead of the frozen one."""
        rivals = BatchRivals(self, self.frozen_captions, self.rewards, batch)
        with self.trainer.precision_plugin.forward_context():
            return rivals.greedy() - rivals.frozen()

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = [{"params": list(self.decoder.parameters())}]
        if settings := self.settings.sentence_policy:
            lr = self.optimiser_settings.lr if settings.lr is None else settings.lr
            groups.append({"params": list(self.networks["sentence_policy"].parameters()), "lr": lr})
        return groups

    def validate_captions(self, tokens: Tensor, batch: Batch) -> None:
        if self.monitor == "reward":
            rollout = Rollout(tokens[:, None], batch, self.checkpoint.vocabulary)
            terms = self.rewards.score(rollout)
            named = {"reward": self.rewards.total(terms, rollout)} | {f"reward/{n}": t for n, t in terms.items()}
            for row, image in enumerate(batch.index.tolist()):
                self._validation_rewards[image] = {name: float(values[row]) for name, values in named.items()}

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if self.monitor == "reward":
            images = {i: each for part in gather_objects(self._validation_rewards) for i, each in part.items()}.values()
            self.reward_scores = {name: fmean(each[name] for each in images) for name in next(iter(images))}
            self._validation_rewards = {}

    def on_validation_start(self) -> None:
        self.rewards.to(self.device)

    def on_fit_start(self) -> None:
        self.rewards.to(self.device)
        if self.frozen_captions.decoder:
            self.frozen_captions.decoder.to(self.device)
