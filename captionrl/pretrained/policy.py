"""A pretrained vision-language model as a policy. It trains LoRA, or all layers of its language model."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from captionrl.errors import UserError
from captionrl.features import INPUTS, LAYOUT, Features, device_of, image_count
from captionrl.networks.base import Shapes
from captionrl.networks.rows import ActiveCaptions
from captionrl.policies import SOFTMAX, Distribution, Policy, Samples, Step
from captionrl.policies.sampling import common_uniforms, draw, unroll
from captionrl.pretrained.fast_path import FastPath
from captionrl.pretrained.frozen_head import frozen_head_log_probs
from captionrl.pretrained.loading import fastest_dtype, load_model, load_processor, transformer_layers
from captionrl.pretrained.plain_path import PlainPath
from captionrl.pretrained.prompts import Prompter
from captionrl.pretrained.sharding import in_lockstep, shard_layers
from captionrl.pretrained.tokenizer import PretrainedTokenizer
lazy from captionrl.pretrained.lora import add_lora

PRETRAINED = "pretrained"  # its name among the decoders
LOGITS_AT_ONCE = 2**22  # positions × vocabulary


class PretrainedPolicy(Policy):
    """Its state holds only the weights that train. The others come from the named revision of the base model."""

    levels = (INPUTS, LAYOUT)

    def __init__(
        self,
        settings: Any,
        shapes: Shapes,
        model: str,
        revision: str,
        prompt: str,
        fast: bool,
        lora_rank: int,
        lora_alpha: int,
    ) -> None:
        """With a `lora_rank` of 0, the layers themselves train."""
        super().__init__(settings, shapes)
        self.compute_dtype, self.gradient_checkpointing, self.is_sharded = fastest_dtype(), False, False
        self.can_shard = fast and lora_rank > 0
        # Weights that train are in full precision: bf16 would round small updates away.
        base = load_model(model, revision, self.compute_dtype if lora_rank else torch.float32)
        self.prompter = prompter = Prompter(load_processor(model, revision), base.config, prompt)
        self.tokenizer = tokenizer = PretrainedTokenizer(prompter, base.config.get_text_config(decoder=True).vocab_size)
        self.ban = nn.Buffer(torch.zeros(tokenizer.size), persistent=False)
        self.ban[tokenizer.banned] = -torch.inf
        _make_trainable(base, lora_rank, lora_alpha)
        self.path: Any = FastPath(base) if fast else PlainPath(base, prompter)
        self.register_state_dict_post_hook(_leave_out_base_weights)
        self.register_load_state_dict_pre_hook(_fill_in_base_weights)
        self.trained_names = {name for name, weight in self.named_parameters() if weight.requires_grad}

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, so that scoring sees the distribution that sampling drew from."""
        super().train(False)
        self.training = mode
        return self

    def frozen(self) -> Self:
        shared = {id(weight): weight for weight in self.parameters() if not weight.requires_grad}
        return copy.deepcopy(self, shared).requires_grad_(False).eval()

    def generating(self) -> AbstractContextManager[Any]:
        if not self.is_sharded:
            return nullcontext()
        return in_lockstep(self.path.language_model, self._idle_pass, self.ban.device)

    def _idle_pass(self) -> None:
        with self._autocast():
            self.path.idle_pass(self.ban.device)

    def encode(self, features: Features) -> Any:
        with self._autocast():
            return self.path.encode(features)

    def start(self, memory: Any, rows: ActiveCaptions) -> Any:
        return self.path.start(memory, rows)

    def reorder(self, state: Any, index: Tensor) -> Any:
        return self.path.reorder(state, index)

    def step(self, memory: Any, rows: ActiveCaptions, tokens: Tensor, state: Any) -> Step:
        with self._autocast():
            return Step(*self.path.step(memory, rows, tokens, state))

    def logits(self, output: Tensor, ban: bool = True) -> Tensor:
        with self._autocast():
            logits = self.path.head(output).float()
        return logits + self.ban if ban else logits

    def sample(
        self, features: Features, per_image: int, max_length: int, distribution: Distribution = SOFTMAX
    ) -> Samples:
        """Draws without a gradient, and then scores all tokens in one parallel pass. Both use one run of the prompt."""
        # Checkpointed and sharded layers pass no gradient through a cache, so there the prompt runs again.
        shares_prompt = torch.is_grad_enabled() and not (self.gradient_checkpointing or self.is_sharded)
        rows = ActiveCaptions.every(image_count(features), per_image, device_of(features))
        uniforms = common_uniforms(rows, max_length)

        def next_tokens(rows: ActiveCaptions, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
            step = self.step(memory, rows, tokens, state)
            return draw(distribution.log_probs(self.logits(step.output)).exp_(), next(uniforms)[rows.slot]), step.state

        with self.generating(), self._autocast():  # one autocast for all steps casts LoRA's weights once
            torch.clear_autocast_cache()
            with torch.set_grad_enabled(shares_prompt):
                memory = self.encode(features)
            with torch.no_grad():
                tokens = unroll(next_tokens, self.reorder, self.tokenizer, rows, self.start(memory, rows), max_length)
        tokens = tokens.unflatten(0, (-1, per_image))
        return Samples(tokens, self._score(features, tokens, distribution, memory=memory if shares_prompt else None))

    def score(self, features: Features, captions: Tensor, distribution: Distribution = SOFTMAX) -> Tensor:
        return self._score(features, captions, distribution)

    def score_references(
        self, features: Features, captions: Tensor, smoothing: float = 0.0, scheduled_sampling: float = 0.0
    ) -> Tensor:
        """Without the ban, since a reference may hold the unknown token."""
        if scheduled_sampling:
            raise UserError("scheduled_sampling does not work with a pretrained model. Set it to 0.")
        return self._score(features, captions, SOFTMAX, ban=False, smoothing=smoothing)

    def _score(
        self,
        features: Features,
        captions: Tensor,
        distribution: Distribution,
        ban: bool = True,
        smoothing: float = 0.0,
        memory: Any = None,
    ) -> Tensor:
        real, at_once = captions != self.tokenizer.padding, max(1, LOGITS_AT_ONCE // self.tokenizer.size)
        torch.clear_autocast_cache()  # casts that were made without a gradient must not be reused with one
        with self._autocast(), self._recomputing_layers():
            outputs = self.path.outputs(features, captions, real, memory)
        parts = zip(outputs.split(at_once), captions[real].split(at_once), strict=True)
        head = partial(self.logits, ban=ban)
        scores = torch.cat([frozen_head_log_probs(head, *part, distribution, smoothing) for part in parts])
        return scores.new_zeros(captions.shape).masked_scatter(real, scores)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.ban.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)

    @contextmanager
    def _recomputing_layers(self) -> Iterator[None]:
        """The library checkpoints only layers in training mode. So each layer gets that mode, but not its dropout."""
        wanted = self.gradient_checkpointing and torch.is_grad_enabled()
        layers = transformer_layers(self) if wanted else []
        for layer in layers:
            layer.gradient_checkpointing = layer.training = True
            layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                layer.gradient_checkpointing = layer.training = False


def shard_policies(policies: list[PretrainedPolicy], device: torch.device) -> None:
    """A policy, and its copies for KL and REN. Each rank calls this, and later calls do nothing."""
    if not (policies and all(policy.can_shard for policy in policies)):
        raise UserError("trainer.strategy=fsdp is for a pretrained model with LoRA, on the fast path. Use ddp.")
    if whole := [policy for policy in policies if not policy.is_sharded]:
        shard_layers([transformer_layers(policy) for policy in whole], device)
    for policy in whole:
        policy.is_sharded = True


def _make_trainable(model: Any, lora_rank: int, lora_alpha: int) -> None:
    """The language model's layers. Its embeddings and head stay, since stored prompts are embedded already."""
    language_model = model.get_decoder()
    layers = transformer_layers(language_model)
    if not layers:
        raise UserError(f"Found no transformer layers to train in {type(model).__name__}'s language model.")
    if lora_rank:
        add_lora(language_model, layers, lora_rank, lora_alpha)
    else:
        for layer in layers:
            layer.requires_grad_(True)


def _leave_out_base_weights(policy: PretrainedPolicy, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in [name for name in state if name.startswith(prefix)]:
        if name.removeprefix(prefix) not in policy.trained_names:
            del state[name]


def _fill_in_base_weights(policy: PretrainedPolicy, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """With the weights that it has, so that a strict load still finds any missing weight that trains."""
    for name, weight in policy.path.state_dict(prefix="path.").items():
        if name not in policy.trained_names:
            state.setdefault(prefix + name, weight)
