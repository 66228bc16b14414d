# HAF + SN + REN (Wu et al. 2020): XE, then SN, then CIDEr + SN, then REN.
extends: haf-ren
start_from: haf-sn
