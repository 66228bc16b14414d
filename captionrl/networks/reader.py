"""An LSTM caption encoder, for the auxiliary networks that score captions."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captionrl.networks.layers import Dropout, LSTMCell
from captionrl.networks.rows import Packed, Padded, State, by_steps, first
from captionrl.networks.stepwise import StepEmbedding, shared_weight_gradients
from captionrl.runtime.cuda_graphs import replayed
from captionrl.runtime.settings import require_range
from captionrl.text.special import BOS, PAD, UNK


@dataclass
class ReaderSettings:
    width: int = 512  # of the words, and of the space where captions are compared
    hidden: int = 512  # of the LSTM
    dropout: float = 0.0

    def __post_init__(self) -> None:
        require_range(self, "width", "hidden", low=1)
        require_range(self, "dropout", low=0, high=0.99)


class CaptionReader(nn.Module):
    def __init__(self, settings: ReaderSettings, vocabulary: int) -> None:
        super().__init__()
        self.embedding = StepEmbedding(vocabulary, settings.width)
        self.dropout = Dropout(settings.dropout)
        self.lstm = LSTMCell(settings.width, settings.hidden)

    def step(self, words: Tensor, state: State) -> State:
        return self.lstm([self.dropout(self.embedding(words))], *state)

    def forward(self, captions: Tensor) -> tuple[Tensor, Packed]:
        """The states after BOS and after each token of (N, T) captions, packed; they unpack to (N, T + 1, H)."""
        tokens = F.pad(replace_unknown(captions, self.embedding.num_embeddings), (1, 0), value=BOS)
        packed = by_steps(tokens)
        steps = packed.pack(tokens), packed.counts
        return replayed(CaptionReader._read, self, *steps) if isinstance(packed, Padded) else self._read(*steps), packed

    def _read(self, packed_tokens: Tensor, counts: list[int]) -> Tensor:
        state: State = self.lstm.zeros(counts[0])
        hidden = []
        with shared_weight_gradients(self):
            for words in packed_tokens.split(counts):
                state = self.step(words, first(state, len(words)))
                hidden.append(state[0])
        return torch.cat(hidden)

    def last(self, captions: Tensor) -> Tensor:
        """(N, H), the state after each whole caption."""
        hidden, packed = self(captions)
        positions = packed.unpack(torch.arange(len(hidden), device=hidden.device))
        return hidden.index_select(0, positions.amax(1))


def replace_unknown(tokens: Tensor, vocabulary: int) -> Tensor:
    """Replace ids outside the vocabulary with UNK. References give rare words their own ids, for the metrics' sake."""
    return tokens.masked_fill(tokens >= vocabulary, UNK)


def flatten_references(references: Tensor) -> tuple[Tensor, Tensor]:
    """The captions (N, L) in (B, R, L) references that are not padding, and the image (N,) of each."""
    image, number = (references[..., 0] != PAD).nonzero(as_tuple=True)
    return references[image, number], image


def l2_normalise(vectors: Tensor) -> Tensor:
    """Unit length, in at least single precision: bf16 cannot tell close cosines apart."""
    return F.normalize(vectors.to(torch.promote_types(vectors.dtype, torch.float32)), dim=-1)


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """(N, M), between all pairs of unit vectors."""
    with torch.autocast(first.device.type, enabled=False):
        return first @ second.T
