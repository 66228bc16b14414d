# Wu et al.'s sentence network (Eq. 22), which becomes the sn reward.
extends: pretrain-embedding
network: sn
paper:
  reader: {hidden: 512}
  trainer: {max_epochs: 20}
small:
  reader: {width: 128, hidden: 128}
  warmup_epochs: 3
  trainer: {max_epochs: 6}
