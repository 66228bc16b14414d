# Table 3: HAF + REN, γ = 20.
extends: haf-ren
ren: {gamma: 20}
