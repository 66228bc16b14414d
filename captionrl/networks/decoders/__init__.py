"""The word policies, by the names that recipes use."""

from captionrl.errors import UserError
from captionrl.networks.decoders.att2 import Att2all, Att2in
from captionrl.networks.decoders.base import Decoder, DecoderSettings, Step
from captionrl.networks.decoders.lstm import CnnRnn, FedLstm
from captionrl.networks.decoders.show_attend import HardAttention, SoftAttention
from captionrl.networks.decoders.topdown import Haf, TopDown
from captionrl.networks.decoders.transformer import Transformer
from captionrl.runtime.plugins.parts import find_part

__all__ = ["DECODERS", "Decoder", "DecoderSettings", "Step", "find_decoder"]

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


def find_decoder(use: str) -> type[Decoder]:
    found = find_part("decoder", use, DECODERS)
    if not (isinstance(found, type) and issubclass(found, Decoder)):
        raise UserError(f"{use} is not a subclass of captionrl.networks.decoders.Decoder.")
    return found
