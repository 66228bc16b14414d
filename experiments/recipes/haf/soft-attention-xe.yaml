# Table 1: soft attention.
extends: haf-xe
decoder: attention
