# Table 3: HAF + REN, γ = 5.
extends: haf-ren
ren: {gamma: 5}
