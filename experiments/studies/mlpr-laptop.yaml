# The study `mlpr` at a size that two cores finish on Flickr8k in a quarter of an hour.
extends: mlpr
title: MLPR's Table 2, at width 128
size: small
pretrain-xe: {decoder.width: 128, trainer.max_epochs: 4, trainer.check_val_every_n_epoch: 2}
pretrain-embedding: {reader.width: 128, reader.hidden: 128, trainer.max_epochs: 3}
rl-scst: {trainer.max_epochs: 2, optimiser.lr: 6.0e-4}
