"""What a model is given before it writes a caption, and how its answer begins and ends."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

_ANSWER = "XYZ"  # stands for the caption, to find what a chat template puts around one


class Prompter:
    def __init__(self, processor: Any, config: Any, prompt: str) -> None:
        self.processor, self.config = processor, config
        tokenizer = processor.tokenizer
        # BLIP's `generate` replaces the tokenizer's first token and drops its last, which then ends the caption.
        self.is_blip = config.model_type == "blip"
        self.text, self.answer_prefix = prompt, ""
        self.end_token: int = config.text_config.sep_token_id if self.is_blip else tokenizer.eos_token_id
        self.has_chat_template = bool(getattr(processor, "chat_template", None))
        if self.has_chat_template:
            question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
            answer = [{"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]}]
            self.text = processor.apply_chat_template(question, add_generation_prompt=True)
            before, _, after = processor.apply_chat_template(question + answer).rpartition(_ANSWER)
            self.answer_prefix = before[len(self.text) :] if before.startswith(self.text) else ""
            # A turn may end with another token than the tokenizer's EOS.
            ending = tokenizer.encode(after, add_special_tokens=False)
            self.end_token = next((token for token in ending if token in control_tokens(tokenizer)), self.end_token)

    def inputs(self, image: Image.Image) -> dict[str, Tensor]:
        """The model's arguments for one image. It is not cut into tiles, which would multiply the work."""
        processor, bos = self.processor, self.processor.tokenizer.bos_token
        options: dict[str, Any] = {"add_special_tokens": not (bos and self.text.startswith(bos))}
        if hasattr(processor.image_processor, "do_image_splitting"):
            options["do_image_splitting"] = False
        inputs = dict(processor(text=[self.text], images=[image], return_tensors="pt", **options))
        if self.is_blip:
            tokens = torch.tensor([[self.config.text_config.bos_token_id, *inputs["input_ids"][0, 1:-1]]])
            inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return inputs


def control_tokens(tokenizer: Any) -> set[int]:
    """Those that are no text: image placeholders, the marks of turns, padding and the like."""
    return {
        *tokenizer.all_special_ids,
        *(number for number, token in tokenizer.added_tokens_decoder.items() if token.special),
    }


def on_device(inputs: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)
        for name, value in inputs.items()
    }
