# Table 2: Att2in + SCST.
extends: haf-scst
start_from: att2in-xe
