# The baselines of the policy gradient, each against SCST's, with CIDEr as the reward.
title: Which baseline should RL use?
rows:
  xe-longer: {recipe: pretrain-xe, start_from: pretrain-xe, steps_of: greedy}
  greedy: {recipe: rl-scst, control: xe-longer}
  leave-one-out: {recipe: rl-scst, baseline: leave-one-out, control: greedy}
  group-normalised: {recipe: rl-scst, baseline: group-normalised, control: greedy}
  frozen: {recipe: rl-scst, baseline: frozen, control: greedy}
  critic: {recipe: rl-scst, sentence_policy: {beta: 1, guidance: 0}, control: greedy,
           small: {sentence_policy.lr: 1.0e-3}}
  none: {recipe: rl-scst, baseline: none, control: greedy}
