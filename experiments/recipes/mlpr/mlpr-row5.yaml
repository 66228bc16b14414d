# Table 2, row 5: everything but the guidance term.
extends: rl-mlpr
sentence_policy: {guidance: 0}
