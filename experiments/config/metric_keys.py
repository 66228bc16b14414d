"""The keys that name what a report measures."""

from dataclasses import dataclass, field
from typing import Any

from captionrl.metrics.scores import split_metrics
from experiments.config.plug_ins import check_metrics


@dataclass
class MetricKeys:
    metrics: str = ""  # beside the usual ones
    metrics_options: dict[str, Any] = field(default_factory=dict)  # the keys metrics.NAME.*

    def __post_init__(self) -> None:
        check_metrics(self.names(), self.metrics_options)

    def names(self) -> list[str]:
        return list(filter(None, split_metrics(self.metrics)))
