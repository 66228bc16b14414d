# Table 3: HAF + REN, γ = 15, after SCST.
extends: haf-scst
start_from: haf-scst
baseline: frozen
ren: {gamma: 15}
paper:
  ren: {estimator: eq18}
  trainer: {max_epochs: 10}
small:
  baseline: leave-one-out
  optimiser: {lr: 5.0e-5}
  trainer: {max_epochs: 1}
