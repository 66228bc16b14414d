# Table 3: HAF + REN, γ = 1.
extends: haf-ren
ren: {gamma: 1}
