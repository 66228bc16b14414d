"""Says that RL is collapsing while it runs, before the hours are spent."""

from captionrl.progress import notice
from lightning_modules.callbacks.curves import Row

# Each curve's unhealthy range, and what that means.
SYMPTOMS = {
    "samples/cut-off": (0.5, 1.0, "{:.0%} of sampled captions run to the length limit"),
    "samples/distinct": (0.0, 0.25, "only {:.0%} of a batch's images get a caption of their own"),
    "samples/bad-endings": (0.5, 1.0, "{:.0%} of sampled captions end in a word such as 'a' or 'with'"),
    "samples/length": (0.0, 1.5, "sampled captions have {:.1f} words"),
}


class CollapseWarning:
    """A listener of `Curves`. It names each symptom once."""

    def __init__(self, name: str) -> None:
        self.name, self.named = name, set[str]()

    def __call__(self, rows: list[Row]) -> None:
        latest = rows[-1] if rows else {}
        for curve, (low, high, meaning) in SYMPTOMS.items():
            if curve in latest and low <= latest[curve] <= high and curve not in self.named:
                self.named.add(curve)
                notice(
                    f"Warning: {self.name} may be collapsing at step {latest['step']}: "
                    f"{meaning.format(latest[curve])}. Check the rewards, lower optimiser.lr, or train XE for longer."
                )
