# Table 4: HAF + SN, β = 0.5.
extends: haf-sn
rewards: {sn: {weight: 0.5}}
