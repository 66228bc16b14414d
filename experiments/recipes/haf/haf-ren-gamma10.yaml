# Table 3: HAF + REN, γ = 10.
extends: haf-ren
ren: {gamma: 10}
