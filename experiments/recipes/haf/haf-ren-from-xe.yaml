# Table 3: HAF + REN, γ = 1, straight from XE.
extends: haf-ren-gamma1
start_from: haf-xe
