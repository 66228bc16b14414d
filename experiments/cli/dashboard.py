"""The layout of the W&B workspace. docs/logging.md says what each curve means."""

from typing import Any

lazy import wandb
lazy from wandb_workspaces import workspaces
lazy from wandb_workspaces.reports import v2 as panels

from captionrl.errors import UserError
from lightning_modules.callbacks.wandb_run import SAMPLES_TABLE, TABLE, no_prompts

# A name that ends in "*" stands for every curve that starts with it, so users' own rewards appear too.
SECTIONS = {
    "Validation": ["val/CIDEr", *(f"val/BLEU-{order}" for order in (4, 3, 2, 1)), "val/ROUGE-L"],
    "Validation captions": ["val/length", "val/distinct", "val/bad-endings", "val/repeats"],
    "Retrieval": ["val/recall", "val/text-to-image*", "val/image-to-text*", "val/text-to-text*"],
    "Rewards": ["reward/*", "rl/reward", "rl/baseline", "rl/advantage", "rl/kl"],
    "Sampled captions": [f"samples/{name}" for name in ("entropy", "length", "cut-off", "bad-endings", "distinct")],
    "Losses": [f"loss/{name}" for name in ("xe", "hinge", "policy", "sentence-policy", "guidance", "ren")],
    "Gradient": ["gradient-norm"],
    "REN": ["ren/weight", "ren/spread", "ren/gain"],
    "Speed": ["images-per-second", "lr"],
}


def save_dashboard(entity: str, project: str) -> str:
    """Adds a saved view to the project, and returns its address."""
    with no_prompts():

        def plot(curve: str) -> Any:
            if curve.endswith("*"):
                return panels.LinePlot(title=curve, x="step", metric_regex=f"^{curve[:-1]}")
            return panels.LinePlot(title=curve, x="step", y=[curve])

        contents = {name: [plot(curve) for curve in curves] for name, curves in SECTIONS.items()}
        contents["Examples"] = [panels.WeavePanelSummaryTable(table_name=table) for table in (TABLE, SAMPLES_TABLE)]
        sections = [workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in contents.items()]
        try:
            return str(workspaces.Workspace(entity, project, name="captionrl", sections=sections).save().url)
        except wandb.Error as error:
            raise UserError(f"W&B did not save the dashboard: {error}") from error
