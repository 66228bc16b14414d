"""A user's script: Lightning starts the second rank. Each rank writes what it saw to the folder that is named."""

import json
import sys
from pathlib import Path

import pytorch_lightning as pl

from experiments import build

folder = Path(sys.argv[1])
keys = {"size": "tiny", "runs_dir": folder / "runs", "scene_count": 40, "batch_size": 6}


class Images(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, _):
        self.seen += batch.image_ids


for recipe in ("pretrain-xe", "pretrain-sn", "rl-mlpr"):
    module, data = build(recipe, keys)
    monitor, images = f"val/{module.monitor}", Images()
    keep = pl.callbacks.ModelCheckpoint(monitor=monitor, mode="max")
    callbacks = [images, keep, pl.callbacks.EarlyStopping(monitor, mode="max")]
    logger = pl.loggers.CSVLogger(folder, recipe)
    trainer = pl.Trainer(accelerator="cpu", devices=2, max_epochs=1, callbacks=callbacks, logger=logger)
    trainer.fit(module, data)
    (scores,) = trainer.test(module, data)
    result = {"images": images.seen, "scores": scores, "model": keep.best_model_path}
    (folder / f"{recipe}.{trainer.global_rank}.json").write_text(json.dumps(result))
