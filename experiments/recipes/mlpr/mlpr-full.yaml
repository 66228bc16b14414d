# Table 2, last row: everything.
extends: rl-mlpr
start_from: mlpr-row1
