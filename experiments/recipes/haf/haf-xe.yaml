# Table 1: HAF, trained on the references.
extends: pretrain-xe
decoder: haf
paper:
  optimiser: {lr: 1.0e-4}
small:
  decoder: {deep_output: true}
