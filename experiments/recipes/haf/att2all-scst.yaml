# Table 2: Att2all + SCST.
extends: haf-scst
start_from: att2all-xe
