# Table 2, row 1: XE only.
extends: pretrain-xe
