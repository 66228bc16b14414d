# The strongest captioner here: CLIP, a Transformer, and CIDEr against the image's other samples.
extends: rl-scst
size: small
start_from: best-xe
baseline: leave-one-out
paper:
  optimiser: {lr: 1.0e-5}
  trainer: {max_epochs: 15}
small:
  optimiser: {lr: 1.5e-4}
  trainer: {max_epochs: 10}
