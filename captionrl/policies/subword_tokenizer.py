"""Pieces of words for the word decoders, learnt from the training captions. No word is then unknown."""

from collections.abc import Sequence

lazy import tokenizers

from captionrl.policies.tokenizer import Tokenizer
from captionrl.text import tokenizer as treebank
from captionrl.text.special import BOS, EOS, PAD, SPECIAL_TOKENS

FIRST_PIECE = len(SPECIAL_TOKENS)
FEWEST_PIECES = FIRST_PIECE + 256  # one for each byte
USUAL_PIECES = 4000


def learn_pieces(captions: Sequence[str], size: int, keep_case: bool) -> str:
    """Byte-pair encoding with at most `size` tokens, as the library's JSON."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    library.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - FIRST_PIECE,
        min_frequency=2,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    library.train_from_iterator((_as_learnt(caption, keep_case) for caption in captions), trainer)
    return str(library.to_str())


class SubwordTokenizer(Tokenizer):
    start_token, end_token, padding = BOS, EOS, PAD

    def __init__(self, pieces: str, keep_case: bool) -> None:
        self.library, self.keep_case = tokenizers.Tokenizer.from_str(pieces), keep_case
        self.size = FIRST_PIECE + self.library.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        return [FIRST_PIECE + piece for piece in self.library.encode(_as_learnt(text, self.keep_case)).ids]

    def decode(self, tokens: list[int]) -> str:
        return str(self.library.decode([token - FIRST_PIECE for token in tokens if token >= FIRST_PIECE]))


def _as_learnt(caption: str, keep_case: bool) -> str:
    """Without `keep_case`, in lower case and with no punctuation, as a decoder of whole words would write it."""
    return " ".join(caption.split()) if keep_case else treebank.detokenize(treebank.tokenize(caption), False)
