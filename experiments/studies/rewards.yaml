# What each paper adds to SCST, on the Attention policy. It is the default of `make ablate`.
title: Which reward helps?
rows:
  xe-longer: {recipe: pretrain-xe, start_from: pretrain-xe, steps_of: scst}
  scst: {recipe: rl-scst, control: xe-longer}
  vision-language: {recipe: rl-mlpr, sentence_policy: null, baseline: greedy, control: scst}
  mlpr: {recipe: rl-mlpr, control: scst}
  sn: {recipe: rl-scst, rewards.sn.weight: 0.3, control: scst}
  ren: {recipe: rl-scst, ren.gamma: 15, control: scst}
