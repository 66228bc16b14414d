# A control for Table 3: as many steps as its REN rows, with a REN that never learns.
extends: haf-ren
ren: {gamma: 0}
