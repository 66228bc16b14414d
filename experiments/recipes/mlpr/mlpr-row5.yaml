# Table 2, row 5: everything but the guidance term.
extends: mlpr-full
sentence_policy: {guidance: 0}
