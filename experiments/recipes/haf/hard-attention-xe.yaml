# Table 1: hard attention.
extends: haf-xe
decoder: hard-attention
