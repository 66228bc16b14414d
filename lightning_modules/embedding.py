"""Pretraining of the reward networks: MLPR's visual-semantic embedding (Eq. 4), and Wu et al.'s SN (Eq. 22)."""

import torch
from torch import Tensor

from captionrl.checkpoint import Checkpoint
from captionrl.metrics.retrieval import Recall
from captionrl.networks.reader import cosines, present
from captionrl.networks.sentence import SentenceNetwork, sentence_hinge
from captionrl.runtime.ranks import gather_rows
from datamodules.batch import Batch
from lightning_modules.base import OptimiserSettings, StageModule, StepOutput
from lightning_modules.losses import ranking_loss

Sides = tuple[Tensor, Tensor]  # one image's queries and keys


class EmbeddingModule(StageModule):
    """Both networks embed captions as queries. The keys are the images, or for SN the references."""

    monitor = "recall"

    def __init__(
        self, model: Checkpoint, optimiser: OptimiserSettings, margin: float = 0.2, warmup_epochs: int = 1
    ) -> None:
        super().__init__(model, optimiser)
        self.margin, self.warmup_epochs = margin, warmup_epochs
        (network,) = model.networks.values()
        self.is_sn = isinstance(network, SentenceNetwork)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        captions, _ = present(batch.references)
        if self.is_sn:
            return self.networks.sn.embed_candidates(captions), self.networks.sn.embed_references(captions)
        return self.networks.embedding.embed_captions(captions), self.networks.embedding.embed_images(batch.features)

    def training_step(self, batch: Batch, _: int) -> StepOutput:
        queries, keys = self.embed(batch)
        image = present(batch.all_references)[1]  # every rank ranks the whole batch, so it has all the negatives
        start = int((image < batch.share.start).sum())
        queries = gather_rows(queries, start, len(image))
        if self.is_sn:
            similarity, same = cosines(queries, gather_rows(keys, start, len(image))), image[:, None] == image
            hardest = self.current_epoch >= self.warmup_epochs  # from the start, the hardest alone collapses it
            loss = sentence_hinge(similarity, paraphrases(same), ~same, self.margin, hardest).mean()
        else:
            keys = gather_rows(keys, batch.share.start, len(batch.all_references))
            loss = ranking_loss(cosines(keys, queries), image, self.margin)
        return {"loss": loss, "curves": {"loss/hinge": loss.detach()}}

    def validate_images(self, batch: Batch) -> list[Sides]:
        counts = present(batch.references)[1].bincount().tolist()
        queries, keys = (side.cpu() for side in self.embed(batch))
        sides = list(zip(queries.split(counts), keys.split(counts if self.is_sn else 1), strict=True))
        if self.is_sn:  # an image's first caption looks for its others
            sides = [(own[:1], others[1:] if len(others) > 1 else others) for own, others in sides]
        return [(own.clone(), others.clone()) for own, others in sides]  # a view would pickle its whole batch

    def score_images(self, results: dict[int, Sides]) -> dict[str, float]:
        queries, keys = (_numbered(side) for side in zip(*results.values(), strict=True))
        directions = {"text-to-text": (*queries, *keys)}
        if not self.is_sn:
            directions = {"text-to-image": (*queries, *keys), "image-to-text": (*keys, *queries)}
        scores: dict[str, float] = {}
        for direction, arguments in directions.items():
            recall = Recall(sync_on_compute=False)  # every rank already holds all the results
            recall.update(*arguments)
            scores |= {f"{direction} {name}": float(value) for name, value in recall.compute().items()}
        return {"recall": sum(scores.values()) / len(scores), **scores}


def paraphrases(same_image: Tensor) -> Tensor:
    """Pairs of different captions of one image. An image's only caption is paired with itself."""
    itself = torch.eye(len(same_image), dtype=torch.bool, device=same_image.device)
    return same_image & (~itself | (same_image.sum(1, keepdim=True) == 1))


def _numbered(per_image: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    return torch.cat(per_image), torch.repeat_interleave(torch.tensor([len(vectors) for vectors in per_image]))
