"""A trained model in one file: only tensors and plain containers, so loading it runs no code."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from captionrl.decoding import DecodeSettings
from captionrl.encoders import EncoderSpec
from captionrl.errors import UserError
from captionrl.formats import FORMAT_VERSIONS, check_format
from captionrl.images.seen import SeenImages
from captionrl.networks.base import Network, Shapes
from captionrl.networks.decoders import DecoderSettings, make_decoder
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.reader import ReaderSettings
from captionrl.networks.ren import RevaluationNetwork
from captionrl.networks.renumbering import renumbered
from captionrl.networks.sentence import SentenceNetwork
from captionrl.runtime.files import atomic_write, is_intact_zip
from captionrl.runtime.plugins.parts import FROM_PYTHON, is_available, is_users, withheld
from captionrl.text.vocabulary import Vocabulary

MODEL_FILE = "model.ckpt"  # in a stage's folder
EXPORT_FILE = "captionrl.json"  # in an exported folder
AUXILIARY_NETWORKS: dict[str, type[Network]] = {
    "embedding": EmbeddingNetwork,
    "sentence_policy": EmbeddingNetwork,
    "sn": SentenceNetwork,
    "ren": RevaluationNetwork,
}


@dataclass
class Checkpoint:
    networks: dict[str, Any]  # "decoder", and any of AUXILIARY_NETWORKS
    vocabulary: Vocabulary
    encoder: EncoderSpec
    decode: DecodeSettings | None = None
    config: dict[str, Any] = field(default_factory=dict)  # the resolved settings of the stage that trained it
    seen: SeenImages | None = None  # the first release did not record them

    def __post_init__(self) -> None:
        if policy := self.networks.get("decoder"):
            policy.tokenizer = policy.tokenizer.for_data(self.vocabulary)

    def to_dict(self) -> dict[str, Any]:
        networks = {
            name: {"settings": asdict(net.settings), "shapes": asdict(net.shapes), "weights": _weights(net)}
            for name, net in self.networks.items()
        }
        return {
            "format": FORMAT_VERSIONS["checkpoint"],
            "networks": networks,
            "vocabulary": asdict(self.vocabulary),
            "encoder": asdict(self.encoder),
            "decode": self.decode and asdict(self.decode),
            "config": self.config,
            "images": self.seen and self.seen.to_tensors(),
        }

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            torch.save(self.to_dict(), file)

    @classmethod
    def load(cls, run: Path, decoder: str | None = None, key: str = "decoder") -> Checkpoint:
        """From a checkpoint or a stage's folder. A decoder of your own needs its `file.py:Class`, given as `key`."""
        path = checkpoint_path(run)
        return cls.from_dict(read_checkpoint(path), path, decoder, key)

    @classmethod
    def from_dict(
        cls, stored: dict[str, Any], path: Path, decoder: str | None = None, key: str = "decoder"
    ) -> Checkpoint:
        try:
            networks = {name: _build(name, entry, decoder, key) for name, entry in stored["networks"].items()}
            decode = stored["decode"] and DecodeSettings(**stored["decode"])
            vocabulary, encoder = Vocabulary(**stored["vocabulary"]), EncoderSpec(**stored["encoder"])
            return cls(networks, vocabulary, encoder, decode, stored["config"], _seen(stored))
        except (KeyError, TypeError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:200]
            raise UserError(f"{path} does not fit the networks that it names: {reason}") from error

    def with_vocabulary(self, vocabulary: Vocabulary, path: Path, decoder: str | None) -> Checkpoint:
        """For networks whose tokens are the data's words."""
        stored = self.to_dict() | {"vocabulary": asdict(vocabulary)}
        for name, entry in stored["networks"].items():
            entry["shapes"]["vocabulary"] = len(vocabulary)
            entry["weights"] = renumbered(entry["weights"], self.networks[name], self.vocabulary, vocabulary)
        return self.from_dict(stored, path, decoder)

    def require(self, name: str, run: Path | str) -> Any:
        if name not in self.networks:
            raise UserError(f"{run} holds no {name}, only: {', '.join(self.networks)}. Give a stage that trains one.")
        return self.networks[name]


def read_checkpoint(path: Path) -> dict[str, Any]:
    error = UserError(f"{path} is damaged or is not a captionrl checkpoint. Give a finished stage's folder.")
    if not is_intact_zip(path):
        raise error
    try:
        stored: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as cause:  # a foreign pickle raises almost anything
        raise error from cause
    check_format("checkpoint", stored.get("format") if isinstance(stored, dict) else None, path)
    return stored


def read_seen_images(run: Path) -> SeenImages | None:
    """Without building the networks, which may need a user's file."""
    return _seen(read_checkpoint(checkpoint_path(run)))


def _seen(stored: dict[str, Any]) -> SeenImages | None:
    return SeenImages.from_tensors(stored["images"]) if stored.get("images") else None


def checkpoint_path(run: Path) -> Path:
    if not run.exists():
        raise UserError(f"There is no {run}. Give a stage's folder, as `captionrl train` prints it, or a checkpoint.")
    if not run.is_dir():
        return run
    if (run / EXPORT_FILE).exists():
        raise UserError(f"{run} is an exported model, which only captions images. Give the run that it came from.")
    if not (run / MODEL_FILE).exists():
        stages = sorted(str(path.parent) for path in run.glob(f"*/{MODEL_FILE}"))
        advice = f"Give one stage's folder: {', '.join(stages[:6])}" if stages else "Give a trained stage's folder."
        raise UserError(f"{run} holds no {MODEL_FILE}. {advice}")
    return run / MODEL_FILE


def _weights(network: Network) -> dict[str, torch.Tensor]:
    """On the CPU, so that a plain `torch.load` works on a machine without the training's GPU."""
    return {name: tensor.cpu() for name, tensor in network.state_dict().items()}


def _build(name: str, entry: dict[str, Any], decoder: str | None, key: str) -> Network:
    shapes = Shapes(**entry["shapes"])
    with torch.random.fork_rng(devices=[]):  # loading a model does not move the caller's random numbers
        if name == "decoder":
            settings = DecoderSettings(**entry["settings"])
            use = (decoder or withheld(settings.use)) if is_users(settings.use) else settings.use
            if not is_available(use):
                named = "decoder=CLASS, in Python" if settings.use.startswith(FROM_PYTHON) else f"{key}={settings.use}"
                raise UserError(
                    "This model's decoder is not built in, and a checkpoint is never allowed to run a file. "
                    f"Name it yourself: {named}"
                )
            network: Network = make_decoder(use, settings, shapes)
        else:
            network = AUXILIARY_NETWORKS[name](ReaderSettings(**entry["settings"]), shapes)
    if entry["weights"] is not None:  # an exported pretrained model has them merged into its base
        network.load_state_dict(entry["weights"])
    return network.eval()
