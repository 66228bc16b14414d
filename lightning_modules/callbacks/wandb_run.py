"""A stage's run in Weights & Biases. It mirrors the local curves, so W&B's trouble never stops the training."""

import io
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
lazy import wandb

from captionrl.images.loading import load_image
from captionrl.runtime.progress import notice
from lightning_modules.callbacks.best import examples_of
from lightning_modules.callbacks.curves import Row

PROJECT = "captionrl"
TABLE, SAMPLES_TABLE = "examples", "sampled-captions"
SAMPLED_IMAGES = 4
SECONDS_BETWEEN_TABLES = 60
THUMBNAIL = (256, 256)


def wandb_mode() -> str:
    return os.environ.get("WANDB_MODE", "offline")


@contextmanager
def no_prompts() -> Iterator[None]:
    """W&B asks for a key only when standard input is a terminal. It also reports its own errors unless told not to."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    stdin, sys.stdin = sys.stdin, io.StringIO()
    try:
        yield
    finally:
        sys.stdin = stdin


class WandbRun(pl.Callback):
    """A listener of `Curves`, too. It does nothing until it is opened, which only rank 0 does."""

    def __init__(self, folder: Path, images: Mapping[int | str, Path]) -> None:
        self.folder, self.images = folder, images
        self.run: Any = None
        self.sent = 0  # W&B's own step is the row's number, so a resumed run repeats none
        self.table_at = self.samples_at = time.monotonic()

    def open(self, run_id: str, name: str, stage: str, group: str, config: dict[str, Any]) -> None:
        identity = {"id": run_id, "name": name, "group": group, "job_type": stage, "config": config}
        with self._guarded(), no_prompts():
            try:
                self._start(wandb_mode(), identity)
            except wandb.Error as error:
                notice(f"W&B stays offline: {str(error).splitlines()[0]}")
                self._start("offline", identity)

    def _start(self, mode: Any, identity: dict[str, Any]) -> None:
        offline = mode in ("offline", "dryrun")
        # An offline run cannot be appended to. The new one gets every row, and takes the place of the old.
        for earlier in self.folder.glob("wandb/offline-run-*"):
            shutil.rmtree(earlier)
        settings = wandb.Settings(
            silent=offline,
            console="off",
            symlink=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=offline,
            x_save_requirements=False,
        )
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            dir=self.folder,
            mode=mode,
            resume=None if offline else "allow",
            reinit="create_new",
            settings=settings,
            **identity,
        )
        self.run.define_metric("*", step_metric="step")
        self.sent = self.run.step

    def __call__(self, rows: list[Row]) -> None:
        with self._guarded():
            while self.run and self.sent < len(rows):
                self.run.log(rows[self.sent], step=self.sent)
                self.sent += 1

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if time.monotonic() - self.table_at > SECONDS_BETWEEN_TABLES:
            self._log_table(examples_of(module))

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        if time.monotonic() - self.samples_at > SECONDS_BETWEEN_TABLES:
            self._log_samples(module)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._log_samples(module)

    def _log_samples(self, module: pl.LightningModule) -> None:
        """Each reward beside the caption that earned it, which is how a gamed reward shows."""
        if not (self.run and self.sent and (latest := getattr(module, "latest_samples", None))):
            return
        rollout, rewards = latest
        values = (term.flatten().tolist() for term in (rewards.total, *rewards.terms.values()))
        rows = zip(map(str, rollout.image_ids), rollout.captions, *values, strict=True)
        columns: list[Any] = ["id", "caption", "reward", *(f"reward/{name}" for name in rewards.terms)]
        with self._guarded():
            shown = list(map(list, islice(rows, SAMPLED_IMAGES * rollout.policy_tokens.shape[1])))
            self.run.log({SAMPLES_TABLE: wandb.Table(columns, shown)}, step=self.sent - 1)
        self.samples_at = time.monotonic()

    def summarise(self, result: Mapping[str, Any]) -> None:
        self._log_table(result["examples"])
        if self.run:
            with self._guarded():
                best = {f"best/{name}": value for name, value in {"step": result["step"], **result["val"]}.items()}
                self.run.summary.update(best | {"seconds": result["seconds"]})

    def close(self, status: int) -> None:
        if self.run:
            with self._guarded():
                self.run.finish(status)
            self.run = None

    def _log_table(self, examples: list[dict[str, Any]]) -> None:
        if not (self.run and examples):
            return
        with self._guarded():
            table = wandb.Table(["id", "image", "caption", "references"])
            for example in examples:
                picture = None
                if path := self.images.get(example["image_id"]):
                    image = load_image(path)
                    image.thumbnail(THUMBNAIL)
                    picture = wandb.Image(image, file_type="jpg")
                table.add_data(str(example["image_id"]), picture, example["caption"], "\n".join(example["references"]))
            self.run.log({TABLE: table}, step=self.sent - 1)  # joins the latest row, which is still open
        self.table_at = time.monotonic()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a scheduler's SIGTERM also reaches W&B's own process, for one
            notice(f"W&B failed, and gets no more of this stage ({error!r:.200}). The curves are in {self.folder}")
            self.run = None
            with suppress(Exception):  # or it tries again at exit, with a traceback
                sys.modules["wandb"].teardown()
