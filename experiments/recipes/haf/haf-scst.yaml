# Table 2: HAF + SCST.
extends: rl-scst
start_from: haf-xe
paper:
  optimiser: {lr: 1.0e-5}
  trainer: {max_epochs: 20}
