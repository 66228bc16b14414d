"""A pretrained model's own tokenizer, for the text of its answer."""

from captionrl.policies import Tokenizer
from captionrl.pretrained.prompts import Prompter, control_tokens


class PretrainedTokenizer(Tokenizer):
    def __init__(self, prompter: Prompter, size: int) -> None:
        """`size` is that of the model's head, which may have more rows than there are tokens."""
        self.library, self.answer_prefix, self.size = prompter.processor.tokenizer, prompter.answer_prefix, size
        self.start_token = self.end_token = prompter.end_token  # the prompt takes the place of a start token
        placeholders = (getattr(prompter.config, f"{kind}_token_id", None) for kind in ("image", "video"))
        banned = {*control_tokens(self.library), *placeholders, *range(len(self.library), size)} - {self.end_token}
        self.banned = sorted(token for token in banned if token is not None and token < size)

    def encode(self, text: str) -> list[int]:
        """A control token's name in a user's caption stays text."""
        return list(self.library.encode(self.answer_prefix + text, add_special_tokens=False, split_special_tokens=True))

    def decode(self, tokens: list[int]) -> str:
        return str(self.library.decode(tokens))
