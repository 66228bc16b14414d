"""The RL update. A method is a choice of rewards, baseline, credit parts and objective."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from captionrl.checkpoint import Checkpoint, read_checkpoint
from captionrl.decoding import DecodeSettings
from captionrl.errors import UserError
from captionrl.networks.renumbering import renumbered
from captionrl.policies import Policy
from captionrl.policies.word_tokenizer import WordTokenizer
from captionrl.runtime.plugins.parts import is_available
from captionrl.text.vocabulary import Vocabulary
from datamodules.batch import Batch
from datamodules.datamodule import CaptionDataModule
from lightning_modules.base import StepOutput
from lightning_modules.captioning import CaptioningModule
from lightning_modules.rl.baselines import Baseline
from lightning_modules.rl.credit_parts import credit_parts
from lightning_modules.rl.objectives import DPO, Experience, Objective
from lightning_modules.rl.rivals import BatchRivals, FrozenCaptions
from lightning_modules.rl.sample_curves import SampleCurves
from lightning_modules.rl.settings import REWARD, RlSettings
from rewards.credit.base import CreditChain
from rewards.credit.user_credit import UserCredit
from rewards.mix import RewardMix, Rewards
from rewards.registry import make_rewards
from rewards.rollout import Rollout


class RlModule(CaptioningModule):
    settings_type = RlSettings
    settings: RlSettings

    def __init__(self, model: Checkpoint, settings: RlSettings) -> None:
        """Training also needs `use_data`, which a Trainer with a `CaptionDataModule` calls if nobody has."""
        super().__init__(model, settings)
        assert self.decoding.max_length is not None
        self.max_length = self.decoding.max_length
        frozen = self.policy.frozen() if settings.needs_frozen_policy else None
        self.frozen_captions = FrozenCaptions(frozen, DecodeSettings(max_length=self.max_length))
        self.credit = CreditChain(list(credit_parts(settings, model.networks, frozen)))
        self.credit_modules = nn.ModuleList(module for part in self.credit.parts for module in part.kept_modules())
        baseline = ("none", {}) if settings.objective == DPO else (settings.baseline, settings.baseline_options)
        self.baseline = Baseline(*baseline, self.credit.rewards_with_own_baseline)
        self.objective = Objective(settings.objective, settings.objective_options)
        if self.objective.epochs > 1 and settings.sample_dropout:
            raise UserError("objective.epochs above 1 would count dropout's noise as change. Set sample_dropout=false.")
        self.rewards = RewardMix({})
        self.user_modules = self._collect_user_modules()
        self.sample_curves = SampleCurves(model.vocabulary)
        self.policy.train(settings.sample_dropout)
        self._step_curves: dict[str, Tensor] = {}
        self._experience: Experience | None = None  # the latest, if the objective updates on it several times
        self._is_repeating = False
        self.latest_samples: tuple[Rollout, Rewards] | None = None  # for a logger to show

    def training_step(self, batch: Batch, _: int) -> StepOutput:
        if self._is_repeating:
            return self._repeat_step(batch)
        rollout = self.collect(batch)
        rewards = self.rewards(rollout)
        caption_advantages = self.baseline(rewards, self.baseline_rewards(batch))  # (B, S)
        credit = self.credit(rollout, rewards, caption_advantages)  # its advantages are (B, S, T)
        experience = self._make_experience(rollout, rewards, credit.advantages)
        losses = credit.losses | {"policy": self.objective(experience)}

        self._step_curves = self._curves(rollout, rewards, losses, credit.curves)
        return self._output(batch, torch.stack(list(losses.values())).sum())

    def _make_experience(self, rollout: Rollout, rewards: Rewards, advantages: Tensor) -> Experience:
        @cache
        def starting_log_probs() -> Tensor:
            assert self.frozen_captions.policy is not None
            return self.frozen_captions.policy.score(rollout.features, rollout.policy_tokens, self.settings.sampling)

        assert rollout.log_probs is not None
        experience = Experience(rollout, rewards, advantages.detach(), rollout.log_probs, starting_log_probs)
        self._experience = experience if self.objective.epochs > 1 else None
        return experience

    def _repeat_step(self, batch: Batch) -> StepOutput:
        """Another update on the latest rollout, with the same advantages."""
        assert self._experience is not None
        log_probs = self.policy.score(batch.features, self._experience.rollout.policy_tokens, self.settings.sampling)
        # DDP waits for a gradient of each weight, also of those that learn only in a rollout's first update.
        zero = sum(0 * weight.sum() for weight in self._credit_weights())
        return self._output(batch, self.objective(replace(self._experience, log_probs=log_probs)) + zero)

    def _output(self, batch: Batch, loss: Tensor) -> StepOutput:
        loss = loss * self.rank_weight(batch)
        if self.settings.xe_weight:
            xe_loss = self.xe_loss(batch)
            self._step_curves.setdefault("loss/xe", xe_loss.detach())
            loss = loss + self.settings.xe_weight * xe_loss
        return {"loss": loss, "curves": self._step_curves}

    def collect(self, batch: Batch) -> Rollout:
        """Sample captions, and keep their log-probabilities for the gradient."""
        samples = self.policy.sample(batch.features, self.settings.samples, self.max_length, self.settings.sampling)
        return Rollout(samples.tokens, batch, self.tokenizer, samples.log_probs)

    def baseline_rewards(self, batch: Batch) -> BatchRivals:
        """The rewards of the captions that a baseline may compare the samples with, such as the greedy one."""
        return BatchRivals(self, self.frozen_captions, self.rewards, self.tokenizer, batch)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for epoch in range(self.objective.epochs):  # each call runs `training_step` and the backward pass
            self._is_repeating = epoch > 0
            super().optimizer_step(*args, **kwargs)
        self._is_repeating, self._experience = False, None
        for part in self.credit.parts:
            with self.trainer.precision_plugin.forward_context():
                curves = part.after_update(self.baseline_rewards)
            self._step_curves.update(curves)  # in place, since `training_step` has already returned this dictionary

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        super().on_before_optimizer_step(optimizer)
        for weight in self._credit_weights() if self._is_repeating else ():
            weight.grad = None  # or Adam's momentum would move it

    def _credit_weights(self) -> list[Tensor]:
        of_user = [part.function for part in self.credit.parts if isinstance(part, UserCredit)]
        weights = [
            weight for part in self.credit.parts for group in part.parameter_groups() for weight in group["params"]
        ]
        weights += [weight for part in of_user if isinstance(part, nn.Module) for weight in part.parameters()]
        return [weight for weight in weights if weight.requires_grad]

    def policies(self) -> list[Policy]:
        copies = (self.frozen_captions.policy, *self.credit_modules)
        return [self.policy, *(copy for copy in copies if isinstance(copy, Policy))]

    def parameter_groups(self) -> list[dict[str, Any]]:
        of_credit = [group for part in self.credit.parts for group in part.parameter_groups()]
        of_user = [weight for weight in self.user_modules.parameters() if weight.requires_grad]
        return [*super().parameter_groups(), *of_credit, *[{"params": of_user}] * bool(of_user)]

    def _collect_user_modules(self) -> nn.ModuleList:
        """A user's parts that are Modules. As submodules they move to the device, train, and are saved for a resume."""
        if isinstance(self.baseline.function, nn.Module):
            self.baseline.function.requires_grad_(False)  # no loss leads to it
        credit = [part.function for part in self.credit.parts if isinstance(part, UserCredit)]
        parts = [self.baseline.function, self.objective.function, *credit]
        return nn.ModuleList(part for part in parts if isinstance(part, nn.Module))

    def _curves(
        self, rollout: Rollout, rewards: Rewards, losses: dict[str, Tensor], of_credit: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        self.latest_samples = replace(rollout, log_probs=None), rewards
        curves = {f"reward/{name}": term.mean() for name, term in rewards.terms.items()} | of_credit
        curves["rl/reward"] = rewards.total.mean()
        curves["rl/baseline"] = curves["rl/reward"] - curves["rl/advantage"]
        return curves | {f"loss/{name}": loss.detach() for name, loss in losses.items()} | self.sample_curves(rollout)

    def use_data(self, data: CaptionDataModule, rewards: RewardMix | None = None) -> None:
        """Rewards depend on the data: CIDEr weighs words by the training split. By default they are made here."""
        corpus, terms = data.data.corpus, self.settings.reward_terms()
        if corpus.vocabulary != self.checkpoint.vocabulary:
            raise UserError("This data has another vocabulary than the model's. Train on the data that it came from.")
        self.frozen_captions.data = data
        self.tokenizer = self.policy.tokenizer.for_data(corpus.vocabulary, corpus.rare_words)
        self.rewards = rewards or make_rewards(terms, corpus, self._load_reward_network)
        if not rewards and self.frozen_captions.policy:
            self._restore_starting_policy(self.frozen_captions.policy)

    def _can_score_rewards(self, data: CaptionDataModule) -> bool:
        """Validation does without rewards that are the user's own and were not named again, or on other data."""
        has_code = all(is_available(use) for _, use, _ in self.settings.reward_terms())
        same_words = data.data.corpus.vocabulary == self.checkpoint.vocabulary
        return self.settings.validates_rewards and has_code and same_words

    def _load_reward_network(self, reward: str, network: str) -> Any:
        path = Path(self.checkpoint.config["inputs"][f"rewards.{reward}"])
        return Checkpoint.load(path).require(network, path)

    def _restore_starting_policy(self, frozen: Policy) -> None:
        """A loaded module has trained weights, and KL and the frozen baseline compare with the stage's start."""
        start = read_checkpoint(Path(self.checkpoint.config["inputs"]["start_from"]))
        weights, vocabulary = start["networks"]["decoder"]["weights"], Vocabulary(**start["vocabulary"])
        if isinstance(frozen.tokenizer, WordTokenizer):
            weights = renumbered(weights, frozen, vocabulary, self.checkpoint.vocabulary)
        frozen.load_state_dict(weights)

    def setup(self, stage: str) -> None:
        if self.objective.epochs > 1 and self.trainer.accumulate_grad_batches > 1:
            raise UserError("objective.epochs above 1 does not go with accumulated batches. Raise batch_size instead.")
        data = getattr(self.trainer, "datamodule", None)
        if not self.rewards.terms:  # it was loaded from a checkpoint
            if stage == "fit":
                if not isinstance(data, CaptionDataModule):
                    raise UserError("RL needs its data for the rewards. Call trainer.fit(module, datamodule).")
                self.use_data(data)
            elif isinstance(data, CaptionDataModule) and self._can_score_rewards(data):
                self.use_data(data)
        self.rewards.to(self.trainer.strategy.root_device)

    def on_fit_start(self) -> None:
        if self.frozen_captions.policy:  # only now, since FSDP shards it after `setup`
            self.frozen_captions.policy.to(self.trainer.strategy.root_device)

    def other_scores(self, tokens: Tensor, batch: Batch) -> dict[str, Tensor]:
        if not (self.settings.validates_rewards and self.rewards.terms):
            return {}
        rewards = self.rewards(Rollout(tokens[:, None], batch, self.tokenizer))
        return {REWARD: rewards.total} | {f"{REWARD}/{name}": term for name, term in rewards.terms.items()}
