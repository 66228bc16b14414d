# Table 2: TopDown + SCST.
extends: haf-scst
start_from: topdown-xe
