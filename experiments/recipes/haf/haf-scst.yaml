# Table 2: HAF + SCST.
extends: rl-scst
start_from: haf-xe
paper:
  optimiser: {lr: 1.0e-5}
  trainer: {max_epochs: 20}
small:
  baseline: leave-one-out  # in so few steps, the greedy baseline's variance costs much of the gain
  optimiser: {lr: 2.0e-4}
  trainer: {max_epochs: 4}
