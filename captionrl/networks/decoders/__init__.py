"""The word policies, by the names that recipes use."""

from contextlib import nullcontext

from captionrl.errors import UserError
from captionrl.networks.base import Shapes
from captionrl.networks.decoders.att2 import Att2all, Att2in
from captionrl.networks.decoders.base import Decoder, DecoderSettings
from captionrl.networks.decoders.lstm import CnnRnn, FedLstm
from captionrl.networks.decoders.show_attend import HardAttention, SoftAttention
from captionrl.networks.decoders.topdown import Haf, TopDown
from captionrl.networks.decoders.transformer import Transformer
from captionrl.policies import Policy, Step, Tokenizer
from captionrl.runtime.plugins.parts import blamed, find_part, given_values, is_users, part_name

__all__ = ["DECODERS", "Decoder", "DecoderSettings", "Step", "find_decoder", "make_decoder"]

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
    found = find_part("decoder", use, DECODERS)
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise UserError(
            f"{part_name(use)} is not a subclass of captionrl.policies.Policy or captionrl.networks.decoders.Decoder."
        )
    return found


def make_decoder(use: str, settings: DecoderSettings, shapes: Shapes) -> Policy:
    with blamed(f"Making the decoder {part_name(use)}") if is_users(use) else nullcontext():
        policy = find_decoder(use)(settings, shapes, **given_values(settings.options))
    if not isinstance(getattr(policy, "tokenizer", None), Tokenizer):
        raise UserError(f"{part_name(use)} needs a `tokenizer`, of a subclass of captionrl.policies.Tokenizer.")
    return policy
