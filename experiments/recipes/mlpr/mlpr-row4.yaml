# Table 2, row 4: λ = 1, the vision-language reward alone.
extends: mlpr-row5
rewards: {vision_language: {weight: 1}, cider: null}
