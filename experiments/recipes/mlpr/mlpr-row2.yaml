# Table 2, row 2: both rewards, and no sentence policy.
extends: rl-mlpr
sentence_policy: null
baseline: greedy
