# Table 4: HAF + SN, β = 0.8.
extends: haf-sn
rewards: {sn: {weight: 0.8}}
