# The study `mlpr` at a size that suits Flickr8k on a laptop's CPU.
extends: mlpr
title: MLPR's Table 2, at width 128
size: small
pretrain-xe:
  decoder: {width: 128, dropout: 0.2, feature_dropout: 0.3}
  optimiser.lr: 7.0e-3
  trainer: {max_epochs: 8, check_val_every_n_epoch: 4}
pretrain-embedding: {reader.width: 128, reader.hidden: 128, trainer.max_epochs: 3}
rl-scst: {trainer.max_epochs: 1}
rows:
  xe-longer: {optimiser.lr: 1.0e-3}  # one epoch is too short to recover from a restart at the full rate
