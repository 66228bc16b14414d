"""CLIPScore and RefCLIPScore (Hessel et al. 2021), on any of open_clip's models."""

import importlib.util
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
lazy import open_clip

from captionrl.errors import UserError, unknown
from captionrl.images.loading import load_image

PAPER_MODEL, PAPER_WEIGHTS = "ViT-B-32-quickgelu", "openai"
PROMPT = "A photo depicts "
SCALE = 2.5  # the paper's w, which stretches CLIP's cosines to about [0, 1]
IMAGES_AT_ONCE = 32
TEXTS_AT_ONCE = 64


def clip_score(captions: Tensor, images: Tensor) -> Tensor:
    """CLIPScore (N,), from (N, D) unit vectors."""
    return SCALE * (captions * images).sum(1).clamp_min(0)


def ref_clip_score(captions: Tensor, images: Tensor, references: Tensor) -> Tensor:
    """The harmonic mean of CLIPScore and the best cosine with (N, R, D) references, which zeros may pad."""
    visual, textual = clip_score(captions, images), (captions[:, None] * references).sum(2).amax(1).clamp_min(0)
    return 2 * visual * textual / (visual + textual).clamp_min(torch.finfo(visual.dtype).tiny)


def by_image(embedded: Tensor, references: Sequence[Sequence[str]]) -> Tensor:
    """Group the (total, D) vectors of all references by image, as (B, R, D) padded with zeros."""
    return pad_sequence(list(embedded.split([len(captions) for captions in references])), batch_first=True)


def require_open_clip() -> None:
    if importlib.util.find_spec("open_clip") is None:
        raise UserError("CLIP's scores need open_clip. Install it with: pip install open_clip_torch")


@dataclass(frozen=True)
class ClipSpec:
    model: str  # one of open_clip's architectures
    weights: str  # one of its tags for that architecture, or a file

    @classmethod
    def named(cls, model: str | None = None, weights: str | None = None) -> ClipSpec:
        """The paper's CLIP by default. The names are checked, and nothing is loaded."""
        require_open_clip()
        model, weights = model or PAPER_MODEL, weights or PAPER_WEIGHTS
        if model not in open_clip.list_models():
            raise unknown("clip_model", model, open_clip.list_models())
        if weights in (tags := open_clip.list_pretrained_tags_by_model(model)):
            return cls(model, weights)
        if not (path := Path(weights).expanduser()).is_file():
            known = ", ".join(tags) or "it has none"
            raise UserError(f"clip_weights={weights} is neither a file nor one of {model}'s tags: {known}.")
        return cls(model, str(path.resolve()))

    @property
    def file(self) -> Path | None:
        return Path(self.weights) if Path(self.weights).is_absolute() else None


class Clip:
    """A frozen CLIP that gives unit vectors, in full precision. Not a Module, so nothing can train or save it."""

    def __init__(self, spec: ClipSpec) -> None:
        # OpenAI's weights need QuickGELU, and open_clip only warns when the architecture's name lacks it.
        quick_gelu = open_clip.get_pretrained_cfg(spec.model, spec.weights).get("quick_gelu", False)
        try:
            with torch.random.fork_rng(devices=[]):
                model, _, self.preprocess = open_clip.create_model_and_transforms(
                    spec.model, spec.weights, force_quick_gelu=quick_gelu
                )
            self.tokenize = open_clip.get_tokenizer(spec.model)
        except Exception as error:  # open_clip passes on whatever the hub, the network or the file format raised
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"Could not load CLIP {spec.model} with the weights {spec.weights}: {reason}") from error
        self.model, self.device = model.requires_grad_(False).eval(), torch.device("cpu")
        self.causal = type(model) is open_clip.CLIP and model.attn_mask is not None and model.text_pool_type == "argmax"

    def to(self, device: torch.device) -> None:
        if device != self.device:
            self.model, self.device = self.model.to(device), device

    def embed_images(self, images: Sequence[Path | Image.Image]) -> Tensor:
        """(N, D), after CLIP's own resizing and centre crop."""
        embedded = []
        with ThreadPoolExecutor(torch.get_num_threads()) as pool, torch.autocast(self.device.type, enabled=False):
            for start in range(0, len(images), IMAGES_AT_ONCE):
                pixels = pool.map(self.preprocess, pool.map(load_image, images[start : start + IMAGES_AT_ONCE]))
                embedded.append(self.model.encode_image(torch.stack(list(pixels)).to(self.device), normalize=True))
        return torch.cat(embedded)

    def embed_captions(self, captions: Sequence[str]) -> Tensor:
        """(N, D), each after the paper's prompt and cut to CLIP's context. A repeated caption is embedded once."""
        rows = {caption: row for row, caption in enumerate(dict.fromkeys(captions))}
        tokens = self.tokenize([PROMPT + caption for caption in rows]).to(self.device)
        order = tokens.argmax(1).argsort(stable=True)  # by length: the end of the text has the highest id
        with torch.autocast(self.device.type, enabled=False):
            embedded = torch.cat([self._embed_tokens(tokens[batch]) for batch in order.split(TEXTS_AT_ONCE)])
        sorted_position = order.argsort()
        return F.normalize(embedded)[sorted_position[[rows[caption] for caption in captions]]]

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        if not self.causal:
            return self.model.encode_text(tokens)
        # Attention is causal, so cutting off the padding after the longest text changes nothing and saves time.
        length = int(tokens.argmax(1).max()) + 1
        shortened = {
            "positional_embedding": self.model.positional_embedding[:length],
            "attn_mask": self.model.attn_mask[:length, :length],
        }
        return torch.func.functional_call(self.model, shortened, (None, tokens[:, :length]))[1]
