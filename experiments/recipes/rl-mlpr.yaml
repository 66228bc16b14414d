# MLPR (Liu et al. 2018) on its Attention policy. The weights are λ = 0.6 and 1 − λ.
extends: rl-scst
rewards: {vision_language: {weight: 0.6}, cider: {weight: 0.4}}
sentence_policy: {beta: 0.6, guidance: 1}
baseline: test-time
paper:
  sentence_policy: {hidden: 2048}
small:
  sentence_policy: {lr: 1.0e-3}
