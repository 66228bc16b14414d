# Table 2, row 3: λ = 0, the language reward alone.
extends: mlpr-row5
rewards: {vision_language: null, cider: {weight: 1}}
