# Self-critical sequence training (Rennie et al. 2017): CIDEr, against the greedy caption's.
extends: _base
module: rl
start_from: pretrain-xe
rewards: {cider: {weight: 1}}
baseline: greedy
paper:
  allow_doubling: true
  optimiser: {lr: 5.0e-5}
  trainer: {max_epochs: 30}
small:
  sample_dropout: false
  sampling: {temperature: 0.4}  # cool samples lie near the greedy caption, which is what is scored
  optimiser: {lr: 4.0e-4, schedule: cosine}
  trainer: {max_epochs: 3}
tiny:
  samples: 3
  optimiser: {lr: 1.0e-3}
  trainer: {max_epochs: 1}
