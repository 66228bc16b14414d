"""Caption scores that equal pycocoevalcap's. The torchmetrics classes are in `modules`, which is slower to import."""

from captionrl.metrics.scores import DEFAULT_METRICS, METRICS, Scores, score_captions

__all__ = ["DEFAULT_METRICS", "METRICS", "Scores", "score_captions"]
