"""The word policies, by the names that recipes use."""

from contextlib import nullcontext

from captionrl.errors import UserError
from captionrl.features import LEVELS
from captionrl.networks.base import Shapes
from captionrl.networks.decoders.att2 import Att2all, Att2in
from captionrl.networks.decoders.base import Decoder, DecoderSettings
from captionrl.networks.decoders.hard_attention import HardAttention
from captionrl.networks.decoders.lstm import CnnRnn, FedLstm
from captionrl.networks.decoders.show_attend import SoftAttention
from captionrl.networks.decoders.topdown import Haf, TopDown
from captionrl.networks.decoders.transformer import Transformer
from captionrl.networks.decoders.tuned_encoder import TunedEncoderPolicy
from captionrl.policies import Policy, Step, Tokenizer
from captionrl.pretrained.policy import PRETRAINED, PretrainedPolicy
from captionrl.runtime.plugins.parts import blamed, find_part, given_values, is_users, part_name

__all__ = ["DECODERS", "Decoder", "DecoderSettings", "Step", "TunedEncoderPolicy", "find_decoder", "make_decoder"]

DECODERS: dict[str, type[Decoder]] = {
    "cnn-rnn": CnnRnn,
    "fed-lstm": FedLstm,
    "attention": SoftAttention,
    "hard-attention": HardAttention,
    "att2in": Att2in,
    "att2all": Att2all,
    "topdown": TopDown,
    "haf": Haf,
    "transformer": Transformer,
}


def find_decoder(use: str) -> type[Policy]:
    found = PretrainedPolicy if use == PRETRAINED else find_part("decoder", use, DECODERS)
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise UserError(
            f"{part_name(use)} is not a subclass of captionrl.policies.Policy or captionrl.networks.decoders.Decoder."
        )
    if is_users(use) and not set(found.levels) <= set(LEVELS):
        raise UserError(f"The levels of {part_name(use)} must be a list out of {LEVELS}, not {found.levels!r}.")
    return found


def make_decoder(use: str, settings: DecoderSettings, shapes: Shapes) -> Policy:
    with blamed(f"Making the decoder {part_name(use)}") if is_users(use) else nullcontext():
        kind, options = find_decoder(use), given_values(settings.options)
        policy = (
            TunedEncoderPolicy(settings, shapes, kind, options) if shapes.encoder else kind(settings, shapes, **options)
        )
    if not isinstance(getattr(policy, "tokenizer", None), Tokenizer):
        raise UserError(f"{part_name(use)} needs a `tokenizer`, of a subclass of captionrl.policies.Tokenizer.")
    if not issubclass(kind, Decoder) and policy.tokenizer.padding >= 0:  # it would be left out of the gradient
        raise UserError(f"The padding of {part_name(use)}'s tokenizer must not be one of its tokens. Leave it at -1.")
    return policy
