# Table 2, row 2: both rewards, and no sentence policy.
extends: mlpr-full
sentence_policy: null
baseline: greedy
