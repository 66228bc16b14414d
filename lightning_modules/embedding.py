"""Pretraining of the reward networks: MLPR's visual-semantic embedding (Eq. 4), and Wu et al.'s SN (Eq. 22)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from captionrl.checkpoint import Checkpoint
from captionrl.metrics.retrieval import Recall
from captionrl.networks.reader import cosines, flatten_references
from captionrl.networks.sentence import SentenceNetwork, sentence_hinge
from captionrl.runtime.ranks import gather_objects, gather_rows
from captionrl.runtime.settings import require_range
from datamodules.batch import Batch
from lightning_modules.base import ModuleSettings, StageModule, StepOutput

Sides = tuple[Tensor, Tensor]  # one image's queries and keys


@dataclass
class EmbeddingSettings(ModuleSettings):
    margin: float = 0.2
    warmup_epochs: int = 1  # SN's epochs on the mean hinge, before the hardest negative

    def __post_init__(self) -> None:
        ModuleSettings.__post_init__(self)
        require_range(self, "margin", "warmup_epochs", low=0)


class EmbeddingModule(StageModule):
    """Both networks embed captions as queries. The keys are the images, or for SN the references."""

    settings_type = EmbeddingSettings
    monitor = "recall"

    def __init__(self, model: Checkpoint, settings: EmbeddingSettings) -> None:
        super().__init__(model, settings)
        self.margin, self.warmup_epochs = settings.margin, settings.warmup_epochs
        self._validated: dict[int, Sides] = {}  # by place in the data set
        (network,) = model.networks.values()
        self.is_sn = isinstance(network, SentenceNetwork)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        captions, _ = flatten_references(batch.references)
        if self.is_sn:
            return self.networks.sn.embed_candidates(captions), self.networks.sn.embed_references(captions)
        return self.networks.embedding.embed_captions(captions), self.networks.embedding.embed_images(batch.features)

    def training_step(self, batch: Batch, _: int) -> StepOutput:
        queries, keys = self.embed(batch)
        image = flatten_references(batch.all_references)[
            1
        ]  # each rank scores the whole batch, to have all the negatives
        start = int((image < batch.share.start).sum())
        queries = gather_rows(queries, start, len(image))
        if self.is_sn:
            similarity, same = cosines(queries, gather_rows(keys, start, len(image))), image[:, None] == image
            hardest = self.current_epoch >= self.warmup_epochs  # used from the start, it would collapse the network
            loss = sentence_hinge(similarity, paraphrases(same), ~same, self.margin, hardest).mean()
        else:
            keys = gather_rows(keys, batch.share.start, batch.global_size)
            loss = ranking_loss(cosines(keys, queries), image, self.margin)
        return {"loss": loss, "curves": {"loss/hinge": loss.detach()}}

    def predict_step(self, batch: Batch, _: int) -> dict[str, Any]:
        """The unit vectors of the batch's references, and of its images (for SN, of the references as keys)."""
        queries, keys = self.embed(batch)
        return {"image_ids": batch.image_ids, "queries": queries, "keys": keys}

    def validation_step(self, batch: Batch, _: int) -> None:
        counts = flatten_references(batch.references)[1].bincount().tolist()
        queries, keys = (side.cpu() for side in self.embed(batch))
        sides = list(zip(queries.split(counts), keys.split(counts if self.is_sn else 1), strict=True))
        if self.is_sn:  # the query is an image's first caption, and the keys are its other captions
            sides = [(own[:1], others[1:] if len(others) > 1 else others) for own, others in sides]
        for index, (of_queries, of_keys) in zip(batch.index.tolist(), sides, strict=True):
            self._validated[index] = of_queries.clone(), of_keys.clone()  # a view would pickle its whole batch

    def compute_scores(self) -> dict[str, float]:
        # Keyed by image, so a batch that a rank repeats to keep pace with the others counts once.
        results = {index: sides for of_rank in gather_objects(self._validated) for index, sides in of_rank.items()}
        self._validated = {}
        queries, keys = (_numbered(side) for side in zip(*(results[index] for index in sorted(results)), strict=True))
        directions = {"text-to-text": (*queries, *keys)}
        if not self.is_sn:
            directions = {"text-to-image": (*queries, *keys), "image-to-text": (*keys, *queries)}
        scores: dict[str, float] = {}
        for direction, arguments in directions.items():
            recall = Recall(sync_on_compute=False)  # every rank already holds all the results
            recall.update(*arguments)
            scores |= {f"{direction} {name}": float(value) for name, value in recall.compute().items()}
        return {"recall": sum(scores.values()) / len(scores), **scores}


def ranking_loss(similarity: Tensor, image: Tensor, margin: float) -> Tensor:
    """MLPR's Eq. 4 on (B, N) similarities of images and captions, where caption n describes `image[n]`.

    Each pair's hinges are summed over the other images and over their captions; pairs are averaged.
    """
    slack = margin - similarity.gather(0, image[None])[0]  # (N,)
    other_image = torch.arange(len(similarity), device=image.device)[:, None] != image  # (B, N)
    wrong_images = (slack + similarity).relu() * other_image
    wrong_captions = (slack[:, None] + similarity[image]).relu() * other_image[image]
    return (wrong_images.sum() + wrong_captions.sum()) / len(image)


def paraphrases(same_image: Tensor) -> Tensor:
    """Pairs of different captions of one image. An image's only caption is paired with itself."""
    itself = torch.eye(len(same_image), dtype=torch.bool, device=same_image.device)
    return same_image & (~itself | (same_image.sum(1, keepdim=True) == 1))


def _numbered(per_image: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    return torch.cat(per_image), torch.repeat_interleave(torch.tensor([len(vectors) for vectors in per_image]))
