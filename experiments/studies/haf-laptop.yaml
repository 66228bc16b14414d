# The study `haf` at a size that two cores finish on Flickr8k.
extends: haf
title: HAF, REN and SN, at width 128
size: small
pretrain-xe: {decoder.width: 128, decoder.attention_width: 64, trainer.max_epochs: 2}
pretrain-sn: {trainer.max_epochs: 4, warmup_epochs: 2}
rl-scst: {trainer.max_epochs: 1, optimiser.lr: 5.0e-4}
haf-ren: {trainer.limit_train_batches: 90, optimiser.lr: 1.0e-4}
