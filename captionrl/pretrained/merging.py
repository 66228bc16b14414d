"""Saves a tuned pretrained model as a whole model of its own, for plain transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers

from captionrl.decoding import DecodeSettings
from captionrl.pretrained.loading import load_model, load_processor
from captionrl.pretrained.lora import ADAPTER, FusedLoraLinear
from captionrl.pretrained.policy import PretrainedPolicy


@torch.no_grad()
def save_merged(policy: PretrainedPolicy, decoding: DecodeSettings, folder: Path) -> None:
    """In full precision: bf16 would round much of a small update away."""
    options = policy.settings.options
    model = load_model(options["model"], options["revision"], torch.float32)
    merged, tuned = model.get_decoder(), policy.path.language_model
    if options["lora_rank"]:
        for name, module in tuned.named_modules():
            if isinstance(module, FusedLoraLinear):
                merged.get_submodule(name).weight.add_(module.get_delta_weight(ADAPTER))
    else:
        merged.load_state_dict(tuned.state_dict())
    model.generation_config = _generation_config(policy, decoding)
    model.save_pretrained(folder)

    processor = load_processor(options["model"], options["revision"])
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False
    processor.save_pretrained(folder)


def _generation_config(policy: PretrainedPolicy, decoding: DecodeSettings) -> Any:
    tokenizer = policy.tokenizer
    beams = {"num_beams": decoding.beam_size, "length_penalty": decoding.length_penalty, "early_stopping": "never"}
    return transformers.GenerationConfig(
        max_new_tokens=decoding.max_length,
        eos_token_id=tokenizer.end_token,
        pad_token_id=tokenizer.end_token,
        suppress_tokens=policy.ban.isinf().nonzero()[:, 0].tolist(),
        renormalize_logits=True,  # over the tokens that are left, as in training
        **(beams if decoding.beam_size > 1 else {}),
    )


def unsupported_settings(decoding: DecodeSettings) -> list[str]:
    """Those that change the captions here, and that transformers does not have, or applies to the prompt too."""
    names = ("beta", "beam_groups", "risk_samples", "no_repeat_ngram", "allow_doubling")
    changed = [name for name in names if getattr(decoding, name) != getattr(DecodeSettings, name)]
    return [f"{name}={getattr(decoding, name)}".lower() for name in changed]
