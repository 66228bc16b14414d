"""The library's whole forward pass on each caption alone. It is slow, and right for every family."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from captionrl.features import INPUTS, LAYOUT, Features
from captionrl.networks.rows import ActiveCaptions
from captionrl.pretrained.digits import from_digits
from captionrl.pretrained.prompts import Prompter, on_device

type Inputs = dict[str, Tensor]
type State = tuple[Tensor, bool]  # the (N, t) tokens so far, and whether the first step is still to come


class PlainPath(nn.Module):
    def __init__(self, model: Any, prompter: Prompter) -> None:
        super().__init__()
        self.model, self.prompter, self.head = model, prompter, nn.Identity()  # the outputs are logits already

    @property
    def language_model(self) -> Any:
        return self.model.get_decoder()

    def encode(self, features: Features) -> list[Inputs]:
        sizes = from_digits(features[LAYOUT].vectors[:, 0]).tolist()
        pictures = (
            Image.fromarray(pixels[: width * height].view(height, width, 3).byte().cpu().numpy())
            for pixels, (width, height) in zip(features[INPUTS].vectors, sizes, strict=True)
        )
        return [on_device(self.prompter.inputs(picture), self.model) for picture in pictures]

    def start(self, memory: list[Inputs], rows: ActiveCaptions) -> State:
        return rows.slot.new_empty(len(rows), 0), True

    def reorder(self, state: State, index: Tensor) -> State:
        return state[0][index], state[1]

    def step(self, memory: list[Inputs], rows: ActiveCaptions, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        so_far, is_first = state
        so_far = so_far if is_first else torch.cat([so_far, tokens[:, None]], 1)
        pairs = zip(rows.image.tolist(), so_far, strict=True)
        return torch.stack([self._logits(memory[image], caption)[-1] for image, caption in pairs]), (so_far, False)

    def outputs(self, features: Features, captions: Tensor, real: Tensor, memory: list[Inputs] | None) -> Tensor:
        memory, present = memory or self.encode(features), real[..., 0].nonzero().tolist()
        return torch.cat([self._logits(memory[i], captions[i, j][real[i, j]][:-1]) for i, j in present])

    def _logits(self, prompt: Inputs, tokens: Tensor) -> Tensor:
        """(t + 1, V): after the prompt, and after each of t tokens."""
        inputs = dict(prompt)
        for name, values in prompt.items():
            if name == "input_ids":
                inputs[name] = torch.cat([values, tokens[None]], 1)
            elif name == "attention_mask" or name.endswith("token_type_ids"):  # text continues as the prompt ended
                inputs[name] = torch.cat([values, values[:, -1:].expand(1, len(tokens))], 1)
        if self.model.config.model_type == "paligemma":  # its prompt attends both ways, and type 1 marks the answer
            inputs["token_type_ids"][:, prompt["input_ids"].shape[1] :] = 1
        inputs.pop("labels", None)
        return self.model(**inputs).logits[0, -len(tokens) - 1 :]
