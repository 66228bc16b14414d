"""Drives a checkout of ImageCaptioning.pytorch on our data, with its own models, losses, reward and optimiser.

Its `tools/train.py` needs a GPU, so this calls the same parts. Batches are ready in memory, which favours the peer.
"""

import contextlib
import io
import pickle
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.features import GRID, POOLED
from captionrl.networks.reader import replace_unknown
from captionrl.text.special import EOS
from datamodules.batch import Batch
from datamodules.prepared import PreparedData

# Our decoder, and the peer's nearest to it.
MODELS = {"cnn-rnn": "newfc", "topdown": "updown", "transformer": "transformer"}
OUR_TRANSFORMER = {"N_enc": 0, "N_dec": 3, "d_model": 512, "d_ff": 1024, "num_att_heads": 4}
LABEL_LENGTH = 16  # its preparation cuts references there


class PeerBatch(NamedTuple):
    pooled: Tensor
    grid: Tensor
    labels: Tensor
    masks: Tensor
    references: list[np.ndarray]


class Peer:
    def __init__(self, checkout: Path, data: PreparedData, decoder: str, device: str = "cpu") -> None:
        sys.path[:0] = [str(checkout), str(checkout / "cider")]
        self.data, self.vocabulary, self.device = data, data.corpus.vocabulary, device
        with silenced():
            from captioning import models
            from captioning.modules.loss_wrapper import LossWrapper
            from captioning.utils import misc, opts, rewards

            with patch("sys.argv", ["train", "--caption_model", MODELS[decoder]]):
                self.options = options = opts.parse_opt()
        # It has one id for BOS, EOS and PAD, which is 0, so its ids are ours less EOS.
        options.vocab = {str(i - EOS): self.vocabulary.token(i) for i in range(EOS + 1, len(self.vocabulary))}
        options.vocab_size, options.seq_length, options.train_sample_n = len(options.vocab), LABEL_LENGTH, 5
        options.fc_feat_size = options.att_feat_size = data.store.width(POOLED)
        vars(options).update(OUR_TRANSFORMER)
        torch.manual_seed(0)
        self.model = models.setup(options).to(device)
        self.loss, self.rewards = LossWrapper(self.model, options), rewards
        self.optimiser = misc.build_optimizer(self.model.parameters(), options)

    def ids(self, references: Tensor) -> Tensor:
        words = (replace_unknown(references, len(self.vocabulary)) - EOS).clamp_min(0)[..., :LABEL_LENGTH]
        return F.pad(words, (0, LABEL_LENGTH - words.shape[-1]))

    def batch(self, batch: Batch) -> PeerBatch:
        words = self.ids(batch.references)
        masks = torch.arange(LABEL_LENGTH + 2) < words.count_nonzero(-1)[..., None] + 2
        pooled = batch.features[POOLED].vectors[:, 0].float()
        grid = batch.features[GRID].vectors.float() if GRID in batch.features else pooled.new_zeros(len(pooled), 0, 0)
        tensors = (tensor.to(self.device) for tensor in (pooled, grid, F.pad(words, (1, 1)), masks.float()))
        return PeerBatch(*tensors, list(words.numpy()))

    def load_document_frequencies(self) -> None:
        images, counts = self.data.split("train"), Counter[tuple[str, ...]]()
        for references in self.ids(self.data.corpus.references(torch.tensor(images))).numpy():
            captions = [self.rewards.array_to_str(words).split() for words in references]
            counts.update({tuple(c[i : i + n]) for c in captions for n in range(1, 5) for i in range(len(c) - n + 1)})
        with tempfile.TemporaryDirectory() as folder:
            table = {"document_frequency": defaultdict(float, counts), "ref_len": len(images)}
            Path(folder, "table.p").write_bytes(pickle.dumps(table))
            self.rewards.init_scorer(f"{folder}/table")

    def set_rate(self, rate: float) -> None:
        self.optimiser.param_groups[0]["lr"] = rate

    def step(self, batch: PeerBatch, scst: bool) -> None:
        self.loss.train()
        self.optimiser.zero_grad()
        with silenced():
            result = self.loss(*batch[:4], None, batch.references, torch.arange(len(batch.pooled)), scst, False, False)
        result["loss"].backward()
        torch.nn.utils.clip_grad_value_(self.model.parameters(), self.options.grad_clip_value)
        self.optimiser.step()
        result["loss"].item()

    @torch.no_grad()
    def decode(self, batch: PeerBatch, **options: Any) -> Tensor:
        tokens: Tensor = self.model.eval()(batch.pooled, batch.grid, None, opt=options, mode="sample")[0]
        return tokens

    def captions(self, batches: Sequence[PeerBatch]) -> list[str]:
        return [self.vocabulary.text(row) for batch in batches for row in (self.decode(batch) + EOS).tolist()]


def silenced() -> contextlib.AbstractContextManager[Any]:
    return contextlib.redirect_stdout(io.StringIO())
