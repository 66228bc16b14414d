# Table 4: HAF + SN, β = 0.3.
extends: haf-scst
rewards: {sn: {weight: 0.3}}
